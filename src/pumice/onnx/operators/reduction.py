"""Reductions over axes."""

from collections.abc import Callable
from functools import partial

from pumice import ops
from pumice.onnx.operators.shaping import Ints, given_ints
from pumice.onnx.registry import operator
from pumice.ops import Value

_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": partial(ops.vector_norm, order=1),
    "ReduceL2": partial(ops.vector_norm, order=2),
    "ReduceLogSum": ops.log_sum,
    "ReduceLogSumExp": ops.log_sum_exp,
    "ReduceMax": partial(ops.reduce, "maximum"),
    "ReduceMean": ops.mean,
    "ReduceMin": partial(ops.reduce, "minimum"),
    "ReduceProd": partial(ops.reduce, "multiply"),
    "ReduceSum": partial(ops.reduce, "add"),
    "ReduceSumSquare": partial(ops.sum_of_powers, order=2),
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


@operator("ArgMax")
def argmax(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.argmax(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))


@operator("ArgMin")
def argmin(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    return ops.argmin(x, axis, keepdims=bool(keepdims), last=bool(select_last_index))
