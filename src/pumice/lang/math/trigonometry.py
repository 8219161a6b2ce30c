"""The circular functions and their inverses.

Vulkan's own sine and cosine have only an absolute bound, and only up to π.
"""

import functools
import math
from fractions import Fraction

from pumice.core import polynomials
from pumice.core.dtypes import FLOAT32, UINT32
from pumice.lang.frontend.decorators import function
from pumice.lang.math.arithmetic import (
    absolute,
    bits_of,
    copysign,
    fraction_bits,
    moderate_divide,
    odd_polynomial,
    polynomial,
    signed_bits,
    sqrt,
)
from pumice.lang.math.pairs import Pair, ordered_sum, split
from pumice.lang.memory import local
from pumice.lang.value import IrValue, constant, fma, select

_NEAR_BITS = 13  # below 2^13, quarter turns are subtracted in floats
_LIMB, _LIMB_MASK = 16, 0xFFFF
_LEADING_LIMBS = 4  # of zeros, before the digits of 2/π


@functools.cache
def half_pi() -> Fraction:
    """To 1400 bits, by Machin's formula: enough to reduce the largest float64."""
    one = 1 << 1400

    def arccot(n: int) -> int:
        return sum((1 - k % 2 * 2) * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(310))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _reduce_near(x: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """The nearest number of quarter turns, the angle that is left, and its rounding error."""
    whole = 2.0 ** fraction_bits(x)
    shifted = fma(x, 2 / math.pi, whole)
    turns, rest, left, errors = shifted - whole, x, half_pi(), []
    width = fraction_bits(x) + 1 - _NEAR_BITS  # each part is so short that its product is exact
    exact, count = (2, 4) if x.dtype == FLOAT32 else (1, 2)
    for part in range(count):
        piece = Fraction(split(left, width)[0])
        before, rest, left = rest, fma(turns, -float(piece), rest), left - piece
        if part >= exact:
            errors.append(fma(turns, -float(piece), before - rest))
    last = ordered_sum(rest, fma(turns, -float(left), sum(errors[1:], errors[0])))
    return bits_of(shifted)[0].cast(UINT32), last.high, last.low


def _reduce_far(x: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """The same, by multiplying the mantissa with just those digits of 2/π that matter to it."""
    bits, fraction = bits_of(x)[0], fraction_bits(x)
    bias, limbs, columns = (127, 3, 6) if x.dtype == FLOAT32 else (1023, 5, 10)
    mantissa = bits & (1 << fraction) - 1 | 1 << fraction
    exponent = (bits >> fraction).cast(UINT32) + (_LEADING_LIMBS * _LIMB - bias - fraction)
    first, shift = exponent // _LIMB, (exponent % _LIMB).cast(bits.dtype)
    upper = mantissa >> _LIMB - shift
    digits = [mantissa << shift, *(upper >> _LIMB * i for i in range(limbs - 1))]
    digits = [digit.cast(UINT32) & _LIMB_MASK for digit in digits]

    table = local(UINT32, bias // _LIMB + _LEADING_LIMBS + limbs + columns)
    for i in range(bias // _LIMB + _LEADING_LIMBS + limbs + columns):
        table[i] = (
            math.floor(Fraction(2) ** (_LIMB * (i - _LEADING_LIMBS)) / half_pi()) & _LIMB_MASK
        )

    carry, product = constant(0, UINT32), []
    for column in reversed(range(columns)):
        terms = [digit * table[first + i + column] for i, digit in enumerate(digits)]
        total = sum((term & _LIMB_MASK for term in terms), carry)
        carry = sum((term >> _LIMB for term in terms), total >> _LIMB)
        product.append(total & _LIMB_MASK)
    *places, turns = product
    past_half, rest = places[-1] > _LIMB_MASK // 2, Pair.of(0, x)
    for place in places:
        digit = select(past_half, _LIMB_MASK - place, place).cast(x.dtype)
        joined = ordered_sum(digit, rest.high)
        rest = Pair(joined.high * 2.0**-_LIMB, (joined.low + rest.low) * 2.0**-_LIMB)
    angle = (rest * Pair.of(half_pi(), x)).negated_if(past_half)
    angle = ordered_sum(angle.high, angle.low)
    return turns + past_half.cast(UINT32), angle.high, angle.low


@function
def _reduce(x: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """For an `x` that is not negative. Only the last two bits of the turns are right."""
    turns, rest, error = _reduce_near(x)
    if x >= 2.0**_NEAR_BITS:
        turns, rest, error = _reduce_far(x)
        rest = select(x < math.inf, rest, math.nan)
    return turns, rest, error


def _sine(x: IrValue, quarters: int) -> IrValue:
    """The sine of `x`, which is not negative, plus so many quarter turns."""
    turns, rest, _ = _reduce(x)
    square, turns = rest * rest, turns + quarters
    even = fma(square, polynomial(square, polynomials.COS), 1.0)
    result = select((turns & 1) == 0, odd_polynomial(rest, polynomials.SIN), even)
    return select((turns & 2) == 0, result, -result)


def _odd(of_magnitude: IrValue, x: IrValue) -> IrValue:
    bits, sign = bits_of(x)
    return (bits_of(of_magnitude)[0] ^ bits & sign).bitcast(x.dtype)


def sin(x: IrValue) -> IrValue:
    return _odd(_sine(absolute(x), 0), x)


def cos(x: IrValue) -> IrValue:
    return _sine(absolute(x), 1)


def tan(x: IrValue) -> IrValue:
    turns, rest, error = _reduce(absolute(x))
    square = rest * rest
    small = fma(rest * square, polynomial(square, polynomials.TAN), fma(error, square, error))
    near = rest + small
    far = moderate_divide(constant(-1.0, x.dtype), near)
    return _odd(select((turns & 1) == 0, near, far), x)


def _eighths_plus(eighths: IrValue, large: IrValue, small: IrValue) -> IrValue:
    """So many eighths of a turn, up to 4, plus an angle in two parts."""
    high, low = split(half_pi() / 2, fraction_bits(large) - 1)
    return fma(eighths, high, large) + fma(eighths, low, small)


def _arcsine(magnitude: IrValue) -> tuple[IrValue, IrValue, IrValue]:
    """Whether `magnitude` is over 1/2, and in two parts its arccosine if so, else its arcsine."""
    steep = magnitude > 0.5
    square = select(steep, fma(magnitude, -0.5, 0.5), magnitude * magnitude)
    large = select(steep, 2.0 * sqrt(square), magnitude)
    large = select(magnitude > 1.0, math.nan, large)
    return steep, large, large * square * polynomial(square, polynomials.ASIN)


def asin(x: IrValue) -> IrValue:
    steep, large, small = _arcsine(absolute(x))
    complement = _eighths_plus(constant(2.0, x.dtype), -large, -small)
    return copysign(select(steep, complement, large + small), x)


def acos(x: IrValue) -> IrValue:
    steep, large, small = _arcsine(absolute(x))
    eighths = select(steep, select(x < 0.0, 4.0, constant(0.0, x.dtype)), 2.0)
    angle = Pair(large, small).negated_if(steep == (x < 0.0))
    return _eighths_plus(eighths, angle.high, angle.low)


def _angle(y: IrValue, x: IrValue, leftwards: IrValue | bool) -> IrValue:
    """Of a point whose coordinates are not negative, from the nearest eighth of a turn."""
    steep = y > x
    short, long = select(steep, x, y), select(steep, y, x)
    diagonal = short + short > long
    top, bottom = select(diagonal, short - long, short), select(diagonal, short + long, long)
    ratio = select(short == long, 0.0, moderate_divide(top, bottom))  # also of zeros and infinities
    diagonal |= short == math.inf
    eighths = select(diagonal, 1.0, select(steep, 2.0, constant(0.0, x.dtype)))
    ratio = select(steep ^ leftwards, -ratio, ratio)
    square = ratio * ratio
    small = ratio * square * polynomial(square, polynomials.ATAN)
    return _eighths_plus(select(leftwards, 4.0 - eighths, eighths), ratio, small)


def atan(x: IrValue) -> IrValue:
    return copysign(_angle(absolute(x), constant(1.0, x.dtype), False), x)


def atan2(y: IrValue, x: IrValue) -> IrValue:
    a, b = absolute(y), absolute(x)
    # Their sum must not overflow, nor their difference or its inverse be flushed.
    scale = select(a + b > 8.0, 0.125, constant(2.0**60, x.dtype))
    return copysign(_angle(a * scale, b * scale, signed_bits(x) < 0), y)
