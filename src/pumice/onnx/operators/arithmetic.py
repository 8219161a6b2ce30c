"""Operators on each element."""

import math
from collections.abc import Callable
from functools import reduce

from pumice import ops
from pumice.core.errors import ModelError
from pumice.onnx.registry import operator
from pumice.ops import Value, arithmetic

_UNARY = {
    "Abs": "absolute",
    "Acos": "acos",
    "Acosh": "acosh",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseNot": "not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Erf": "erf",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Neg": "negative",
    "Not": "not",
    "Round": "round",
    "Sin": "sin",
    "Sinh": "sinh",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "and",
    "BitwiseAnd": "and",
    "BitwiseOr": "or",
    "BitwiseXor": "xor",
    "Div": "divide",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Mul": "multiply",
    "Or": "or",
    "Sub": "subtract",
    "Xor": "xor",
}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}


def _unary(function: str) -> Callable[[Value], Value]:
    return lambda x: ops.elementwise(function, x)


def _binary(function: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.elementwise(function, a, b)


def _variadic(function: str) -> Callable[..., Value]:
    return lambda first, *others: reduce(_binary(function), others, first)


for _table, _make in ((_UNARY, _unary), (_BINARY, _binary), (_VARIADIC, _variadic)):
    for _name, _function in _table.items():
        operator(_name)(_make(_function))

operator("Greater")(lambda a, b: a > b)
operator("GreaterOrEqual")(lambda a, b: a >= b)
operator("Reciprocal")(lambda x: 1 / x)
operator("Pow")(ops.power)
operator("Sign")(arithmetic.sign)
operator("Where")(ops.where)


@operator("Clip", since=11)
def clip(x: Value, least: Value | None = None, greatest: Value | None = None) -> Value:
    return ops.clip(x, *(bound and ops.reshape(bound, ()) for bound in (least, greatest)))


@operator("Clip", until=10)
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return ops.clip(x, min, max)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return arithmetic.fmod(a, b) if fmod else arithmetic.remainder(a, b)


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT"):
        raise ModelError(f"{direction!r} is not a direction")
    return ops.elementwise(f"shift_{direction.lower()}", x, count)


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    below, above = (arithmetic.equal(x, sign * math.inf) for sign in (-1, 1))
    return (below & bool(detect_negative)) | (above & bool(detect_positive))


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return sum(others, first) / (1 + len(others))
