"""Operators on each element."""

from collections.abc import Callable
from functools import reduce

from pumice import ops
from pumice.core.errors import ModelError
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value

_UNARY = {
    "Abs": "absolute",
    "Erf": "erf",
    "Exp": "exp",
    "Floor": "floor",
    "IsNaN": "isnan",
    "Log": "log",
    "Neg": "negative",
    "Not": "not",
    "Sqrt": "sqrt",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "And": "and",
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
operator("Relu")(ops.relu)
operator("Sigmoid")(ops.sigmoid)
operator("Where")(ops.where)


@operator("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two concern only 8-bit floats."""
    return ops.cast(x, dtype_of(to))


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return ops.cast(x, like.dtype)


@operator("Clip", since=11)
def clip(x: Value, least: Value | None = None, greatest: Value | None = None) -> Value:
    return ops.clip(x, *(bound and ops.reshape(bound, ()) for bound in (least, greatest)))


@operator("Clip", until=10)
def clip_by_attributes(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return ops.clip(x, min, max)


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ModelError(f"{approximate!r} is not an approximation")
    return ops.gelu(x, approximate=approximate == "tanh")


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.where(x < 0, x * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)
