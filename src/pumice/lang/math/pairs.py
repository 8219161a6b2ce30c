"""Numbers held as the sum of two floats, for the steps that need more bits than one has.

Products are made exact by cutting their factors in half, since `fma` need not be fused.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from pumice.lang.math.arithmetic import bits_of, fraction_bits
from pumice.lang.value import IrValue, Number, constant, fma, select


def split(number: Fraction | Decimal, bits: int) -> tuple[float, float]:
    """The nearest float of so many significant bits, and what is left over."""
    scale = Fraction(2) ** (bits - math.frexp(number)[1])
    high = round(Fraction(number) * scale) / scale
    return float(high), float(Fraction(number) - high)


def leading(x: IrValue, count: int) -> IrValue:
    """`x` cut down to so many significant bits."""
    bits, sign = bits_of(x)
    return (bits & 2 * sign - (1 << fraction_bits(x) + 1 - count)).bitcast(x.dtype)


def half_width(x: IrValue) -> int:
    """The product of two floats of this many bits is exact."""
    return (fraction_bits(x) + 1) // 2


def halves(x: IrValue) -> tuple[IrValue, IrValue]:
    high = leading(x, half_width(x))
    return high, x - high


@dataclass(frozen=True)
class Pair:
    """`low` is much the smaller, but may be over an ulp of `high`. Beside infinity it is junk."""

    high: IrValue
    low: IrValue

    @staticmethod
    def of(number: Fraction | Decimal | int, like: IrValue) -> Pair:
        high, low = split(Fraction(number), fraction_bits(like) + 1)
        return Pair(constant(high, like.dtype), constant(low, like.dtype))

    def __add__(self, other: Pair | Number) -> Pair:
        if isinstance(other, Pair):
            return Pair(self.high, self.low + other.low) + other.high
        total = exact_sum(self.high, other)
        return Pair(total.high, total.low + self.low)

    def __mul__(self, other: Pair | IrValue) -> Pair:
        if isinstance(other, Pair):
            product = self * other.high
            return Pair(product.high, fma(self.rounded(), other.low, product.low))
        product = exact_product(self.high, other)
        return Pair(product.high, fma(self.low, other, product.low))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def negated_if(self, test: IrValue) -> Pair:
        return Pair(select(test, -self.high, self.high), select(test, -self.low, self.low))

    def rounded(self) -> IrValue:
        return self.high + self.low


def ordered_sum(large: Number, small: IrValue) -> Pair:
    """Exact if `large` is no smaller than `small`, or is 0."""
    total = large + small
    return Pair(total, (large - total) + small)


def exact_sum(a: IrValue, b: Number) -> Pair:
    total = a + b
    from_b = total - a
    return Pair(total, (a - (total - from_b)) + (b - from_b))


def exact_product(a: IrValue, b: IrValue) -> Pair:
    product, (a_high, a_low), (b_high, b_low) = a * b, halves(a), halves(b)
    error = a_high * b_high - product
    return Pair(product, fma(a_low, b_low, fma(a_low, b_high, fma(a_high, b_low, error))))
