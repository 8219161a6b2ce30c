"""Functions of each element."""

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.graph import primitives as p
from pumice.graph.custom_vjp import with_gradient
from pumice.graph.value import (
    Operand,
    Value,
    apply,
    at_hand,
    broadcast_shapes,
    broadcast_to,
    constant,
    elementwise,
    full,
)

_MOST_MULTIPLIES = 16


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply(p.Cast(dtype), x)


def convert(x: Value, dtype: DType) -> Value:
    """Like `cast`, for a step inside a formula: it does not round to a 16-bit float."""
    return x if x.dtype == dtype else apply(p.Cast(dtype, rounds=False), x)


def bitcast(x: Value, dtype: DType) -> Value:
    """The same bits as another type of the same size. A byte other than 0 is True."""
    if x.dtype == dtype:
        return x
    if dtype == dtypes.BOOL:
        return cast(bitcast(x, dtypes.UINT8), dtype)
    if x.dtype == dtypes.BOOL:
        return bitcast(cast(x, dtypes.UINT8), dtype)
    return apply(p.Bitcast(x.dtype, dtype), x)


def optimization_barrier(x: Value) -> Value:
    """Store a constant as it is: nothing is computed from it ahead of a call."""
    return x if x.footprint is None else apply(p.OptimizationBarrier(), x)


def coded(x: Value) -> Value:
    """Store `x` as it is. Each kernel that reads what is made from it computes that itself."""
    return apply(p.OptimizationBarrier(is_coded=True), x)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("minimum", a, b)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return elementwise("where", condition, yes, no)


def chain(gradient: Value, derivative: Value) -> Value:
    """Their product, which is 0 if either is: an infinity in a branch not taken spoils nothing."""
    return elementwise("chain", gradient, derivative)


def reciprocal(x: Value) -> Value:
    """`1 / x`. Its vjp multiplies by it twice, since its square can overflow by itself."""
    return with_gradient(1 / x, lambda g, y, _: -chain(chain(g, y), y), x)


def exp(x: Value) -> Value:
    return elementwise("exp", x)


def log(x: Value) -> Value:
    return elementwise("log", x)


def sqrt(x: Value) -> Value:
    return elementwise("sqrt", x)


def absolute(x: Value) -> Value:
    return elementwise("absolute", x)


def equal(a: Operand, b: Operand) -> Value:
    return elementwise("equal", a, b)


def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, full((), 0, x.dtype) - 1, x))


def fmod(a: Value, b: Operand) -> Value:
    """The remainder with the sign of `a`. For integers, a zero divisor gives 0."""
    if dtypes.is_float(a.dtype):
        return elementwise("fmod", a, b)
    b = b if isinstance(b, Value) else constant(b, a.dtype)
    return where(equal(b, 0), b, a - a / b * b)


def remainder(a: Value, b: Operand) -> Value:
    """The remainder with the sign of `b`."""
    b = b if isinstance(b, Value) else constant(b, a.dtype)
    dividend, divisor = at_hand(a), at_hand(b)
    if dividend is not None and dividend.dtype == object and divisor is not None and divisor.all():
        return constant(np.remainder(dividend, divisor.astype(object)), a.dtype)
    rest = fmod(a, b)
    zero = where(b < 0, -absolute(rest), absolute(rest))
    return where(equal(rest, 0), zero, where((rest < 0) ^ (b < 0), rest + b, rest))


def clip(x: Value, least: Operand | None, greatest: Operand | None) -> Value:
    x = x if least is None else maximum(x, least)
    return x if greatest is None else minimum(x, greatest)


def power(x: Value, exponent: Value) -> Value:
    """The result has the dtype of `x`."""
    known = at_hand(exponent)
    if known is not None and known.size == 1 and known.item() in range(_MOST_MULTIPLIES + 1):
        result = _whole_power(x, int(known.item()))
        return broadcast_to(result, broadcast_shapes(x.shape, exponent.shape))
    if dtypes.is_float(x.dtype) or exponent.dtype == x.dtype:
        return elementwise("power", x, convert(exponent, x.dtype))
    wide = dtypes.FLOAT64 if dtypes.is_float(exponent.dtype) else dtypes.INT64
    return cast(elementwise("power", cast(x, wide), cast(exponent, wide)), x.dtype)


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else full(x.shape, 1, x.dtype)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half
