"""Operators that pick elements."""

from collections.abc import Sequence

from pumice import ops
from pumice.core.dtypes import BOOL, INT32
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_sizes
from pumice.onnx.attributes import choice
from pumice.onnx.operators.shaping import Ints, given_ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.indexing import along_axis, scatter, scatter_mean, unstack

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_LOGICAL = {**_REDUCTIONS, "add": "maximum", "mul": "minimum"}


@operator("Slice", since=10)
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    bounds = host_sizes(starts), host_sizes(ends)
    return _slice(x, *bounds, given_ints(None, axes), given_ints(None, steps))


@operator("Slice", until=9)
def slice_by_attributes(x: Value, *, starts: Ints, ends: Ints, axes: Ints | None = None) -> Value:
    return _slice(x, starts, ends, axes, None)


def _slice(
    x: Value, starts: Sequence[Size], ends: Sequence[Size], axes: Ints | None, steps: Ints | None
) -> Value:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        if step == 0:
            raise ShapeError("the step of a slice cannot be 0")
        axis = ops.normalize_axis(axis, x.ndim)
        size = x.shape[axis]
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        if step > 0:
            start, end = min(max(start, 0), size), min(max(end, 0), size)
        else:
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
        x = ops.slice_axis(x, axis, start, end, step)
    return x


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.take_along_axis(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rank = indices.ndim - 1
    batch = [ops.positions(indices.shape[axis], axis, rank) for axis in range(batch_dims)]
    return ops.gather(x, [*batch, *unstack(indices)])


@operator("ScatterND", since=11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    columns = unstack(indices)
    if updates.shape != (*indices.shape[:-1], *x.shape[len(columns) :]):
        raise ShapeError(
            f"updates {describe(updates.shape)} do not fit indices {describe(indices.shape)} "
            f"into {describe(x.shape)}"
        )
    if not columns:  # each of the updates is for all of `x`
        first = ops.full(indices.shape[:-1], 0, INT32)
        return ops.squeeze(_scatter(ops.expand_dims(x, [0]), [first], updates, reduction), [0])
    return _scatter(x, columns, updates, reduction)


@operator("ScatterElements", since=11)
@operator("Scatter", since=9)
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    if updates.shape != indices.shape:
        shapes = f"{describe(updates.shape)} and {describe(indices.shape)}"
        raise ShapeError(f"updates and indices must have one shape, not {shapes}")
    return _scatter(x, along_axis(x, indices, axis), updates, reduction)


def _scatter(x: Value, indices: Sequence[Value], updates: Value, reduction: str) -> Value:
    if x.dtype != BOOL and reduction == "mean":
        return scatter_mean(x, indices, updates)
    function = choice("reduction", reduction, _LOGICAL if x.dtype == BOOL else _REDUCTIONS)
    return scatter(x, indices, updates, function=function)
