"""Array programs, each written once for NumPy, CuPy, PyTorch and Pumice."""

import math

STEPS, DAYS, RATE, VOLATILITY, STRIKE = 256, 252, 0.05, 0.2, 100.0


def image(xp, x):
    centered = x - xp.mean(x, axis=(1, 2), keepdims=True)
    variance = xp.mean(centered**2, axis=(1, 2), keepdims=True)
    y = xp.clip(1.0123 * (centered / xp.sqrt(variance + 1e-6)) - 0.02, 0, None) ** 1.8
    return xp.mean((y - x) ** 2)


def chain(xp, x):
    a = xp.sin(x) * xp.exp(-x / 10)
    b = a * xp.cos(x / 4) + a**2 / 4
    return xp.tanh(b) + b / 10


def stencil(u, _):
    for _ in range(100):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def rows(a, _):
    for i in range(1, 501):
        a[i] = a[i] + 0.5 * a[i - 1]
    return a


def assignment(x, call):
    x[call * 7919 % len(x)] = 2
    return x


def price_step(xp, prices, noise):
    drift, spread = (RATE - VOLATILITY**2 / 2) / DAYS, VOLATILITY / math.sqrt(DAYS)
    return prices * xp.exp(drift + spread * noise)


def payoff(xp, prices):
    return xp.mean(xp.clip(prices - STRIKE, 0, None)) * math.exp(-RATE * STEPS / DAYS)


def black_scholes():
    """The value that `payoff` estimates after `STEPS`, for prices that start at the strike."""
    years = STEPS / DAYS
    upper = (RATE + VOLATILITY**2 / 2) * math.sqrt(years) / VOLATILITY
    lower = upper - VOLATILITY * math.sqrt(years)
    above, below = (math.erfc(-d / math.sqrt(2)) / 2 for d in (upper, lower))
    return STRIKE * (above - math.exp(-RATE * years) * below)
