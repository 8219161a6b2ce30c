"""Logarithms and the inverse hyperbolic functions.

Vulkan's own `log2` has only an absolute bound near 1, and no rule for 0 and below. These use
log(m) = 2 atanh((m - 1) / (m + 1)).
"""

import math
from decimal import Context
from fractions import Fraction

from pumice.core import polynomials
from pumice.core.dtypes import FLOAT32, INT32
from pumice.ir.kernel import Op
from pumice.lang.math.arithmetic import (
    absolute,
    copysign,
    fraction_bits,
    least_normal,
    maximum,
    minimum,
    moderate_divide,
    polynomial,
    signed_bits,
    sqrt,
)
from pumice.lang.math.exponentials import exp_of_pair, ln2_parts
from pumice.lang.math.pairs import Pair, exact_sum, half_width, halves, leading, split
from pumice.lang.tracing import features
from pumice.lang.value import IrValue, apply, constant, fma, select

_HUGE = 2.0**30  # from here on, x² + 1 is x² even in float64
_BOOST = 60  # octaves
_TWICE_ATANH = {size: [2 * c for c in row] for size, row in polynomials.ATANH.items()}


def decompose_normal(x: IrValue) -> tuple[IrValue, IrValue]:
    bits, fraction = signed_bits(x), fraction_bits(x)
    exponent = (bits - signed_bits(constant(math.sqrt(0.5), x.dtype))) >> fraction
    return exponent.cast(INT32).cast(x.dtype), (bits - (exponent << fraction)).bitcast(x.dtype)


def decompose(x: IrValue) -> tuple[IrValue, IrValue]:
    """A positive number as a count of octaves, and a factor between the roots of 1/2 and of 2."""
    tiny, fraction = x < least_normal(x), fraction_bits(x)
    octaves, mantissa = decompose_normal(select(tiny, x * 2.0**fraction, x))
    return select(tiny, octaves - fraction, octaves), mantissa


def _at_the_edges(x: IrValue, logarithm: IrValue) -> IrValue:
    undefined = select(x == 0.0, -math.inf, constant(math.nan, x.dtype))
    return select(x <= 0.0, undefined, select(x < math.inf, logarithm, x))


def _shortfall(x: IrValue) -> IrValue:
    """x - log(1 + x). It is under a fifth of the logarithm, which damps the quotient's error."""
    ratio = x / (x + 2.0)
    square = ratio * ratio
    return ratio * fma(-square, polynomial(square, _TWICE_ATANH), x)


def log(x: IrValue) -> IrValue:
    octaves, mantissa = decompose(x)
    above = mantissa - 1.0
    return _at_the_edges(x, fma(octaves, math.log(2), above - _shortfall(above)))


def log1p(x: IrValue) -> IrValue:
    rounded = x + 1.0
    octaves, mantissa = decompose_normal(rounded)
    above = select(octaves == 0.0, x, mantissa - 1.0)
    lost = select(octaves == 0.0, 0.0, (x - (rounded - 1.0)) / rounded)
    result = fma(octaves, math.log(2), above - (_shortfall(above) - lost))
    return _at_the_edges(rounded, copysign(result, x))


def log_as_pair(x: IrValue) -> Pair:
    """With 6 bits more than a float32 has, or 11 more than a float64. `high` is of half width."""
    octaves, mantissa = decompose(x)
    above, single = mantissa - 1.0, x.dtype == FLOAT32
    # atanh of the ratio is atanh(short) + atanh(rest). Products of `short` are exact.
    short = leading(above / (above + 2.0), 12 if single else 17)
    high, low = halves(above)
    rest = fma(short, -2.0, above) - short * high - short * low
    rest /= fma(-short, above, above + 2.0)
    square = short * short
    cube, tail = short * square, square * polynomial(square, polynomials.ATANH_TAIL)
    if single:
        large, small = short, fma(cube, tail + 1 / 3, rest)
    else:
        third = leading(cube * (1 / 3), 17)
        thrice = fma(rest * rest, rest, fma(third, -3.0, cube))
        total = exact_sum(short, third)
        large, small = total.high, fma(cube, tail, fma(thrice, 1 / 3, total.low)) + rest
    high_ln2, low_ln2 = ln2_parts(x)
    small = fma(small, 2.0, octaves * low_ln2)
    whole, large = octaves * high_ln2, large * 2.0
    top = leading(whole + large + small, half_width(x))
    return Pair(_at_the_edges(x, top), whole - top + large + small)


def _log_to_base(x: IrValue, base: int) -> IrValue:
    """Exact at the powers of `base`."""
    high, low = split(1 / Fraction(Context(prec=40).ln(base)), half_width(x))
    natural = log_as_pair(x)
    small = fma(natural.high, low, natural.low * (high + low))
    return _at_the_edges(x, fma(natural.high, high, small))


def log2(x: IrValue) -> IrValue:
    return _log_to_base(x, 2)


def fast_log2(x: IrValue) -> IrValue:
    """Of a float32, by a GPU's own instruction."""
    return log2(x) if features().lanes else apply(Op.LOG2, x)


def log10(x: IrValue) -> IrValue:
    return _log_to_base(x, 10)


def logaddexp(a: IrValue, b: IrValue) -> IrValue:
    # Lavapipe loses the sign of -|a - b| where `a` is the constant -inf. And inf - inf is NaN.
    top = maximum(a, b)
    gap = exact_sum(minimum(a, b), -top)
    # A subnormal ratio still counts beside a tiny `top`, so there both are scaled up.
    faint = (gap.high < -80.0) & (absolute(top) < 1.0)
    gap += Pair(*(select(faint, constant(_BOOST * part, a.dtype), 0.0) for part in ln2_parts(a)))
    ratio = select(a == b, 1.0, exp_of_pair(gap, gap.high))
    return select(faint, fma(top, 2.0**_BOOST, ratio) * 2.0**-_BOOST, top + log1p(ratio))


def _log1p_or_doubled(moderate: IrValue, x: IrValue) -> IrValue:
    """log(1 + moderate), or log(2x) where `x` is huge."""
    result = log1p(select(x > _HUGE, x - 1.0, moderate))
    return select(x > _HUGE, result + math.log(2), result)


def asinh(x: IrValue) -> IrValue:
    a = absolute(x)
    moderate = a + moderate_divide(a * a, 1.0 + sqrt(fma(a, a, 1.0)))
    return copysign(_log1p_or_doubled(moderate, a), x)


def acosh(x: IrValue) -> IrValue:
    above = x - 1.0
    moderate = above + sqrt(fma(above, above, above + above))
    return select(x < 1.0, math.nan, _log1p_or_doubled(moderate, x))


def atanh(x: IrValue) -> IrValue:
    a = absolute(x)
    twice = a + a
    result = 0.5 * log1p(twice + moderate_divide(twice * a, 1.0 - a))
    return select(a > 1.0, math.nan, copysign(result, x))
