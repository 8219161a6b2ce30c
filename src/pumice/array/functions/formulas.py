"""What NumPy's elementwise functions are in the graph, once their operands are converted."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from pumice import ops
from pumice.core import dtypes
from pumice.core.dtypes import BOOL, FLOAT32, INT32, UINT16, UINT64
from pumice.graph import primitives as p
from pumice.graph.custom_vjp import stop_gradient
from pumice.graph.value import Value, apply, elementwise
from pumice.ops import where
from pumice.ops.arithmetic import absolute, bitcast, equal, fmod, remainder, sign
from pumice.ops.complex.elementary import COMPLEX_FUNCTIONS
from pumice.ops.complex.holomorphic import HOLOMORPHIC
from pumice.ops.complex.tensor import AnyValue, Complex, T, as_dtype
from pumice.ops.complex.vjps import with_gradient_of

Formula = Callable[..., Any]


def rounded(x: T) -> T:
    """NumPy rounds a 16-bit float after each operation, where the graph would not."""
    if isinstance(x, Value) and dtypes.working(x.dtype) != x.dtype:
        return apply(p.Cast(x.dtype), x)  # type: ignore[return-value]
    return x


def _truth(x: AnyValue) -> Any:
    return as_dtype(x, BOOL)


def _floor_divide(a: Value, b: Value) -> Value:
    rest = fmod(a, b)
    borrow = ops.convert(~equal(rest, 0) & ((rest < 0) ^ (b < 0)), a.dtype)
    if not dtypes.is_float(a.dtype):
        return a / b - borrow
    whole = elementwise("round", (a - rest) / b - borrow)
    return where(equal(b, 0), a / b, where(equal(whole, 0), _copysign(whole, a / b), whole))


def _remainder(a: Value, b: Value) -> Value:
    rest = remainder(a, b)
    if not dtypes.is_float(a.dtype):
        return rest
    return with_gradient_of(rest, a - stop_gradient(_floor_divide(a, b)) * b)


def _copysign(a: Value | float, b: Value) -> Value:
    return elementwise("copysign", a, b)


def _signbit(x: Value) -> Value:
    return _copysign(1, x) < 0


def _nextafter(x: Value, towards: Value) -> Value:
    if x.dtype.itemsize > 2:
        return elementwise("nextafter", x, towards)
    bits = bitcast(x, UINT16)
    moved = where((x < towards) ^ (x < 0), bits + 1, bits - 1)
    moved = bitcast(where(equal(x, 0), bitcast(towards, UINT16) & 0x8000 | 1, moved), x.dtype)
    is_nan = isnan(x) | isnan(towards)
    return where(is_nan, math.nan, where(equal(x, towards), towards, moved))


def _nearest(x: Value) -> Value:
    """Integers as float32, but never rounded up to one that their dtype cannot hold."""
    beyond = float(dtypes.limits(x.dtype)[1] + 1)
    return ops.minimum(ops.cast(x, FLOAT32), beyond * (1 - 2.0**-24))


def _comparison(name: str) -> Formula:
    def compare(a: Value, b: Value) -> Value:
        if a.dtype == BOOL and name != "equal":
            a, b = ops.cast(a, INT32), ops.cast(b, INT32)
        if a.dtype == b.dtype:
            return elementwise(name, a, b)
        if dtypes.is_float(a.dtype) or dtypes.is_float(b.dtype):
            near_a, near_b = (x if dtypes.is_float(x.dtype) else _nearest(x) for x in (a, b))
            whole = b.dtype if dtypes.is_float(a.dtype) else a.dtype
            at_tie = elementwise(name, ops.cast(a, whole), ops.cast(b, whole))
            return where(equal(near_a, near_b), at_tie, elementwise(name, near_a, near_b))
        by_bits = elementwise(name, bitcast(a, UINT64), bitcast(b, UINT64))  # one is int64
        return where((a < 0) | (b < 0), (a < 0) & (name != "equal"), by_bits)

    return compare


def isnan(x: AnyValue) -> Value:
    if isinstance(x, Complex):
        return isnan(x.real) | isnan(x.imag)
    return elementwise("isnan", x) if dtypes.is_float(x.dtype) else ops.full(x.shape, False, BOOL)


def _isinf(x: AnyValue) -> Value:
    if isinstance(x, Complex):
        return _isinf(x.real) | _isinf(x.imag)
    return equal(absolute(x), math.inf) if dtypes.is_float(x.dtype) else isnan(x)


def _if_float(name: str) -> Formula:
    return lambda x: elementwise(name, x) if dtypes.is_float(x.dtype) else x


def _ignoring_nan(name: str) -> Formula:
    return lambda a, b: where(isnan(a), b, where(isnan(b), a, elementwise(name, a, b)))


def _same(a: Complex, b: Complex) -> Value:
    return equal(a.real, b.real) & equal(a.imag, b.imag)


_equal, _less, _less_equal = map(_comparison, ("equal", "less", "less_equal"))
_PRIMITIVES = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "copysign", "cos"),
    *("cosh", "divide", "erf", "erfc", "exp", "exp2", "expm1", "gamma", "hypot", "lgamma", "log"),
    *("log10", "log1p", "log2", "logaddexp", "maximum", "minimum", "sin", "sinh", "sqrt", "tan"),
    "tanh",
)
_EITHER: dict[str, Formula] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "multiply": lambda a, b: a & b if a.dtype == BOOL else a * b,
    "subtract": operator.sub,
    "negative": operator.neg,
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "isnan": isnan,
    "isinf": _isinf,
    "isfinite": lambda x: ~(isnan(x) | _isinf(x)),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
}
REAL: dict[str, Formula] = {
    **_EITHER,
    **{name: partial(elementwise, name) for name in _PRIMITIVES},
    **{name: _if_float(name) for name in ("ceil", "floor", "trunc")},
    "rint": _if_float("round"),
    "abs": lambda x: x if x.dtype == BOOL else absolute(x),
    "conj": lambda x: x,
    "sign": lambda x: stop_gradient(sign(x) + 0),  # of -0 it is 0
    "signbit": _signbit,
    "reciprocal": lambda x: 1 / x,
    "pow": partial(elementwise, "power"),
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": fmod,
    "fmax": _ignoring_nan("maximum"),
    "fmin": _ignoring_nan("minimum"),
    "nextafter": _nextafter,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "heaviside": lambda x, middle: where(equal(x, 0), middle, ops.maximum(sign(x), 0)),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": partial(elementwise, "shift_left"),
    "bitwise_right_shift": partial(elementwise, "shift_right"),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "less": _less,
    "less_equal": _less_equal,
    "greater": lambda a, b: _less(b, a),
    "greater_equal": lambda a, b: _less_equal(b, a),
}
COMPLEX: dict[str, Formula] = {
    **_EITHER,
    **HOLOMORPHIC,
    "pow": HOLOMORPHIC["power"],
    "sign": COMPLEX_FUNCTIONS["sign"],
    "abs": lambda z: elementwise("hypot", *z.parts),
    "conj": Complex.conj,
    "rint": lambda z: Complex(*map(REAL["rint"], z.parts)),
    "equal": _same,
    "not_equal": lambda a, b: ~_same(a, b),
}
