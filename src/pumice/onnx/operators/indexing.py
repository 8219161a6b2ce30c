"""Operators that pick elements."""

from collections.abc import Sequence

from pumice import ops
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_sizes
from pumice.onnx.operators.shaping import Ints, given_ints
from pumice.onnx.registry import operator
from pumice.ops import Value, selection
from pumice.ops.indexing import scatter, unstack

_REDUCTIONS = {"none": None, "add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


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
    return scatter(x, columns, updates, function=_joining(reduction))


def _joining(reduction: str) -> str | None:
    if reduction not in _REDUCTIONS:
        raise ModelError(f"reduction must be one of {', '.join(_REDUCTIONS)}, not {reduction!r}")
    return _REDUCTIONS[reduction]


operator("NonZero", since=9)(selection.nonzero)
