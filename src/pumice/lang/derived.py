"""The elementary functions that follow from others, in forms that do not cancel."""

import math

from pumice.lang.maths import (
    absolute,
    bits_of,
    copysign,
    divide,
    erf,
    exp,
    floor,
    isnan,
    log,
    maximum,
    minimum,
    polynomial,
    sqrt,
)
from pumice.lang.trigonometry import atan, cos, sin
from pumice.lang.value import Value, constant, select

_HUGE = 2.0**30  # from here on, x² + 1 is x² even in float64


def ceil(x: Value) -> Value:
    return -floor(-x)


def trunc(x: Value) -> Value:
    return copysign(floor(absolute(x)), x)


def nextafter(x: Value, target: Value) -> Value:
    bits = bits_of(x)[0]
    moved = select((x < target) ^ (x < 0.0), bits + 1, bits - 1).bitcast(x.dtype)
    least = copysign(constant(1, bits.dtype).bitcast(x.dtype), target)
    result = select(x == target, target, select(x == 0.0, least, moved))
    return select(isnan(x) | isnan(target), math.nan, result)


def cbrt(x: Value) -> Value:
    return copysign(exp(log(absolute(x)) / 3.0), x)


def hypot(a: Value, b: Value) -> Value:
    a, b = absolute(a), absolute(b)
    top = maximum(a, b)
    ratio = select(top == 0.0, 0.0, minimum(a, b) / top)
    return select((a == math.inf) | (b == math.inf), math.inf, top * sqrt(ratio * ratio + 1.0))


def exp2(x: Value) -> Value:
    return exp(x * math.log(2))


def expm1(x: Value) -> Value:
    grown = exp(x)
    near = select(grown == 1.0, x, (grown - 1.0) * divide(x, log(grown)))
    return select(absolute(x) < 0.5, near, grown - 1.0)


def log2(x: Value) -> Value:
    return log(x) / math.log(2)


def log10(x: Value) -> Value:
    return log(x) / math.log(10)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    kept = rounded - 1.0
    return select(kept == 0.0, x, log(rounded) * select(kept == x, 1.0, divide(x, kept)))


def tan(x: Value) -> Value:
    return divide(sin(x), cos(x))


def asin(x: Value) -> Value:
    return atan(divide(x, sqrt((1.0 - x) * (1.0 + x))))


def acos(x: Value) -> Value:
    return 2.0 * atan(sqrt(divide(1.0 - x, 1.0 + x)))


def atan2(y: Value, x: Value) -> Value:
    a, b = absolute(y), absolute(x)
    angle = atan(select(a == b, (a != 0.0).cast(a.dtype), divide(a, b)))
    return copysign(select(copysign(constant(1.0, x.dtype), x) < 0.0, math.pi - angle, angle), y)


def sinh(x: Value) -> Value:
    a = absolute(x)
    grown, root = expm1(a), exp(a * 0.5)  # exp(a) overflows before its half does
    return copysign(select(a < 20.0, 0.5 * (grown + grown / (grown + 1.0)), 0.5 * root * root), x)


def cosh(x: Value) -> Value:
    root = exp(absolute(x) * 0.5)
    return 0.5 * root * root + 0.5 / root / root


def asinh(x: Value) -> Value:
    a = absolute(x)
    moderate = log1p(a + a * a / (1.0 + sqrt(1.0 + a * a)))
    return copysign(select(a > _HUGE, log(a) + math.log(2), moderate), x)


def acosh(x: Value) -> Value:
    above = x - 1.0
    moderate = log1p(above + sqrt(above) * sqrt(x + 1.0))
    return select(x > _HUGE, log(x) + math.log(2), moderate)


def atanh(x: Value) -> Value:
    a = absolute(x)
    return copysign(0.5 * log1p(2.0 * a / (1.0 - a)), x)


def erfc(x: Value) -> Value:
    return 1.0 - erf(x)


def lgamma(x: Value) -> Value:
    """Stirling's series, eight steps further on, and reflected for negative `x`."""
    a = absolute(x)
    z = a + 8.0
    series = polynomial(1.0 / (z * z), (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)) / z
    result = (z - 0.5) * log(z) - z + (series + math.log(2 * math.pi) / 2)
    for step in range(8):
        result -= log(a + float(step))
    reflected = math.log(math.pi) - log(absolute(a * sin((a - floor(a)) * math.pi))) - result
    return select(a == math.inf, a, select(x < 0.0, reflected, result))


def gamma(x: Value) -> Value:
    result = copysign(exp(lgamma(x)), select(x < 0.0, sin(x * math.pi), x))
    return select((x < 0.0) & (floor(x) == x), math.nan, result)
