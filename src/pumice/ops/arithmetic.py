"""Functions of each element."""

import math

from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.core.errors import UnsupportedError
from pumice.graph import primitives as p
from pumice.graph.value import (
    Operand,
    Value,
    apply,
    at_hand,
    broadcast_shapes,
    broadcast_to,
    elementwise,
    full,
)

_MOST_MULTIPLIES = 16


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply(p.Cast(dtype), x)


def convert(x: Value, dtype: DType) -> Value:
    """Like `cast`, for a step inside a formula: it does not round to a 16-bit float."""
    return x if x.dtype == dtype else apply(p.Cast(dtype, rounds=False), x)


def maximum(a: Operand, b: Operand) -> Value:
    return elementwise("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Value:
    return elementwise("minimum", a, b)


def where(condition: Value, yes: Operand, no: Operand) -> Value:
    return elementwise("where", condition, yes, no)


def exp(x: Value) -> Value:
    return elementwise("exp", x)


def log1p(x: Value) -> Value:
    """For finite `x`. The last factor undoes the rounding of `1 + x`."""
    rounded = x + 1
    kept = rounded - 1
    return where(elementwise("equal", kept, 0), x, elementwise("log", rounded) * (x / kept))


def clip(x: Value, least: Operand | None, greatest: Operand | None) -> Value:
    x = x if least is None else maximum(x, least)
    return x if greatest is None else minimum(x, greatest)


def relu(x: Value) -> Value:
    return maximum(x, 0)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the left tail
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))
    return 0.5 * x * (1 + elementwise("erf", x * math.sqrt(0.5)))


def power(x: Value, exponent: Value) -> Value:
    """The result has the dtype of `x`."""
    known = at_hand(exponent)
    if known is not None and known.size == 1 and known.item() in range(_MOST_MULTIPLIES + 1):
        result = _whole_power(x, int(known.item()))
        return broadcast_to(result, broadcast_shapes(x.shape, exponent.shape))
    if not dtypes.is_float(x.dtype):
        raise UnsupportedError(f"a power of {x.dtype}, unless to a small constant")
    return elementwise("power", x, convert(exponent, x.dtype))


def _whole_power(x: Value, exponent: int) -> Value:
    if exponent < 2:
        return x if exponent else full(x.shape, 1, x.dtype)
    half = _whole_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half
