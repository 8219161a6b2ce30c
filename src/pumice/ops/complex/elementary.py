"""The elementary functions of complex tensors, from those of real ones.

Infinities, NaN and the signs of zeros follow the Python array API standard, and NumPy where that
leaves a choice. Every case is computed for every element, and `where` picks one.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from pumice.graph.value import Value, at_hand, broadcast_shapes, broadcast_to, constant, elementwise
from pumice.ops.arithmetic import absolute, equal, maximum, minimum, where
from pumice.ops.complex.tensor import Complex

_HUGE = 2.0**30  # from here on, z² + 1 is z² even in float64
_MOST_MULTIPLIED = 99  # the greatest exponent that NumPy multiplies out

_atan2, _copysign, _hypot, _isnan, _log1p = (
    partial(elementwise, name) for name in ("atan2", "copysign", "hypot", "isnan", "log1p")
)


def _isinf(x: Value) -> Value:
    return equal(absolute(x), math.inf)


def _isfinite(x: Value) -> Value:
    return absolute(x) < math.inf


def _is_zero(z: Complex) -> Value:
    return equal(z.real, 0) & equal(z.imag, 0)


def _number(real: float, imag: float, like: Complex) -> Complex:
    return Complex(constant(real, like.real.dtype), constant(imag, like.real.dtype))


def _choose(test: Value, yes: Complex, no: Complex) -> Complex:
    """A test that is known now leaves the other case out of the graph, and its shape too."""
    known = at_hand(test)
    if known is not None and known.size == 1:
        return yes if known.item() else no
    return Complex(where(test, yes.real, no.real), where(test, yes.imag, no.imag))


def _scale(z: Complex) -> Value:
    """An even power of two that moves `z` away from both ends of the range."""
    is_large = absolute(z.real) + absolute(z.imag) > 4
    return where(is_large, 0.25, constant(2.0**54, z.real.dtype))


def _cos_and_sin(angle: Value) -> tuple[Value, Value]:
    return elementwise("cos", angle), elementwise("sin", angle)


def divide(z: Complex, w: Complex) -> Complex:
    """Smith's method, which squares nothing."""
    z_scale, w_scale = _scale(z), _scale(w)
    (a, b), (c, d) = (z * z_scale).parts, (w * w_scale).parts
    steep, by_zero = absolute(c) < absolute(d), _is_zero(w)
    long, short = where(steep, d, c), where(steep, c, d)
    ratio = short / long
    real = where(by_zero, a, where(steep, a * ratio + b, a + b * ratio))
    imag = where(by_zero, b, where(steep, b * ratio - a, b - a * ratio))
    divisor = where(by_zero, 0, long + short * ratio)
    return Complex(real / divisor, imag / divisor) * (w_scale / z_scale)


def reciprocal(z: Complex) -> Complex:
    return divide(_number(1, 0, z), z)


def sign(z: Complex) -> Complex:
    a, b = (z * _scale(z)).parts
    length = _hypot(a, b)
    is_extreme = equal(length, 0) | _isinf(length)
    real, imag = (
        where(_isinf(x), _copysign(1, x), where(is_extreme, 0, x / length)) for x in (a, b)
    )
    undefined = _isnan(a) | _isnan(b) | _isinf(a) & _isinf(b)
    return Complex(where(undefined, math.nan, real), where(undefined, math.nan, imag))


def sqrt(z: Complex) -> Complex:
    scale, (a, b) = _scale(z), z.parts
    twice_square = absolute(a * scale) + _hypot(a * scale, b * scale)
    large = elementwise("sqrt", twice_square * 0.5) / elementwise("sqrt", scale)
    large = where(_isinf(b), math.inf, large)
    small = where(_isinf(b) | _is_zero(z), large, absolute(b) / (large + large))
    return Complex(where(a < 0, small, large), _copysign(where(a < 0, large, small), b))


def _is_near_overflow(exponent: Value, z: Complex, base: float = math.e) -> Value:
    """From here on a power is taken as two factors, since a sine may bring it back into range."""
    return exponent > int(math.log(float(np.finfo(z.dtype).max) / 1.5, base))


def _exponential(name: str, base: float, z: Complex) -> Complex:
    a, b = z.parts
    cos, sin = _cos_and_sin(b if base == math.e else b * math.log(base))
    halved = _is_near_overflow(a, z, base)
    first = elementwise(name, where(halved, a * 0.5, a))
    second, aimless = where(halved, first, 1), _isinf(a) & ~_isfinite(b)
    real = where(aimless, first, first * cos * second)
    imag = where(equal(b, 0) | aimless & (a < 0), _copysign(0, b), first * sin * second)
    return Complex(real, imag)


exp, exp2 = partial(_exponential, "exp", math.e), partial(_exponential, "exp2", 2)


def expm1(z: Complex) -> Complex:
    (a, b), far = z.parts, exp(z) - 1
    half_sin = elementwise("sin", b * 0.5)
    near = elementwise("expm1", a) * elementwise("cos", b) - 2 * half_sin * half_sin
    return Complex(where(absolute(a) < 1, near, far.real), far.imag)


def _logarithm(name: str, base: float, z: Complex) -> Complex:
    """Of the longer part, corrected for the shorter: |z| would overflow, and be rounded near 1."""
    (a, b), unit = map(absolute, z.parts), 1 / math.log(base)
    long, short = maximum(a, b), minimum(a, b)
    ratio = where(equal(long, short), 1, short / long)
    real = elementwise(name, long) + _log1p(ratio * ratio) * (unit / 2)
    return Complex(where(_isinf(a) | _isinf(b), math.inf, real), _atan2(z.imag, z.real) * unit)


log = partial(_logarithm, "log", math.e)


def log1p(z: Complex) -> Complex:
    (a, b), far = z.parts, log(z + 1)
    near = _log1p(a * (a + 2) + b * b) * 0.5
    return Complex(where((absolute(a) < 0.5) & (absolute(b) < 1), near, far.real), far.imag)


def _whole_power(z: Complex, count: Value) -> Complex:
    """From the highest bit of `count` down. A product with 1 would spoil zeros and infinities."""
    result = z
    for bit in reversed(range(_MOST_MULTIPLIED.bit_length() - 1)):
        so_far, before = (elementwise("floor", count * 0.5**n) for n in (bit, bit + 1))
        result = _choose(before > 0, result * result, result)
        result = _choose((before > 0) & (so_far > before + before), result * z, result)
    return result


def _multiplied_out(z: Complex, exponent: Value) -> Complex:
    count, inverts = absolute(exponent), exponent < 0
    # A product that will be inverted is kept 2^26 clear of where its terms are flushed to zero.
    shift = where(absolute(z.real) + absolute(z.imag) < 1, elementwise("ceil", 26 / count), 0)
    product = _whole_power(_choose(inverts, z * elementwise("exp2", shift), z), count)
    inverse = reciprocal(product) * elementwise("exp2", shift * count)
    was_finite, is_finite = (_isfinite(x.real) & _isfinite(x.imag) for x in (z, product))
    return _choose(inverts, _choose(was_finite & ~is_finite, _number(0, 0, z), inverse), product)


def power(z: Complex, w: Complex) -> Complex:
    count, zero = absolute(w.real), _number(0, 0, z)
    is_whole = equal(w.imag, 0) & equal(elementwise("floor", count), count)
    multiplied = _multiplied_out(z, w.real)
    result = _choose(is_whole & (count <= _MOST_MULTIPLIED), multiplied, exp(w * log(z)))
    result = _choose(_is_zero(z), _choose(w.real > 0, zero, _number(math.nan, math.nan, z)), result)
    real, imag = _choose(_is_zero(w), _number(1, 0, z), result).parts
    shape = broadcast_shapes(z.shape, w.shape)
    return Complex(broadcast_to(real, shape), broadcast_to(imag, shape))


def _sinh_and_cosh(z: Complex) -> tuple[Value, Value, Value]:
    """Of the real part, and a factor that is still to be applied to both."""
    a = z.real
    halved, root = _is_near_overflow(absolute(a), z), elementwise("exp", absolute(a) * 0.5)
    odd = where(halved, _copysign(root * 0.5, a), elementwise("sinh", a))
    return odd, where(halved, root * 0.5, elementwise("cosh", a)), where(halved, root, 1)


def sinh(z: Complex) -> Complex:
    (a, b), (odd, even, factor), (cos, sin) = z.parts, _sinh_and_cosh(z), _cos_and_sin(z.imag)
    real = where((equal(a, 0) | _isinf(a)) & ~_isfinite(b), absolute(a), odd * cos * factor)
    return Complex(real, where(equal(b, 0), b, even * sin * factor))


def cosh(z: Complex) -> Complex:
    (a, b), (odd, even, factor), (cos, sin) = z.parts, _sinh_and_cosh(z), _cos_and_sin(z.imag)
    real = where(_isinf(a) & ~_isfinite(b), math.inf, even * cos * factor)
    imag = where(equal(a, 0) & ~_isfinite(b), 0, odd * sin * factor)
    return Complex(real, where(equal(b, 0), b * _copysign(1, a), imag))


def tanh(z: Complex) -> Complex:
    (a, b), (cos, sin) = z.parts, _cos_and_sin(z.imag)
    odd, even = elementwise("sinh", a), elementwise("cosh", a)
    divisor = odd * odd + cos * cos
    # Past 20 the real part rounds to 1, and the squares would soon overflow.
    saturated = (absolute(a) > 20) & _isfinite(b) | _isinf(a)
    real = where(saturated, _copysign(1, a), odd * even / divisor)
    imag = sin * cos * where(saturated, 4 * elementwise("exp", -2 * absolute(a)), 1 / divisor)
    imag = where(equal(b, 0) | _isinf(a) & ~_isfinite(b), _copysign(0, b), imag)
    return Complex(where(equal(a, 0), a, real), imag)


def _arc(z: Complex) -> tuple[Value, Value]:
    """The real part of sqrt(1 - z²), and the size of the imaginary part of the arcsine.

    By Kahan's products of sqrt(1 - z) and sqrt(1 + z), whose terms have one sign.
    """
    a, b = map(absolute, z.parts)
    (p, q), (r, s) = sqrt(Complex(1 - a, b)).parts, sqrt(Complex(1 + a, b)).parts
    huge = (a > _HUGE) | (b > _HUGE)
    width = where(equal(a, 0), 1, where(huge, b, p * r + q * s))
    return width, where(huge, log(z).real + math.log(2), elementwise("asinh", p * s + q * r))


def asin(z: Complex) -> Complex:
    width, height = _arc(z)
    return Complex(_atan2(z.real, width), _copysign(height, z.imag))


def acos(z: Complex) -> Complex:
    width, height = _arc(z)
    return Complex(_atan2(width, z.real), -_copysign(height, z.imag))


def acosh(z: Complex) -> Complex:
    width, height = _arc(z)
    return Complex(height, _copysign(_atan2(width, z.real), z.imag))


def atanh(z: Complex) -> Complex:
    a, b = map(absolute, z.parts)
    gap, length = 1 - a, _hypot(a, b)
    real = _log1p(4 * a / (gap * gap + b * b)) * 0.25
    by_pole = equal(a, 1) & (b < 1 / _HUGE)  # where b² may underflow
    real = where(by_pole, (math.log(2) - elementwise("log", b)) * 0.5, real)
    real = where(length > _HUGE, a / length / length, real)
    real = where(_isinf(length) | equal(a, 0), 0, real)
    imag = where(_isinf(b), math.pi / 2, _atan2(b, (gap * (1 + a) - b * b) * 0.5) * 0.5)
    return Complex(_copysign(real, z.real), _copysign(imag, z.imag))


def _mirrored(function: Callable[[Complex], Complex], z: Complex) -> Complex:
    """-i f(iz), for an odd function that is real on the real axis."""
    imag, real = function(Complex(z.imag, z.real)).parts
    return Complex(real, imag)


COMPLEX_FUNCTIONS: dict[str, Callable[..., Complex]] = {
    "divide": divide,
    "reciprocal": reciprocal,
    "sign": sign,
    "power": power,
    "sqrt": sqrt,
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log1p": log1p,
    "log2": partial(_logarithm, "log2", 2),
    "log10": partial(_logarithm, "log10", 10),
    "sin": partial(_mirrored, sinh),
    "cos": lambda z: cosh(Complex(-z.imag, z.real)),
    "tan": partial(_mirrored, tanh),
    "asin": asin,
    "acos": acos,
    "atan": partial(_mirrored, atanh),
    "sinh": sinh,
    "cosh": cosh,
    "tanh": tanh,
    "asinh": partial(_mirrored, asin),
    "acosh": acosh,
    "atanh": atanh,
}
