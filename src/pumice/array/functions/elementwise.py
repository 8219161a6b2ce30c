"""Functions of each element. Their dtypes are NumPy's."""

import builtins
import math
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core import views
from pumice.array.core.arguments import integer
from pumice.array.core.conversion import (
    ArrayLike,
    astype,
    converted,
    duplicate,
    ordered_by,
    promoted,
    scalar,
    to_array,
)
from pumice.array.core.defaults import is_narrow, keeps_float64
from pumice.array.core.dtypes import finfo, inexact, kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.checking import unless
from pumice.array.functions.comparing import MIRRORED, is_whole, with_number
from pumice.array.functions.creation import full_like, zeros_like
from pumice.array.functions.manipulation import broadcast_to
from pumice.array.functions.ufuncs import Binary, Unary, binary, unary
from pumice.array.lazy import tracing
from pumice.core.dtypes import BOOL, FLOAT64, INT32
from pumice.core.errors import InputError, NumberError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, by_parts
from pumice.ops.complex.vjps import with_gradient_of
from pumice.ops.linalg.matrices import choose
from pumice.ops.linalg.scaling import squared_length

_SINC_TERMS = 11  # enough for float64, within 1 of 0
_MOST_DIGITS = 20  # of an integer

abs = unary("abs", np.absolute)
acos = unary("acos", np.arccos)
acosh = unary("acosh", np.arccosh)
asin = unary("asin", np.arcsin)
asinh = unary("asinh", np.arcsinh)
atan = unary("atan", np.arctan)
atanh = unary("atanh", np.arctanh)
bitwise_invert = unary("bitwise_invert", np.invert)
cbrt = unary("cbrt", np.cbrt)
ceil = unary("ceil", np.ceil)
conj = unary("conj", np.conjugate)
cos = unary("cos", np.cos)
cosh = unary("cosh", np.cosh)
deg2rad = unary("deg2rad", np.deg2rad)
exp = unary("exp", np.exp)
exp2 = unary("exp2", np.exp2)
expm1 = unary("expm1", np.expm1)
floor = unary("floor", np.floor)
isfinite = unary("isfinite", np.isfinite)
isinf = unary("isinf", np.isinf)
isnan = unary("isnan", np.isnan)
log = unary("log", np.log)
log10 = unary("log10", np.log10)
log1p = unary("log1p", np.log1p)
log2 = unary("log2", np.log2)
logical_not = unary("logical_not", np.logical_not)
negative = unary("negative", np.negative)
positive = unary("positive", np.positive)
rad2deg = unary("rad2deg", np.rad2deg)
reciprocal = unary("reciprocal", np.reciprocal)
rint = unary("rint", np.rint)
sign = unary("sign", np.sign)
signbit = unary("signbit", np.signbit)
sin = unary("sin", np.sin)
sinh = unary("sinh", np.sinh)
sqrt = unary("sqrt", np.sqrt)
square = unary("square", np.square)
tan = unary("tan", np.tan)
tanh = unary("tanh", np.tanh)
trunc = unary("trunc", np.trunc)

add = binary("add", np.add)
atan2 = binary("atan2", np.arctan2)
bitwise_and = binary("bitwise_and", np.bitwise_and)
bitwise_left_shift = binary("bitwise_left_shift", np.left_shift)
bitwise_or = binary("bitwise_or", np.bitwise_or)
bitwise_right_shift = binary("bitwise_right_shift", np.right_shift)
bitwise_xor = binary("bitwise_xor", np.bitwise_xor)
copysign = binary("copysign", np.copysign)
divide = binary("divide", np.divide)
floor_divide = binary("floor_divide", np.floor_divide)
fmax = binary("fmax", np.fmax)
fmin = binary("fmin", np.fmin)
fmod = binary("fmod", np.fmod)
heaviside = binary("heaviside", np.heaviside)
hypot = binary("hypot", np.hypot)
logaddexp = binary("logaddexp", np.logaddexp)
logical_and = binary("logical_and", np.logical_and)
logical_or = binary("logical_or", np.logical_or)
logical_xor = binary("logical_xor", np.logical_xor)
maximum = binary("maximum", np.maximum)
minimum = binary("minimum", np.minimum)
multiply = binary("multiply", np.multiply)
nextafter = binary("nextafter", np.nextafter)
remainder = binary("remainder", np.remainder)
subtract = binary("subtract", np.subtract)
_power = binary("pow", np.power)


def _special(name: str) -> Unary:
    of_floats = unary(name, np.cbrt)

    def function(x: ArrayLike, /) -> Array:
        x = to_array(x)
        return of_floats(astype(x, inexact(x.dtype), copy=False))

    function.__name__, function.__doc__ = name, f"As `math.{name}`, of each element."
    return function


erf, erfc, gamma, lgamma = map(_special, ("erf", "erfc", "gamma", "lgamma"))


def _comparison(name: str, like: np.ufunc) -> Binary:
    compare = binary(name, like)

    def function(x1: ArrayLike, x2: ArrayLike, /) -> Array:
        if isinstance(x2, float):
            if is_whole(x1) and is_narrow():
                return with_number(name, x1, x2)
        elif isinstance(x1, float) and is_whole(x2) and is_narrow():
            return with_number(MIRRORED.get(name, name), x2, x1)
        try:
            return compare(x1, x2)
        except NumberError:  # an integer beyond the dtype compares alike with all its values
            array = to_array(x2 if x1.__class__ is int else x1)
            if array.dtype.kind not in "biu":
                raise
            answer = like(x1, 0) if x1.__class__ is int else like(0, x2)
            return scalar(full_like(array, bool(answer), BOOL))

    function.__name__, function.__doc__ = name, compare.__doc__
    return function


equal = _comparison("equal", np.equal)
not_equal = _comparison("not_equal", np.not_equal)
less = _comparison("less", np.less)
less_equal = _comparison("less_equal", np.less_equal)
greater = _comparison("greater", np.greater)
greater_equal = _comparison("greater_equal", np.greater_equal)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """Integers have no negative powers. To tell, computed exponents cost a round trip."""
    if type(x2) is int and x2 == 2 and type(x1) is Array and x1.dtype != BOOL:
        return square(x1)
    result = _power(x1, x2)
    if result.dtype.kind not in "iu" or not result.size:
        return result
    error = InputError("pow: an integer has no negative power; make the base a float")
    known = x2.node.data if type(x2) is Array and tracing.active.get() is None else x2
    if isinstance(known, int | np.generic | np.ndarray):
        if (known if isinstance(known, int) else known.min()) < 0:
            raise error
        return result
    if (exponents := to_array(x2)).dtype.kind != "i":
        return result
    return _power(x1, unless(lambda n: n < 0, exponents, error))


def divmod(x1: ArrayLike, x2: ArrayLike, /) -> tuple[Array, Array]:
    return floor_divide(x1, x2), remainder(x1, x2)


def real(x: ArrayLike, /) -> Array:
    x = to_array(x)
    return views.part_of(x, 0) if x.dtype.kind == "c" else x


def imag(x: ArrayLike, /) -> Array:
    x = to_array(x)
    if x.dtype.kind == "c":
        return views.part_of(x, 1)
    return scalar(zeros_like(x)) if x._is_scalar else broadcast_to(zeros_like(x), x.shape)


def angle(x: ArrayLike, /, deg: bool = False) -> Array:
    radians = atan2(imag(x), real(x))
    return rad2deg(radians) if deg else radians


def _nearest_multiple(x: Array, step: int) -> Array:
    """Of integers, without floats: float32 would lose their digits."""
    whole = converted(x, x.dtype if x.dtype.itemsize > 2 else INT32)
    if step > np.iinfo(whole.dtype).max:
        return scalar(zeros_like(x))
    below, rest = divmod(whole, step)
    return astype((below + (rest + (below & 1) > step // 2)) * step, x.dtype)


def round(x: ArrayLike, /, decimals: int = 0) -> Array:
    """Halves go to the even neighbour."""
    x, decimals = to_array(x), integer("round", decimals)
    if kind(x.dtype) not in "fc":
        if decimals >= 0:
            return scalar(duplicate(x))
        if is_narrow():
            return _nearest_multiple(x, 10 ** builtins.min(-decimals, _MOST_DIGITS))
        return astype(round(astype(x, FLOAT64), decimals), x.dtype)
    if not decimals:
        return rint(x)
    scale = 10.0 ** min(builtins.abs(decimals), 308)
    return rint(x * scale) / scale if decimals > 0 else rint(x / scale) * scale


def _where(condition: Value, yes: AnyValue, no: AnyValue) -> AnyValue:
    return by_parts(lambda a, b: ops.where(condition, a, b), yes, no)


def choose_between(condition: Any, x1: ArrayLike, x2: ArrayLike) -> Array:
    condition, (yes, no) = converted(to_array(condition), BOOL), promoted(x1, x2)
    return ordered_by(record(_where, condition, yes, no), condition, yes, no)


@keeps_float64
def clip(x: ArrayLike, /, min: Any = None, max: Any = None) -> Array:
    result = x = to_array(x)
    if x.dtype.kind in "iu":  # a bound beyond the dtype bounds nothing
        limits = np.iinfo(x.dtype)
        min = None if min.__class__ is int and min <= limits.min else min
        max = None if max.__class__ is int and max >= limits.max else max
    result = result if min is None else maximum(result, min)
    result = result if max is None else minimum(result, max)
    return scalar(duplicate(x)) if result is x else result


def nan_to_num(
    x: ArrayLike, /, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Array:
    x = to_array(x)
    if kind(x.dtype) not in "fc":
        return scalar(duplicate(x))
    result, most = duplicate(x), finfo(x.dtype).max
    for part in (real(result), imag(result)) if x.dtype.kind == "c" else (result,):
        above, below, missing = part == math.inf, part == -math.inf, isnan(part)
        part[above] = most if posinf is None else posinf
        part[below] = -most if neginf is None else neginf
        part[missing] = nan
    return scalar(result)


@keeps_float64
def isclose(
    x1: ArrayLike, x2: ArrayLike, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Array:
    a, b, _ = promoted(x1, x2, 1.0)
    close: Array = (abs(a - b) <= atol + rtol * abs(b)) & isfinite(b) | (a == b)
    return close | isnan(a) & isnan(b) if equal_nan else close


def _sinc(ratio: Any, angle: Any) -> Any:
    """Near 0 its derivatives are those of the series: the terms of a quotient's would cancel."""
    square = angle * angle
    series = square * 0 + 1
    for k in range(_SINC_TERMS, 0, -1):
        series = series * square * (-1 / (2 * k * (2 * k + 1))) + 1
    return with_gradient_of(ratio, choose(squared_length(angle) < 1, series, ratio))


def sinc(x: ArrayLike, /) -> Array:
    turned = multiply(x, math.pi)
    ratio = choose_between(turned == 0, 1.0, sin(turned) / turned)
    return record(_sinc, ratio, turned)._in_order(turned._order)
