"""Exponentials and the hyperbolic functions.

Vulkan's own `exp2` may be off by 3 + 2|x| ulp, so it serves only where that error is damped.
"""

import math
from decimal import Context

from pumice.core import polynomials
from pumice.core.dtypes import FLOAT32, INT32
from pumice.ir.kernel import Op
from pumice.lang.math.arithmetic import (
    absolute,
    copysign,
    exponent_bias,
    fraction_bits,
    moderate_divide,
    odd_polynomial,
    polynomial,
    power_of_two,
    signed_bits,
)
from pumice.lang.math.pairs import Pair, ordered_sum, split
from pumice.lang.tracing import features
from pumice.lang.value import IrValue, Number, apply, constant, fma, select

_LOG2_E = math.log2(math.e)
# The first and last float32 whose exponentials are normal numbers.
_LEAST_SINGLE, _GREATEST_SINGLE = -87.33654, 88.72283


def ln2_parts(like: IrValue) -> tuple[float, float]:
    """The first is so short that its product with any exponent is exact."""
    return split(Context(prec=40).ln(2), 16 if like.dtype == FLOAT32 else 42)


def nearest(x: IrValue, factor: Number) -> tuple[IrValue, IrValue]:
    """The whole number nearest to a product, and a float whose last bits hold it."""
    shift = 1.5 * 2.0 ** fraction_bits(x)
    shifted = fma(x, factor, shift)
    return shifted - shift, shifted


def _reduce(x: IrValue) -> tuple[IrValue, IrValue]:
    """The nearest number of octaves, as `nearest` holds it, and the rest of `x`."""
    (octaves, shifted), (high, low) = nearest(x, _LOG2_E), ln2_parts(x)
    return shifted, fma(octaves, -low, fma(octaves, -high, x))


def _exponent(shifted: IrValue) -> IrValue:
    return signed_bits(shifted).cast(INT32) << 16 >> 16


def _near_zero(x: IrValue) -> IrValue:
    return fma(fma(polynomial(x, polynomials.EXP), x, 1.0), x, 1.0)


def _scaled(x: IrValue, exponent: IrValue, octaves: IrValue) -> IrValue:
    """x 2^exponent, in two steps that can each be taken. `octaves` is the exponent, unbounded."""
    half, most = exponent >> 1, 1.5 * exponent_bias(x)
    result = x * power_of_two(half, x) * power_of_two(exponent - half, x)
    return select(octaves < -most, 0.0, select(octaves < most, result, octaves + math.inf))


def _raised(x: IrValue, shifted: IrValue) -> IrValue:
    """By the octaves that `nearest` gave, to a normal float32."""
    return (signed_bits(x) + (signed_bits(shifted) << 23)).bitcast(FLOAT32)


def quick_exp2(rest: IrValue, shifted: IrValue) -> IrValue:
    """Of the whole number that `nearest` gave, and up to a half more. The result must be normal."""
    return _raised(_near_zero(rest * math.log(2)), shifted)


def fast_exp2(x: IrValue) -> IrValue:
    """Of a float32, by a GPU's own instruction. A CPU has none."""
    if not features().lanes:
        return apply(Op.EXP2, x)
    x = select(x < -127.0, -127.0, x)
    octaves, shifted = nearest(x := select(x > 128.0, 128.0, x), 1.0)
    power = (signed_bits(shifted) + 127 << 23).bitcast(FLOAT32)  # from 0 to infinity
    return _near_zero((x - octaves) * math.log(2)) * power


def fast_exp(x: IrValue) -> IrValue:
    """Of a float32, in two instructions of a GPU. The error grows with |x|, to hundreds of ulp."""
    return fast_exp2(x * _LOG2_E)


def exp(x: IrValue) -> IrValue:
    """To keep float32 short, it gives 0 for what would be subnormal."""
    shifted, rest = _reduce(x)
    if x.dtype != FLOAT32:
        return _scaled(_near_zero(rest), _exponent(shifted), x * _LOG2_E)
    result = _raised(_near_zero(rest), shifted)
    return select(x < _LEAST_SINGLE, 0.0, select(x <= _GREATEST_SINGLE, result, x + math.inf))


def exp2(x: IrValue) -> IrValue:
    octaves, shifted = nearest(x, 1.0)
    return _scaled(_near_zero((x - octaves) * math.log(2)), _exponent(shifted), x)


def exp_of_pair(x: Pair, rough: IrValue) -> IrValue:
    """Little more than the last rounding is lost. `rough` is near `x`, also where that is huge."""
    (octaves, shifted), (high, low) = nearest(x.rounded(), _LOG2_E), ln2_parts(rough)
    rest = ordered_sum(fma(octaves, -high, x.high), fma(octaves, -low, x.low))
    linear = ordered_sum(1.0, rest.high)
    small = fma(rest.low, linear.high, linear.low)
    small = fma(rest.high * rest.high, polynomial(rest.high, polynomials.EXP), small)
    return _scaled(linear.high + small, _exponent(shifted), rough * _LOG2_E)


def expm1(x: IrValue) -> IrValue:
    most = (exponent_bias(x) + 1.25) * math.log(2)
    shifted, rest = _reduce(select(x < -40.0, -40.0, select(x > most, most, x)))
    near, exponent = fma(rest * rest, polynomial(rest, polynomials.EXP), rest), _exponent(shifted)
    half = power_of_two(exponent - 1, x)  # the whole may not be finite
    return copysign(select(exponent == 0, near, 2.0 * fma(half, near, half - 0.5)), x)


def _half_exponentials(x: IrValue) -> tuple[IrValue, IrValue]:
    """exp(|x|) / 2, which is finite for longer than exp(|x|), and exp(-|x|) / 2 as an addend."""
    shifted, rest = _reduce(absolute(x))
    grown = _scaled(_near_zero(rest), _exponent(shifted) - 1, absolute(x) * _LOG2_E)
    return grown, moderate_divide(constant(0.25, x.dtype), grown)


def sinh(x: IrValue) -> IrValue:
    grown, shrunk = _half_exponentials(x)
    near = odd_polynomial(x, polynomials.SINH)
    return copysign(select(absolute(x) < 1.0, near, grown - shrunk), x)


def cosh(x: IrValue) -> IrValue:
    grown, shrunk = _half_exponentials(x)
    return grown + shrunk


def tanh(x: IrValue) -> IrValue:
    magnitude = absolute(x)
    grown = fast_exp2(magnitude * (2 * _LOG2_E)) if x.dtype == FLOAT32 else exp(magnitude * 2.0)
    near = odd_polynomial(x, polynomials.TANH)
    return copysign(select(magnitude >= 1.25, 1.0 - 2.0 / (grown + 1.0), near), x)
