"""float64 from 32-bit words, rounded to nearest as IEEE 754 says, subnormal numbers included.

A number is a `Wide` of its bits. Nothing here branches or loops. A NaN that comes in goes out,
made quiet, and an invalid operation gives the NaN that x86 gives.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pumice.core.dtypes import FLOAT16, FLOAT32, FLOAT64, UINT32, DType
from pumice.ir.kernel import Op
from pumice.ir.words import SIGN, Wide, Word, chosen, widened

_INFINITY, _QUIET = 0x7FF00000, 0x00080000  # of the high word
_ONE = 8192
"""The exponent of 1. It is so large that no exponent falls below 0."""


class _Scaled(NamedTuple):
    """`digits * 2 ** (exponent - _ONE)`. Where digits were dropped, the last one is set."""

    digits: Wide
    exponent: Word

    def with_top_at(self, bit: int) -> _Scaled:
        """For one that has no higher bit."""
        shift = self.digits.leading_zeros() - (63 - bit)
        return _Scaled(self.digits.shifted_left(shift), self.exponent - shift)


def _sign(x: Wide) -> Word:
    return x.high & SIGN


def _size(x: Wide) -> Wide:
    return Wide(x.low, x.high & SIGN - 1)


def _with_high(high: Word) -> Wide:
    return Wide(high.like(0), high)


def _is_zero(x: Wide) -> Word:
    return _size(x).is_zero


def _is_special(x: Wide) -> Word:
    """Infinite, or NaN."""
    return (x.high & _INFINITY).equals(_INFINITY)


def _is_nan(x: Wide) -> Word:
    return _with_high(x.high.like(_INFINITY)).is_below(_size(x))


def _scaled(x: Wide) -> _Scaled:
    field = x.high >> 20 & 0x7FF
    is_normal = ~field.equals(0)
    digits = Wide(x.low, x.high & 0xFFFFF | is_normal.count() << 20)
    return _Scaled(digits, is_normal.choose(field, 1) + (_ONE - 1075))


def _sticky(x: Wide, is_inexact: Word) -> Wide:
    return Wide(x.low | is_inexact.count(), x.high)


def _shifted_down(x: Wide, count: Word) -> Wide:
    count = (count < 63).choose(count, 63)
    kept = x.shifted_right(count)
    return _sticky(kept, ~kept.shifted_left(count).equals(x))


def _rounded(x: _Scaled, dtype: DType = FLOAT64) -> Wide:
    """The bits of the nearest `dtype`, without a sign."""
    fraction, bias = np.finfo(dtype).nmant, np.finfo(dtype).maxexp - 1
    digits, exponent = x.with_top_at(63)
    like, least = exponent.like, _ONE - 63 + 1 - bias  # the exponent of the least normal number
    is_subnormal = exponent < least
    kept = _shifted_down(digits, is_subnormal.choose(like(least) - exponent, 0) + (53 - fraction))
    kept = kept.plus(widened((kept.low >> 10 & 1) + 0x1FF)).shifted_right(like(10))
    # The leading digit adds one to the field, and rounding up may add another.
    field = (is_subnormal | digits.is_zero).choose(like(0), exponent - least)
    is_finite = field < 2 * bias
    bits = widened(is_finite.choose(field, 2 * bias + 1)).shifted_left(like(fraction))
    return chosen(is_finite, bits.plus(kept), bits)


def _signed(sign: Word, size: Wide) -> Wide:
    return Wide(size.low, size.high | sign)


def _or_nan(result: Wide, is_invalid: Word, *operands: Wide) -> Wide:
    result = chosen(is_invalid, _with_high(result.high.like(SIGN | _INFINITY | _QUIET)), result)
    for x in reversed(operands):
        result = chosen(_is_nan(x), Wide(x.low, x.high | _QUIET), result)
    return result


def _or_infinite(size: Wide, is_infinite: Word) -> Wide:
    return chosen(is_infinite, _with_high(size.high.like(_INFINITY)), size)


def negate(x: Wide) -> Wide:
    return Wide(x.low, x.high ^ SIGN)


def add(a: Wide, b: Wide) -> Wide:
    is_first = ~_size(a).is_below(_size(b))
    large, small = chosen(is_first, a, b), chosen(is_first, b, a)
    (x, exponent), (y, other), room = _scaled(large), _scaled(small), a.low.like(10)
    differ = (a.high ^ b.high).is_negative
    y = _shifted_down(y.shifted_left(room), exponent - other)
    total = x.shifted_left(room).plus(y.negated_if(differ))
    sign = total.is_zero.choose(_sign(a) & b.high, _sign(large))
    size = _or_infinite(_rounded(_Scaled(total, exponent - 10)), _is_special(large))
    return _or_nan(_signed(sign, size), _is_special(small) & differ, a, b)


def subtract(a: Wide, b: Wide) -> Wide:
    return add(a, chosen(_is_nan(b), b, negate(b)))


def _is_invalid_product(a: Wide, b: Wide) -> Word:
    return _is_special(a) & _is_zero(b) | _is_zero(a) & _is_special(b)


def multiply(a: Wide, b: Wide) -> Wide:
    (x, first), (y, second) = _scaled(a).with_top_at(63), _scaled(b).with_top_at(63)
    digits = _sticky(x.times_high(y), ~x.times(y).is_zero)
    size = _rounded(_Scaled(digits, first + second - (_ONE - 64)))
    size = _or_infinite(size, _is_special(a) | _is_special(b))
    return _or_nan(_signed(_sign(a) ^ _sign(b), size), _is_invalid_product(a, b), a, b)


class _Long(NamedTuple):
    """An integer of 128 bits."""

    low: Wide
    high: Wide

    def plus(self, other: _Long) -> _Long:
        low = self.low.plus(other.low)
        return _Long(low, self.high.plus(other.high).plus(widened(low.is_below(other.low).count())))

    def negated_if(self, test: Word) -> _Long:
        high = self.high.negated().minus(widened((~self.low.is_zero).count()))
        return _Long(self.low.negated_if(test), chosen(test, high, self.high))

    def shifted_down(self, count: Word) -> _Long:
        count, zero = (count < 127).choose(count, 127), widened(count.like(0))
        is_far, within = ~(count < 64), count & 63
        low = chosen(is_far, _sticky(self.high, ~self.low.is_zero), self.low)
        high = chosen(is_far, zero, self.high)
        carried = high.shifted_left(count.like(1)).shifted_left(within ^ 63)
        return _Long(_shifted_down(low, within).either(carried), high.shifted_right(within))

    def scaled(self, exponent: Word) -> _Scaled:
        """Its leading 64 bits."""
        is_short = self.high.is_zero
        zero = widened(exponent.like(0))
        high, low = chosen(is_short, self.low, self.high), chosen(is_short, zero, self.low)
        shift = high.leading_zeros()
        carried = low.shifted_right(shift.like(1)).shifted_right(shift ^ 63)
        digits = _sticky(high.shifted_left(shift).either(carried), ~low.shifted_left(shift).is_zero)
        return _Scaled(digits, exponent + is_short.choose(shift.like(0), 64) - shift)


def _either(test: Word, yes: _Long, no: _Long) -> _Long:
    return _Long(chosen(test, yes.low, no.low), chosen(test, yes.high, no.high))


def fma(a: Wide, b: Wide, c: Wide) -> Wide:
    (x, first), (y, second) = _scaled(a).with_top_at(63), _scaled(b).with_top_at(61)
    (z, third), zero = _scaled(c).with_top_at(61), a.low.like(0)
    product, addend = _Long(x.times(y), x.times_high(y)), _Long(widened(zero), z)
    own = (x.is_zero | y.is_zero).choose(zero, first + second - _ONE)
    other = z.is_zero.choose(zero, third - 64)
    sign, leads = _sign(a) ^ _sign(b), other < own
    differ = (sign ^ c.high).is_negative
    follower = _either(leads, addend, product).shifted_down(leads.choose(own - other, other - own))
    total = _either(leads, product, addend).plus(follower.negated_if(differ))
    scaled = total.negated_if(total.high.is_negative).scaled(leads.choose(own, other))
    is_infinite = _is_special(a) | _is_special(b)
    result = leads.choose(sign, _sign(c)) ^ _sign(total.high)
    result = scaled.digits.is_zero.choose(sign & c.high, result)
    result = is_infinite.choose(sign, _is_special(c).choose(_sign(c), result))
    size = _or_infinite(_rounded(scaled), is_infinite | _is_special(c))
    is_invalid = _is_invalid_product(a, b) | is_infinite & _is_special(c) & differ
    return _or_nan(_signed(result, size), is_invalid, a, b, c)


def _roughly(x: Wide) -> Word:
    return x.high.cast(FLOAT32) * 2.0**32 + x.low.cast(FLOAT32)


def _reciprocal(x: Word, short_by: float) -> Word:
    """A little too small, even where each step on the way is off by all that Vulkan allows."""
    return x.like(1 - short_by).apply(Op.DIVIDE, FLOAT32, x)


def divide(a: Wide, b: Wide) -> Wide:
    """Long division by digits of 17 bits, each guessed in float32 and never too large."""
    (rest, first), (divisor, second) = _scaled(a).with_top_at(52), _scaled(b).with_top_at(52)
    like, inverse = first.like, _reciprocal(_roughly(divisor), 2.0**-19)
    quotient = widened(like(0))
    for bits in (17, 17, 17, 3):
        digit = widened((_roughly(rest) * inverse * 2.0**bits).cast(UINT32))
        rest = rest.shifted_left(like(bits)).minus(digit.times(divisor))
        quotient = quotient.shifted_left(like(bits)).plus(digit)
    fits = ~rest.is_below(divisor)  # the last digit may be short by one
    quotient = quotient.plus(widened(fits.count())).shifted_left(like(1))
    digits = _sticky(quotient, ~(rest.is_zero | rest.equals(divisor)))
    size = _rounded(_Scaled(digits, first - second + (_ONE - 55)))
    size = chosen(_is_special(b), widened(like(0)), size)
    size = _or_infinite(size, _is_special(a) | _is_zero(b))
    is_invalid = _is_special(a) & _is_special(b) | _is_zero(a) & _is_zero(b)
    return _or_nan(_signed(_sign(a) ^ _sign(b), size), is_invalid, a, b)


def sqrt(x: Wide) -> Wide:
    """As in `divide`: 27 bits from float32's root, and then three digits of 9."""
    digits, exponent = _scaled(x).with_top_at(52)
    digits, like = digits.shifted_left(exponent & 1), exponent.like
    guess = _roughly(digits).apply(Op.SQRT, FLOAT32)
    root, inverse = widened((guess * (1 - 2.0**-19)).cast(UINT32)), _reciprocal(guess, 2.0**-18)
    rest = digits.minus(root.times(root))
    for done in (0, 9, 18):
        digit = widened((_roughly(rest) * inverse * 2.0 ** (8 - done)).cast(UINT32))
        taken = digit.times(root.shifted_left(like(10)).plus(digit))
        rest, root = (
            rest.shifted_left(like(18)).minus(taken),
            root.shifted_left(like(9)).plus(digit),
        )
    step = root.plus(root).plus(widened(like(1)))
    root = root.plus(widened((~rest.is_below(step)).count())).shifted_left(like(1))
    digits = _sticky(root, ~(rest.is_zero | rest.equals(step)))
    size = _rounded(_Scaled(digits, (exponent >> 1) + (_ONE // 2 - 28)))
    result = chosen(_is_zero(x) | _is_special(x), x, size)
    return _or_nan(result, x.is_negative & ~_is_zero(x), x)


def floor(x: Wide) -> Wide:
    field, like = x.high >> 20 & 0x7FF, x.high.like
    one = widened(like(1))
    fraction = one.shifted_left((field < 1075).choose(like(1075) - field, 0) & 63).minus(one)
    away = chosen(x.is_negative, x.plus(fraction), x)
    whole = Wide(away.low & ~fraction.low, away.high & ~fraction.high)
    small = (x.is_negative & ~_is_zero(x)).choose(like(0xBFF00000), _sign(x))
    return chosen(field < 1023, _with_high(small), whole)


def _ordered(x: Wide) -> Wide:
    """A signed integer in the order of the numbers. Both zeros give 0."""
    return _size(x).negated_if(x.is_negative)


def equal(a: Wide, b: Wide) -> Word:
    return _ordered(a).equals(_ordered(b)) & ~_is_nan(a)


def less(a: Wide, b: Wide) -> Word:
    return _ordered(a).is_below(_ordered(b), signed=True) & ~(_is_nan(a) | _is_nan(b))


def less_equal(a: Wide, b: Wide) -> Word:
    return ~(_ordered(b).is_below(_ordered(a), signed=True) | _is_nan(a) | _is_nan(b))


def from_unsigned(x: Wide) -> Wide:
    return _rounded(_Scaled(x, x.low.like(_ONE)))


def from_signed(x: Wide) -> Wide:
    return _signed(_sign(x), from_unsigned(x.magnitude()))


def to_integer(x: Wide) -> Wide:
    """Towards zero. What has no place in 64 bits gives the least signed integer."""
    digits, exponent = _scaled(x)
    like = exponent.like
    up, down = digits.shifted_left(exponent - _ONE & 63), like(_ONE) - exponent
    size = chosen(exponent < _ONE, digits.shifted_right((down < 63).choose(down, 63)), up)
    return chosen(exponent < _ONE + 12, size.negated_if(x.is_negative), _with_high(like(SIGN)))


def from_single(bits: Wide) -> Wide:
    """The float32 is in the low word."""
    field, fraction, like = bits.low >> 23 & 0xFF, bits.low & 0x7FFFFF, bits.low.like
    is_normal = ~field.equals(0)
    digits = widened(fraction | is_normal.count() << 23)
    size = _rounded(_Scaled(digits, is_normal.choose(field, 1) + (_ONE - 150)))
    quiet = fraction.equals(0).choose(like(0), _QUIET)
    special = Wide(fraction << 29, fraction >> 3 | quiet | _INFINITY)
    return _signed(bits.low & SIGN, chosen(field.equals(0xFF), special, size))


def _narrowed(x: Wide, dtype: DType) -> Word:
    fraction, width = np.finfo(dtype).nmant, 8 * dtype.itemsize
    payload = x.shifted_right(x.low.like(52 - fraction)).low & 2**fraction - 1
    nan = _is_nan(x).choose(payload | 1 << fraction - 1, 0)
    return _rounded(_scaled(x), dtype).low | nan | _sign(x) >> 32 - width


def to_single(x: Wide) -> Word:
    return _narrowed(x, FLOAT32)


def to_half(x: Wide) -> Word:
    return _narrowed(x, FLOAT16)
