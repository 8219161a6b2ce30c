"""Functions that drivers compute loosely, wrongly at the edges, or not at all.

The polynomials are Chebyshev fits on the ranges where they are used.
"""

import math
from collections.abc import Sequence

from pumice.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from pumice.core.errors import UnsupportedError
from pumice.ir.kernel import Op
from pumice.lang.value import Number, Value, apply, constant, fma, select

_LOG2_E = math.log2(math.e)
_MULTIPLIED_BITS = 5
_TANH = (-0.333333284, 0.133327827, -0.0538524948, 0.0210036356, -0.00610494148)
_ERF = (
    *(1.12837911, -0.37612626, 0.112835974, -0.0268543288),
    *(0.00518931216, -0.000801885501, 7.88249672e-05),
)
_LOG2_ERFC = (
    *(-0.0010920749, -1.62436783, -0.92201674, -0.149057776),
    *(0.0326366276, -0.00495835161, 0.0004581596, -1.92013922e-05),
)
_TWICE_ATANH = (2.0, 0.666668177, 0.399747878, 0.299258947)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _single(name: str, x: Value) -> None:
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"{name} of {x.dtype} on a GPU")


def _bits(x: Value) -> tuple[Value, int]:
    """A float as an unsigned integer, and the mask of its sign."""
    return x.bitcast(UINT32 if x.dtype == FLOAT32 else UINT64), 1 << 8 * x.dtype.itemsize - 1


def isnan(x: Value) -> Value:
    """By its bits: a driver may assume that `x != x` is false."""
    bits, sign = _bits(x)
    return (bits & sign - 1) > (0x7F800000 if x.dtype == FLOAT32 else 0x7FF << 52)


def absolute(x: Value) -> Value:
    if x.dtype.kind != "f":
        return select(x < 0, -x, x)
    bits, sign = _bits(x)
    return (bits & sign - 1).bitcast(x.dtype)


def copysign(magnitude: Value, x: Value) -> Value:
    bits, sign = _bits(x)
    return (_bits(absolute(magnitude))[0] | bits & sign).bitcast(x.dtype)


def maximum(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a | b
    return select((a > b) | isnan(a) if a.dtype.kind == "f" else a > b, a, b)


def minimum(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a & b
    return select((a < b) | isnan(a) if a.dtype.kind == "f" else a < b, a, b)


def _refined(estimate: Value, residual: Value, slope: Value) -> Value:
    """One Newton step. A GPU's 21 / 7 may be just under 3, which `floor` then turns into 2."""
    better = fma(residual, slope, estimate)
    return select((residual != 0.0) & (absolute(better) < math.inf), better, estimate)


def divide(a: Value, b: Value) -> Value:
    """Integers round towards zero, and a zero divisor gives 0."""
    if a.dtype.kind == "f":
        quotient = a / b
        return _refined(quotient, fma(-quotient, b, a), 1.0 / b)
    minus_one = b == -1 if a.dtype.kind == "i" else False  # the least integer would overflow
    quotient = apply(Op.DIVIDE, a, select((b == 0) | minus_one, 1, b))
    return select(b == 0, 0, select(minus_one, -a, quotient))


def sqrt(x: Value) -> Value:
    root = apply(Op.SQRT, x)
    return _refined(root, fma(-root, root, x), 0.5 / root)


def floor(x: Value) -> Value:
    return apply(Op.FLOOR, x)


def exp2(x: Number) -> Value:
    return apply(Op.EXP2, x)


def exp(x: Value) -> Value:
    if x.dtype == FLOAT32:
        return exp2(x * _LOG2_E)
    bounded = select(x < -750.0, -750.0, select(x > 710.0, 710.0, x))
    whole = floor(fma(bounded, _LOG2_E, 0.5))
    # ln 2 in two parts, the first so short that its product is exact.
    rest = fma(whole, -1.9082149292705877e-10, fma(whole, -0.6931471803691238, bounded))
    result = _polynomial(rest, [1 / math.factorial(n) for n in range(14)])
    exponent = whole.cast(INT32)
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # 2^exponent may not be normal
        result *= ((part + 1023).cast(INT64) << 52).bitcast(FLOAT64)
    return select(isnan(x), x, result)


def log(x: Value) -> Value:
    """Vulkan's own has only an absolute bound near 1, and no rule for 0 and below."""
    single = x.dtype == FLOAT32
    whole, fraction, least = (INT32, 23, 2.0**-126) if single else (INT64, 52, 2.0**-1022)
    tiny = x < least
    bits = select(tiny, x * 2.0**fraction, x).bitcast(whole)
    # This leaves a mantissa between the roots of 1/2 and of 2.
    exponent = (bits - constant(math.sqrt(0.5), x.dtype).bitcast(whole)) >> fraction
    mantissa = (bits - (exponent << fraction)).bitcast(x.dtype)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _TWICE_ATANH if single else [2 / (2 * n + 1) for n in range(11)]
    octaves = select(tiny, exponent - fraction, exponent).cast(x.dtype)
    result = fma(octaves, math.log(2), ratio * _polynomial(ratio * ratio, series))
    special = select(x == 0.0, -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def power(x: Value, y: Value) -> Value:
    magnitude, is_whole = absolute(x), floor(y) == y
    result = select((y == 0.0) | (magnitude == 1.0), 1.0, exp(y * log(magnitude)))
    # The common powers come out exact where they can: 10^3 must not be 999.9999.
    count, product, square = absolute(y).cast(UINT32), constant(1.0, x.dtype), magnitude
    for bit in range(_MULTIPLIED_BITS):
        product, square = (
            select((count >> bit & 1) == 1, product * square, product),
            square * square,
        )
    product = select(y < 0.0, divide(constant(1.0, x.dtype), product), product)
    result = select(is_whole & (absolute(y) < 2.0**_MULTIPLIED_BITS), product, result)
    result = select(y == 0.5, sqrt(magnitude), result)
    result = select(is_whole & (floor(y * 0.5) != y * 0.5), copysign(result, x), result)
    return select((x < 0.0) & (x > -math.inf) & ~is_whole, math.nan, result)


def tanh(x: Value) -> Value:
    _single("tanh", x)
    magnitude, square = absolute(x), x * x
    near = fma(magnitude * square, _polynomial(square, _TANH), magnitude)
    far = 1.0 - 2.0 / (exp2(select(magnitude > 10.0, 10.0, magnitude) * (2 * _LOG2_E)) + 1.0)
    return select(isnan(x), x, copysign(select(magnitude < 0.625, near, far), x))


def erf(x: Value) -> Value:
    _single("erf", x)
    magnitude = absolute(x)
    far = 1.0 - exp2(_polynomial(select(magnitude > 4.0, 4.0, magnitude), _LOG2_ERFC))
    return select(magnitude >= 1.0, copysign(far, x), x * _polynomial(x * x, _ERF))
