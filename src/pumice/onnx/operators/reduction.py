"""Operators that fold axes."""

from collections.abc import Callable
from functools import partial

from pumice import ops
from pumice.onnx.operators.shaping import Ints, given_ints
from pumice.onnx.registry import operator
from pumice.ops import Value

_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceMax": partial(ops.reduce, "maximum"),
    "ReduceMean": ops.mean,
    "ReduceMin": partial(ops.reduce, "minimum"),
    "ReduceProd": partial(ops.reduce, "multiply"),
    "ReduceSum": partial(ops.reduce, "add"),
}


def _handler(fold: Callable[..., Value]) -> Callable[..., Value]:
    def reduce(
        x: Value,
        operand: Value | None = None,
        *,
        axes: Ints | None = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        chosen = given_ints(axes, operand) or range(0 if noop_with_empty_axes else x.ndim)
        return fold(x, chosen, keepdims=bool(keepdims))

    return reduce


for _name, _fold in _REDUCTIONS.items():
    operator(_name)(_handler(_fold))
