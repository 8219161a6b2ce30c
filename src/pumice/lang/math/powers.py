"""Powers, cube roots and the hypotenuse."""

import math

from pumice.core import polynomials
from pumice.core.dtypes import FLOAT32, INT32
from pumice.lang.frontend.decorators import function
from pumice.lang.math.arithmetic import (
    absolute,
    copysign,
    exponent_bias,
    floor,
    fraction_bits,
    polynomial,
    power_of_two,
    sqrt,
)
from pumice.lang.math.exponentials import exp_of_pair, fast_exp2, nearest, quick_exp2
from pumice.lang.math.logarithms import decompose, decompose_normal, fast_log2, log_as_pair
from pumice.lang.math.pairs import Pair, halves, leading
from pumice.lang.value import IrValue, constant, fma, select


@function
def _integer_power(x: IrValue, y: IrValue) -> IrValue:
    result, square, count = constant(1, x.dtype), x, y
    for _ in range(8 * x.dtype.itemsize):
        result = result * square if (count & 1) == 1 else result
        square, count = square * square, count >> 1
    return select(y < 0 and absolute(x) != 1, 0, result)


def power(x: IrValue, y: IrValue) -> IrValue:
    if x.dtype.kind != "f":
        return _integer_power(x, y)
    return _single_power(x, y) if x.dtype == FLOAT32 else _any_power(x, y)


@function
def _single_power(x: IrValue, y: IrValue) -> IrValue:
    """A small exponent, as of a gamma curve, hardly magnifies the error of a plain logarithm.

    Unless it is a multiple of 1/8, only the powers of 2 have powers that should be exact.
    """
    (octaves, mantissa), (high, low) = decompose_normal(x), halves(y)
    logarithm = (mantissa - 1.0) * polynomial(mantissa - 1.0, polynomials.LOG2)
    whole, shifted = nearest(octaves + logarithm, y)
    rest = fma(low, octaves, fma(y, logarithm, fma(high, octaves, -whole)))
    result = select(
        x == 0.0, select(y < 0.0, math.inf, constant(0.0, x.dtype)), quick_exp2(rest, shifted)
    )
    is_gentle = (absolute(y) < 2.5) & (floor(y * 8.0) != y * 8.0)
    if not is_gentle & ((x > 2.0**-48) & (x < 2.0**48) | (x == 0.0)):
        result = _any_power(x, y)
    return result


def _any_power(x: IrValue, y: IrValue) -> IrValue:
    """The error before the last rounding is so small that 10³ is 1000, and 81^0.25 is 3."""
    magnitude, is_whole = absolute(x), floor(y) == y
    logarithm, (high, low) = log_as_pair(magnitude), halves(y)
    exponent = Pair(high * logarithm.high, fma(low, logarithm.high, y * logarithm.low))
    result = exp_of_pair(exponent, rough=y * logarithm.high)
    result = select(
        (y == 0.0) | (magnitude == 1.0) & (absolute(y) >= 0.0) | (x == 1.0), 1.0, result
    )
    result = select(is_whole & (floor(y * 0.5) != y * 0.5), copysign(result, x), result)
    return select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)


def cbrt(x: IrValue) -> IrValue:
    """The hardware's estimate, cut so short that its cube is exact, and then corrected."""
    magnitude = absolute(x)
    octaves, mantissa = decompose(magnitude)
    thirds = floor(fma(octaves, 1 / 3, 0.5))
    reduced = mantissa * power_of_two(fma(thirds, -3.0, octaves).cast(INT32), x)
    estimate = fast_exp2(fast_log2(reduced.cast(FLOAT32)) * (1 / 3)).cast(x.dtype)
    root = leading(estimate, (fraction_bits(x) + 1) // 3)
    cube = root * root * root
    excess = (reduced - cube) / cube
    binomial = excess * fma(excess, fma(excess, fma(excess, -10 / 243, 5 / 81), -1 / 9), 1 / 3)
    result = fma(root, binomial, root) * power_of_two(thirds.cast(INT32), x)
    return select((magnitude > 0.0) & (magnitude < math.inf), copysign(result, x), x)


def hypot(a: IrValue, b: IrValue) -> IrValue:
    a, b = absolute(a), absolute(b)
    # Past `edge`, or below its inverse, squares come near the end of the range.
    edge, step = (2.0 ** ((exponent_bias(a) + 1) * sixteenths // 16) for sixteenths in (5, 11))
    size, one = a + b, constant(1.0, a.dtype)
    scale = select(size > edge, 1 / step, select(size < 1 / edge, step, one))
    back = select(size > edge, step, select(size < 1 / edge, 1 / step, one))
    x, y = a * scale, b * scale
    return select((a == math.inf) | (b == math.inf), math.inf, sqrt(fma(x, x, y * y)) * back)
