"""Prints `core/polynomials.py`: the polynomials inside the elementary and special functions."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp

mp.mp.dps = 120
_NODES = 96
_PRECISION = {4: 24, 8: 53}


@dataclass(frozen=True)
class Fit:
    """`weight` turns an error of the polynomial into a relative one of the function using it."""

    name: str
    meaning: str
    start: float
    stop: float
    target: Callable
    weight: Callable
    tolerance: float = 0.25  # in roundings, of 2^-24 or 2^-53
    sizes: tuple[int, ...] = (4, 8)


def odd(name, function, stop, tolerance=0.25):
    def target(u):
        return (function(mp.sqrt(u)) / mp.sqrt(u) - 1) / u

    meaning = f"{name.lower()}(x) = x + x³ P(x²), for |x| up to {stop:.3g}."
    return Fit(name, meaning, 0, stop**2, target, lambda u: u / (1 + u * target(u)), tolerance)


def scaled_erfc(v):
    q = v + 0.5
    x = 3 * q / (1 - q)
    return (mp.erfc(x) * (1 + 2 * x) * mp.exp(x * x) - 1) / q


def normal_tail(q):
    x = 1 / q - 4
    return mp.ncdf(-x) * mp.exp(x * x / 2) / q


def stirling(v):
    z = 1 / (v + 0.5)
    return (mp.loggamma(z) - (z - 0.5) * mp.log(z) + z - mp.log(2 * mp.pi) / 2) * z


def lgamma_quotient(v):
    return mp.loggamma(v + 1.5) / (v * v - 0.25)


FITS = [
    Fit(
        "EXP",
        "exp(x) = 1 + x + x² P(x), for |x| up to ln(2) / 2.",
        *(-0.347, 0.347),
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.exp(x),
        0.15,
    ),
    odd("SINH", mp.sinh, 1),
    odd("TANH", mp.tanh, 1.25, 0.5),
    odd("ATANH", mp.atanh, 0.172),
    Fit(
        "ATANH_TAIL",
        "atanh(x) = x + x³ / 3 + x⁵ P(x²), for |x| up to 0.172, with bits to spare for powers.",
        *(0, 0.172**2),
        lambda u: (mp.atanh(mp.sqrt(u)) / mp.sqrt(u) - 1 - u / 3) / u**2,
        lambda u: u**2,
        0.0005,
    ),
    Fit(
        "LOG2",
        "log2(1 + x) = x P(x), where 1 + x lies between the roots of 1/2 and of 2.",
        *(-0.293, 0.415),
        lambda x: mp.log(1 + x, 2) / x,
        abs,
        sizes=(4,),
    ),
    odd("SIN", mp.sin, 0.787),
    Fit(
        "COS",
        "cos(x) = 1 + x² P(x²), for |x| up to 0.787.",
        *(0, 0.787**2),
        lambda u: (mp.cos(mp.sqrt(u)) - 1) / u,
        lambda u: u,
    ),
    odd("TAN", mp.tan, 0.787),
    odd("ASIN", mp.asin, 0.5),
    odd("ATAN", mp.atan, 0.5),
    Fit(
        "ERF",
        "erf(x) = x + x P(x²), for |x| up to 1.",
        *(0, 1),
        lambda u: mp.erf(mp.sqrt(u)) / mp.sqrt(u) - 1,
        lambda u: 1,
    ),
    Fit(
        "ERF_TAIL",
        "erf(x) = 1 - 2^P(x - 1), for x from 1 to 4.",
        *(0, 3),
        lambda v: mp.log(mp.erfc(v + 1), 2),
        lambda v: mp.erfc(v + 1) + 1e-5,
        sizes=(4,),
    ),
    Fit(
        "ERFC",
        "erfc(x) = exp(-x²) (1 + q P(q - 1/2)) / (1 + 2x), where q = x / (x + 3), up to 28.",
        *(-0.5, 28 / 31 - 0.5),
        scaled_erfc,
        lambda v: v + 0.55,
    ),
    Fit(
        "NORMAL_TAIL",
        "The normal CDF at -x is exp(-x² / 2) q P(q), where q = 1 / (x + 4), for x up to 13.",
        *(1 / 17, 1 / 4),
        normal_tail,
        lambda q: 1 / normal_tail(q),
        4,
        sizes=(4,),
    ),
    Fit(
        "STIRLING",
        "lgamma(x) = (x - 1/2) log(x) - x + log(2π) / 2 + P(1/x - 1/2) / x, for x from 1 on.",
        *(-0.5, 0.5),
        stirling,
        lambda v: v + 0.55,
        0.05,
    ),
    Fit(
        "LGAMMA",
        "lgamma(x) = (x - 1) (x - 2) P(x - 3/2), for x from 0.625 to 2.625.",
        *(-0.875, 1.125),
        lgamma_quotient,
        lambda v: 1 / lgamma_quotient(v),
    ),
    Fit(
        "SINC",
        "sin(πx) / (πx) = 1 - (πx)² / 6 + x⁴ P(x²), for |x| up to 1/2.",
        *(0, 0.25),
        lambda u: (mp.sincpi(mp.sqrt(u)) - 1 + mp.pi**2 * u / 6) / u**2,
        lambda u: u**2,
        0.05,
    ),
]


def solve(rows, values, precision):
    """Least squares. Each coefficient is rounded in turn, and the later ones make up for it."""
    gram, right, found = rows.T * rows, rows.T * values, []
    for i in range(rows.cols):
        exact = mp.lu_solve(gram[i:, i:], right[i:, 0])[0]
        with mp.workprec(precision):
            found.append(+exact)
        right -= gram[:, i] * found[-1]
    return found


def coefficients(fit, precision):
    """The fewest that meet the tolerance, at Chebyshev's nodes."""
    middle, radius = mp.mpf(fit.start + fit.stop) / 2, mp.mpf(fit.stop - fit.start) / 2
    nodes = [middle + radius * mp.cospi(mp.mpf(2 * i + 1) / (2 * _NODES)) for i in range(_NODES)]
    weights = [fit.weight(x) for x in nodes]
    values = mp.matrix([w * fit.target(x) for x, w in zip(nodes, weights, strict=True)])
    for count in range(2, _NODES // 2):
        powers = [[w * x**n for n in range(count)] for x, w in zip(nodes, weights, strict=True)]
        rows = mp.matrix(powers)
        error = rows * mp.lu_solve(rows.T * rows, rows.T * values) - values
        if mp.norm(error, mp.inf) <= fit.tolerance * 2.0**-precision:
            return solve(rows, values, precision)
    raise ArithmeticError(f"{fit.name} does not converge")


def main():
    print('"""Coefficients, lowest power first, by the size of the float in bytes.\n')
    print('Generated by tools/fit_polynomials.py.\n"""\n\n# fmt: off')
    for fit in FITS:
        print(f"{fit.name}: dict[int, tuple[float, ...]] = {{")
        for size in fit.sizes:
            numbers = map(float, coefficients(fit, _PRECISION[size]))
            text = ", ".join(f"{c:.9g}" if size == 4 else repr(c) for c in numbers) + ","
            lines = textwrap.wrap(text, 92, break_on_hyphens=False)
            print(f"    {size}: (", *(f"        {line}" for line in lines), "    ),", sep="\n")
        print(f'}}\n"""{fit.meaning}"""\n')
    print("# fmt: on")


if __name__ == "__main__":
    main()
