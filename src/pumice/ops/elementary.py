"""The elementary functions that follow from the primitive ones, in forms that do not cancel."""

import math

from pumice.graph.value import Operand, Value, elementwise
from pumice.ops.arithmetic import absolute, equal, exp, log, sqrt, where

_HUGE = 2.0**30  # from here on, x² + 1 is x² even in float64


def _odd(x: Value, of_magnitude: Operand) -> Value:
    """A function that is odd, from its value at |x|. Zeros keep their sign."""
    result = where(equal(x, 0), absolute(x), of_magnitude)
    return where(x < 0, -result, where(equal(x, 0), x, result))


def log1p(x: Value) -> Value:
    """The last factor undoes the rounding of `1 + x`."""
    rounded = x + 1
    kept = rounded - 1
    return where(equal(kept, 0), x, log(rounded) * where(equal(kept, x), 1, x / kept))


def expm1(x: Value) -> Value:
    """Near 0, the last factor undoes the error of `exp`."""
    grown = exp(x)
    near = where(equal(grown, 1), x, (grown - 1) * (x / log(grown)))
    return where(absolute(x) < 0.5, near, grown - 1)


def tan(x: Value) -> Value:
    return elementwise("sin", x) / elementwise("cos", x)


def asin(x: Value) -> Value:
    return elementwise("atan", x / sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return 2 * elementwise("atan", sqrt((1 - x) / (1 + x)))


def sinh(x: Value) -> Value:
    a = absolute(x)
    grown, root = expm1(a), exp(a * 0.5)  # exp(a) overflows before its half does
    return _odd(x, where(a < 20, 0.5 * (grown + grown / (grown + 1)), 0.5 * root * root))


def cosh(x: Value) -> Value:
    root = exp(absolute(x) * 0.5)
    return 0.5 * root * root + 0.5 / root / root


def asinh(x: Value) -> Value:
    a = absolute(x)
    moderate = log1p(a + a * a / (1 + sqrt(1 + a * a)))
    return _odd(x, where(a > _HUGE, log(a) + math.log(2), moderate))


def acosh(x: Value) -> Value:
    above = x - 1
    moderate = log1p(above + sqrt(above) * sqrt(x + 1))
    return where(x > _HUGE, log(x) + math.log(2), moderate)


def atanh(x: Value) -> Value:
    a = absolute(x)
    return _odd(x, 0.5 * log1p(2 * a / (1 - a)))
