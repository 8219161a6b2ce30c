"""Sine, cosine and arctangent. Vulkan's own have only an absolute bound, and only up to π."""

import functools
import math
from fractions import Fraction

from pumice.core.dtypes import FLOAT32, UINT32
from pumice.lang.frontend import function, static
from pumice.lang.maths import (
    absolute,
    bits_of,
    copysign,
    divide,
    fraction_bits,
    polynomial,
    round_even,
)
from pumice.lang.memory import local
from pumice.lang.value import Value, constant, fma, select

_NEAR_BITS = 13  # below 2^13, quarter turns are subtracted in floats
_LIMB, _LIMB_MASK = 16, 0xFFFF
_LEADING_LIMBS = 4  # of zeros, before the digits of 2/π


@functools.cache
def _half_pi() -> Fraction:
    """To 1400 bits, by Machin's formula: enough to reduce the largest float64."""
    one = 1 << 1400

    def arccot(n: int) -> int:
        return sum((1 - k % 2 * 2) * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(310))

    return Fraction(8 * arccot(5) - 2 * arccot(239), one)


def _reduce_near(x: Value) -> tuple[Value, Value]:
    """The nearest number of quarter turns, and the angle that is left."""
    turns, rest, left = round_even(x * (2 / math.pi)), x, _half_pi()
    width = fraction_bits(x) + 1 - _NEAR_BITS  # each part is so short that its product is exact
    for part in range(1, 6 if x.dtype == FLOAT32 else 4):
        scale = 1 << part * width - 1
        piece = Fraction(math.floor(left * scale), scale)
        rest, left = fma(turns, -float(piece), rest), left - piece
    return turns.cast(UINT32), fma(turns, -float(left), rest)


def _reduce_far(x: Value) -> tuple[Value, Value]:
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
            math.floor(Fraction(2) ** (_LIMB * (i - _LEADING_LIMBS)) / _half_pi()) & _LIMB_MASK
        )

    carry, product = constant(0, UINT32), []
    for column in reversed(range(columns)):
        terms = [digit * table[first + i + column] for i, digit in enumerate(digits)]
        total = sum((term & _LIMB_MASK for term in terms), carry)
        carry = sum((term >> _LIMB for term in terms), total >> _LIMB)
        product.append(total & _LIMB_MASK)
    *places, turns = product
    past_half, rest = places[-1] > _LIMB_MASK // 2, constant(0.0, x.dtype)
    for place in places:
        rest = (rest + select(past_half, _LIMB_MASK - place, place).cast(x.dtype)) * 2.0**-_LIMB
    return turns + past_half.cast(UINT32), select(past_half, -rest, rest) * (math.pi / 2)


@function
def _sine(x: Value, quarters: int) -> Value:
    """The sine of `x`, which is not negative, plus so many quarter turns."""
    turns, rest = _reduce_near(x)
    if x >= 2.0**_NEAR_BITS:
        turns, rest = _reduce_far(x)
    terms = static(range(5 if x.dtype == FLOAT32 else 9))
    square, turns = rest * rest, turns + quarters
    odd = polynomial(square, [(-1) ** (n + 1) / math.factorial(2 * n + 3) for n in terms])
    even = polynomial(square, [(-1) ** (n + 1) / math.factorial(2 * n + 2) for n in terms])
    result = fma(rest * square, odd, rest) if (turns & 1) == 0 else fma(square, even, 1.0)
    return select(x < math.inf, select((turns & 2) == 0, result, -result), math.nan)


def sin(x: Value) -> Value:
    return _sine(absolute(x), 0) * copysign(constant(1.0, x.dtype), x)


def cos(x: Value) -> Value:
    return _sine(absolute(x), 1)


def atan(x: Value) -> Value:
    """Brought within an eighth of a half turn of 0, π/4 or π/2, where the series is short."""
    a = absolute(x)
    high, middle = a > 1 + math.sqrt(2), a > math.sqrt(2) - 1
    top = select(high, -1.0, select(middle, a - 1.0, a))
    rest = divide(top, select(high, a, select(middle, a + 1.0, 1.0)))
    start = select(high, math.pi / 2, select(middle, constant(math.pi / 4, x.dtype), 0.0))
    terms, square = range(9 if x.dtype == FLOAT32 else 21), rest * rest
    series = polynomial(square, [(-1) ** (n + 1) / (2 * n + 3) for n in terms])
    return copysign(start + fma(rest * square, series, rest), x)
