"""The error and gamma functions."""

import math
from decimal import Context

from pumice.core import polynomials
from pumice.core.dtypes import FLOAT32
from pumice.lang.math.arithmetic import (
    absolute,
    copysign,
    floor,
    moderate_divide,
    polynomial,
    round_even,
)
from pumice.lang.math.exponentials import exp_of_pair, fast_exp2
from pumice.lang.math.logarithms import log_as_pair
from pumice.lang.math.pairs import Pair, exact_product, exact_sum, ordered_sum
from pumice.lang.math.trigonometry import half_pi
from pumice.lang.value import IrValue, constant, fma, select


def _erfc_of_positive(x: IrValue) -> IrValue:
    x = select(x > 28.0, 28.0, x)
    ratio, divisor = moderate_divide(x, x + 3.0), exact_sum(x + x, 1.0)
    # The last term makes up for the rounding of the divisor.
    excess = fma(ratio, polynomial(ratio - 0.5, polynomials.ERFC), -divisor.low / divisor.high)
    exponent = -exact_product(x, x)
    bell = exp_of_pair(exponent, exponent.high)
    return bell * moderate_divide(excess + 1.0, divisor.high)


def erfc(x: IrValue) -> IrValue:
    tail = _erfc_of_positive(absolute(x))
    return select(x < 0.0, 2.0 - tail, tail)


def erf(x: IrValue) -> IrValue:
    magnitude = absolute(x)
    if x.dtype == FLOAT32:
        past_one = select(magnitude > 4.0, 4.0, magnitude) - 1.0
        tail = fast_exp2(polynomial(past_one, polynomials.ERF_TAIL))
    else:
        tail = _erfc_of_positive(magnitude)
    near = x * (polynomial(x * x, polynomials.ERF) + 1.0)  # x P alone might be flushed
    return select(magnitude >= 1.0, copysign(1.0 - tail, x), near)


def normal_cdf(x: IrValue) -> IrValue:
    """For GELU. In float32 it costs less than erf, and its relative error grows to 2e-5 at -13."""
    if x.dtype != FLOAT32:
        return 0.5 * erfc(x * -math.sqrt(0.5))
    magnitude = absolute(x)
    ratio, bell = 1.0 / (magnitude + 4.0), fast_exp2(x * x * (-0.5 / math.log(2)))
    tail = select(magnitude > 13.0, 0.0, bell * ratio * polynomial(ratio, polynomials.NORMAL_TAIL))
    return select(x < 0.0, tail, 1.0 - tail)


def _log(x: Pair) -> Pair:
    result = log_as_pair(x.high)
    return Pair(result.high, result.low + x.low / x.high)


def _stirling(x: Pair) -> Pair:
    """lgamma from 1 on, with an absolute error well under an ulp of 1."""
    context, turn = Context(prec=40), 4 * half_pi()
    offset = context.divide(context.ln(context.divide(turn.numerator, turn.denominator)), 2)
    inverse = moderate_divide(constant(1.0, x.high.dtype), x.high)
    series = inverse * polynomial(inverse - 0.5, polynomials.STIRLING)
    return (x + -0.5) * (_log(x) + -1.0) + (Pair.of(offset, inverse) + -0.5 + series)


def _sine_over_pi(x: IrValue) -> Pair:
    """sin(πx) / π, for `x` up to 1/2."""
    square = exact_product(x, x)
    small = square.high * square.high * polynomial(square.high, polynomials.SINC)
    result = (square * Pair.of(-(half_pi() ** 2) * 2 / 3, x) + 1.0 + small) * x
    return ordered_sum(result.high, result.low)


def _log_gamma(x: IrValue) -> Pair:
    """Below 1, Γ(x) is Γ(1 + x) / x. Below 0, |Γ(x)| is π / (|sin(πx)| Γ(1 - x))."""
    magnitude = absolute(x)
    main = _stirling(exact_sum(magnitude, (x < 1.0).cast(x.dtype)))
    sine = _sine_over_pi(absolute(x - round_even(x)))
    reflected = x < -(2.0**-60)  # nearer to 0 the sine is `x`, and its halves might be flushed
    divisor = select(reflected, sine.high, select(x < 1.0, magnitude, 1.0))
    return main.negated_if(x < 0.0) + -_log(Pair(divisor, select(reflected, sine.low, 0.0)))


def gamma(x: IrValue) -> IrValue:
    logarithm = _log_gamma(x)
    result = exp_of_pair(ordered_sum(logarithm.high, logarithm.low), logarithm.high)
    result = select((x < 0.0) & (floor(x * 0.5) * 2.0 != floor(x)), -result, result)
    # Half of the least negative numbers may be flushed, so the sign of those is copied.
    result = select(absolute(x) < 1.0, copysign(result, x), result)
    return select((x < 0.0) & (floor(x) == x), math.nan, result)


def lgamma(x: IrValue) -> IrValue:
    """Around the zeros at 1 and 2 the error is relative. For negative `x` it is absolute there."""
    far = _log_gamma(x)
    result = select(absolute(far.high) < math.inf, far.rounded(), far.high)
    near = exact_sum(x, -2.0) * (x - 1.0) * polynomial(x - 1.5, polynomials.LGAMMA)
    result = select((x > 0.625) & (x < 2.625), near.rounded() + 0.0, result)
    return select((x <= 0.0) & (floor(x) == x), math.inf, result)
