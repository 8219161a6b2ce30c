"""Functions that drivers compute loosely, wrongly at the edges, or not at all.

The polynomials are Chebyshev fits on the ranges where they are used.
"""

import math
from collections.abc import Sequence

from pumice.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from pumice.ir.kernel import Op
from pumice.lang.frontend import function
from pumice.lang.tracing import features
from pumice.lang.value import Number, Value, apply, constant, fma, index, select

_LOG2_E = math.log2(math.e)
_MULTIPLIED_BITS = 5
_ERF_TERMS = 110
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


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def fraction_bits(x: Value) -> int:
    return 23 if x.dtype == FLOAT32 else 52


def bits_of(x: Value) -> tuple[Value, int]:
    """A float as an unsigned integer, and the mask of its sign."""
    return x.bitcast(UINT32 if x.dtype == FLOAT32 else UINT64), 1 << 8 * x.dtype.itemsize - 1


def isnan(x: Value) -> Value:
    """By its bits: a driver may assume that `x != x` is false."""
    bits, sign = bits_of(x)
    return (bits & sign - 1) > (0x7F800000 if x.dtype == FLOAT32 else 0x7FF << 52)


def absolute(x: Value) -> Value:
    if x.dtype.kind != "f":
        return select(x < 0, -x, x)
    bits, sign = bits_of(x)
    return (bits & sign - 1).bitcast(x.dtype)


def copysign(magnitude: Value, x: Value) -> Value:
    bits, sign = bits_of(x)
    return (bits_of(absolute(magnitude))[0] | bits & sign).bitcast(x.dtype)


def _second_if(test: Value, a: Value, b: Value) -> Value:
    """NaN wins. `b` is mostly a constant, and on a strict driver a NaN in `a` fails `test`."""
    if a.dtype.kind != "f":
        return select(test, b, a)
    return select(
        (test if a.dtype in features().strict_floats else test & ~isnan(a)) | isnan(b), b, a
    )


def maximum(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a | b
    return _second_if(a <= b, a, b)


def minimum(a: Value, b: Value) -> Value:
    if a.dtype == BOOL:
        return a & b
    return _second_if(a >= b, a, b)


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


def round_even(x: Value) -> Value:
    """By adding a number that has no fraction. Lavapipe's own is wrong for large float64."""
    magnitude, whole = absolute(x), 2.0 ** fraction_bits(x)
    return select(magnitude < whole, copysign((magnitude + whole) - whole, x), x)


@function
def fmod(a: Value, b: Value) -> Value:
    """Exact, by long division: `a - trunc(a / b) * b` is not."""
    rest, unit, fraction = absolute(a), absolute(b), fraction_bits(a)
    high, low = ((bits_of(x)[0] >> fraction).cast(UINT32) for x in (rest, unit))
    steps = select(rest >= unit, high - low + select(low == 0, fraction, 1), 0)
    multiple = unit
    for _ in range(steps):
        multiple = multiple * 2.0 if multiple * 2.0 <= rest else multiple
    for _ in range(steps):
        rest = rest - multiple if rest >= multiple else rest
        multiple = multiple * 0.5 if multiple > unit else unit
    return select(absolute(a) < math.inf and unit > 0.0, copysign(rest, a), math.nan)


def _shift_count(count: Value) -> tuple[Value, Value]:
    """Whether `count` is within the width, and a count that is. Others are undefined on a GPU."""
    most = 8 * count.dtype.itemsize - 1
    valid = (count >= 0) & (count <= most)
    return valid, select(valid, count, most)


def shift_left(x: Value, count: Value) -> Value:
    valid, count = _shift_count(count)
    return select(valid, x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    valid, count = _shift_count(count)
    return select(valid, x >> count, x >> count >> 1)


@function
def _integer_power(x: Value, y: Value) -> Value:
    result, square, count = constant(1, x.dtype), x, y
    for _ in range(8 * x.dtype.itemsize):
        result = result * square if (count & 1) == 1 else result
        square, count = square * square, count >> 1
    return select(y < 0 and absolute(x) != 1, 0, result)


def exp2(x: Number) -> Value:
    return apply(Op.EXP2, x)


def exp(x: Value) -> Value:
    if x.dtype == FLOAT32:
        return exp2(x * _LOG2_E)
    bounded = select(x < -750.0, -750.0, select(x > 710.0, 710.0, x))
    whole = floor(fma(bounded, _LOG2_E, 0.5))
    # ln 2 in two parts, the first so short that its product is exact.
    rest = fma(whole, -1.9082149292705877e-10, fma(whole, -0.6931471803691238, bounded))
    result = polynomial(rest, [1 / math.factorial(n) for n in range(14)])
    exponent = whole.cast(INT32)
    for part in (exponent >> 1, exponent - (exponent >> 1)):  # 2^exponent may not be normal
        result *= ((part + 1023).cast(INT64) << 52).bitcast(FLOAT64)
    return select(isnan(x), x, result)


def log(x: Value) -> Value:
    """Vulkan's own has only an absolute bound near 1, and no rule for 0 and below."""
    single = x.dtype == FLOAT32
    (whole, least), fraction = (
        (INT32, 2.0**-126) if single else (INT64, 2.0**-1022),
        fraction_bits(x),
    )
    tiny = x < least
    bits = select(tiny, x * 2.0**fraction, x).bitcast(whole)
    # This leaves a mantissa between the roots of 1/2 and of 2.
    exponent = (bits - constant(math.sqrt(0.5), x.dtype).bitcast(whole)) >> fraction
    mantissa = (bits - (exponent << fraction)).bitcast(x.dtype)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = _TWICE_ATANH if single else [2 / (2 * n + 1) for n in range(11)]
    octaves = select(tiny, exponent - fraction, exponent).cast(x.dtype)
    result = fma(octaves, math.log(2), ratio * polynomial(ratio * ratio, series))
    special = select(x == 0.0, -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def logaddexp(a: Value, b: Value) -> Value:
    # Lavapipe loses the sign of -|a - b| where `a` is the constant -inf. And inf - inf is NaN.
    top = maximum(a, b)
    ratio = exp(select(a == b, 0.0, minimum(a, b) - top))
    rounded = ratio + 1.0
    # The last term gives back what that sum rounded away.
    return top + (log(rounded) + (ratio - (rounded - 1.0)) / rounded)


def power(x: Value, y: Value) -> Value:
    if x.dtype.kind != "f":
        return _integer_power(x, y)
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
    magnitude, square = absolute(x), x * x
    if x.dtype == FLOAT32:
        near = fma(magnitude * square, polynomial(square, _TANH), magnitude)
    else:
        near = constant(19.0, x.dtype)
        for odd in range(17, 0, -2):  # Lambert's continued fraction
            near = square / near + float(odd)
        near = magnitude / near
    far = 1.0 - 2.0 / (exp(select(magnitude > 20.0, 20.0, magnitude) * 2.0) + 1.0)
    return select(isnan(x), x, copysign(select(magnitude < 0.625, near, far), x))


@function
def erf(x: Value) -> Value:
    magnitude = absolute(x)
    if x.dtype == FLOAT32:
        far = 1.0 - exp2(polynomial(select(magnitude > 4.0, 4.0, magnitude), _LOG2_ERFC))
        return select(magnitude >= 1.0, copysign(far, x), x * polynomial(x * x, _ERF))
    # The series that has only positive terms, from its last one.
    square, total = x * x, constant(1.0, x.dtype)
    for step in range(_ERF_TERMS):
        total = fma(total, square / (index(_ERF_TERMS - step).cast(x.dtype) + 0.5), 1.0)
    series = x * total * exp(-square) * (2 / math.sqrt(math.pi))
    return select(magnitude > 6.0, copysign(constant(1.0, x.dtype), x), series)
