"""The functions that NumPy lacks, or computes too loosely."""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from typing import Any

import numpy as np

from pumice.core import polynomials
from pumice.core.dtypes import NDArray

_ERF_STEPS, _ERF_END = 256, 6
_LOG_STEPS = 1024
_STIRLING_OFFSET = 0.4189385332046727, 1.673e-17  # (log(2π) - 1) / 2, in two parts
_FACTORIALS = np.array([float(math.factorial(n)) for n in range(171)])


def _polynomial(x: NDArray, coefficients: Sequence[float]) -> Any:
    return np.polynomial.polynomial.polyval(x, coefficients)  # NumPy imports it on first use


@functools.cache
def _erf_series() -> NDArray:
    """Taylor coefficients of erf at each point of a grid: its derivatives are Hermite functions."""
    x = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    rows = [np.array([math.erf(point) for point in x])]
    for n in range(6):
        hermite = np.polynomial.hermite.hermval(x, [0] * n + [1])
        rows.append((-1) ** n * hermite * slope / math.factorial(n + 1))
    return np.array(rows)


def erf(x: NDArray) -> Any:
    series = _erf_series()[: 4 if x.dtype.itemsize == 4 else None].astype(x.dtype)
    magnitude = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(np.fmin(magnitude, _ERF_END) * _ERF_STEPS)
    point, distance = nearest.astype(np.intp), magnitude - nearest / _ERF_STEPS
    total = series[-1][point]
    for row in series[-2::-1]:
        total = total * distance + row[point]
    return np.copysign(total, x)


def _in_float64(function: Callable[..., NDArray]) -> Callable[..., NDArray]:
    @functools.wraps(function)
    def widened(*operands: NDArray) -> NDArray:
        wide = (np.asarray(x, np.float64) for x in operands)
        return np.asarray(function(*wide), operands[0].dtype)

    return widened


def _sum(a: Any, b: Any) -> tuple[NDArray, NDArray]:
    """A sum, and what its rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _halves(x: NDArray) -> tuple[NDArray, NDArray]:
    """The first has 26 bits, so that the product of two such is exact."""
    high = (np.asarray(x).view(np.int64) & -(1 << 27)).view(np.float64)
    return high, x - high


def _exp(high: NDArray, low: NDArray) -> NDArray:
    """Of a sum whose second term is about an ulp of the first, or junk beside a huge one."""
    result = np.exp(high)
    return np.where((result > 0) & (result < np.inf), result + result * low, result)


@_in_float64
def logaddexp(a: NDArray, b: NDArray) -> NDArray:
    """NumPy's own magnifies the rounding of `a - b`."""
    top = np.maximum(a, b)
    return np.asarray(top + np.log1p(np.where(a == b, 1, _exp(*_sum(np.minimum(a, b), -top)))))


@_in_float64
def erfc(x: NDArray) -> NDArray:
    a = np.minimum(np.abs(x), 28)
    ratio, (divisor, lost), (high, low) = a / (a + 3), _sum(2 * a, 1), _halves(a)
    excess = ratio * _polynomial(ratio - 0.5, polynomials.ERFC[8]) - lost / divisor
    # exp(-a²) is exp(-high²) (1 + rest).
    rest = np.expm1(-low * (a + high))
    tail = np.exp(-high * high) * ((1 + (excess + rest * (1 + excess))) / divisor)
    return np.asarray(np.where(x < 0, 2 - tail, tail))


def normal_cdf(x: NDArray) -> NDArray:
    if x.dtype.itemsize == 8:
        return np.asarray(0.5 * erfc(x * -math.sqrt(0.5)))
    ratio = 1 / (np.abs(x) + 4)
    total = np.zeros_like(ratio)
    for coefficient in reversed(polynomials.NORMAL_TAIL[4]):
        total += coefficient
        total *= ratio
    tail = total * np.exp(-0.5 * x * x)
    return np.asarray(np.where(x < 0, tail, 1 - tail))


@functools.cache
def _logarithms() -> NDArray:
    """Of a grid from 1/2 to 1, each in two parts. Sums of multiples of the first are exact."""
    context, rows = Context(prec=30), []
    for step in range(_LOG_STEPS // 2, _LOG_STEPS + 1):
        exact = context.ln(Decimal(step / _LOG_STEPS))
        high = round(float(exact) * 2**40) / 2**40
        rows.append((high, float(context.subtract(exact, Decimal(high)))))
    return np.array(rows).T


def _log(x: NDArray) -> tuple[NDArray, NDArray]:
    """Of a positive number, in two parts, with an absolute error of about 2^-62."""
    (highs, lows), (mantissa, exponent) = _logarithms(), np.frexp(x)
    step = np.rint(np.fmin(np.fmax(mantissa, 0.5), 1) * _LOG_STEPS)
    point, place = step / _LOG_STEPS, step.astype(np.intp) - _LOG_STEPS // 2
    rest = np.log1p((mantissa - point) / point) + (lows[place] - exponent * lows[0])
    return _sum(highs[place] - exponent * highs[0], rest)


def _log_gamma(x: NDArray) -> tuple[NDArray, NDArray]:
    """In two parts. Γ(x) is Γ(1 + x) / x below 1, and π / (sin(πx) Γ(1 - x)) below 0."""
    z, shifted = _sum(np.abs(x), x < 1)
    log_z, log_low = _log(z)
    (a, a_low), (b, b_low) = _halves(z - 0.5), _halves(log_z - 1)
    b_low = b_low + (log_low + shifted / z)
    series = _polynomial(1 / z - 0.5, polynomials.STIRLING[8]) / z
    high, low = _sum(a * b, _STIRLING_OFFSET[0])
    high, more = _sum(high, series)
    low = low + more + ((a_low + shifted) * (b + b_low) + a * b_low) + _STIRLING_OFFSET[1]

    distance = np.abs(x - np.rint(x))
    square = distance * distance
    sinc = square * (square * _polynomial(square, polynomials.SINC[8]) - math.pi**2 / 6)
    divisor, divisor_low = _log(np.where(x < 0, distance, np.minimum(x, 1)))
    sign = np.where(x < 0, -1, 1)
    high, more = _sum(sign * high, -divisor)
    high, most = _sum(high, np.where(x < 0, -np.log1p(sinc), 0))
    total, low = _sum(high, sign * low - divisor_low + more + most)
    return np.where(np.isfinite(high), total, high), low


@_in_float64
def gamma(x: NDArray) -> NDArray:
    whole = np.floor(x)
    result = _exp(*_log_gamma(np.minimum(x, 200)))
    result = np.where((x < 0) & (whole % 2 == 1), -result, result)
    listed = (x == whole) & (x > 0) & (x <= len(_FACTORIALS))
    result = np.where(listed, _FACTORIALS[np.where(listed, x - 1, 0).astype(np.intp)], result)
    return np.where(x == 0, 1 / x, np.where((x < 0) & (x == whole), np.nan, result))


@_in_float64
def lgamma(x: NDArray) -> NDArray:
    near = (x - 1) * (x - 2) * _polynomial(x - 1.5, polynomials.LGAMMA[8]) + 0.0
    result = np.where((x > 0.625) & (x < 2.625), near, _log_gamma(x)[0])
    return np.where(np.isinf(x) | ((x <= 0) & (x == np.floor(x))), np.inf, result)
