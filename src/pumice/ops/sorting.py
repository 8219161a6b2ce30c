"""Sorting."""

from pumice.core import sizes
from pumice.core.dtypes import INT32, INT64
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph import primitives as p
from pumice.graph.loops import repeat
from pumice.graph.value import Value, apply, full
from pumice.ops.arithmetic import cast
from pumice.ops.extrema import argmax
from pumice.ops.indexing import arange, flatten, gather, take_along_axis
from pumice.ops.shaping import normalize_axis, slice_axis


def argsort(x: Value, axis: int, *, descending: bool = False) -> Value:
    """As int32. Equal elements keep their order, and NaN is the greatest."""
    axis = normalize_axis(axis, x.ndim)
    if sizes.term(x.shape[axis]) == 1:
        return full(x.shape, 0, INT32)
    return apply(p.Sort(axis, descending), x)


def sort(x: Value, axis: int, *, descending: bool = False) -> Value:
    axis = normalize_axis(axis, x.ndim)
    return x if sizes.term(x.shape[axis]) == 1 else apply(p.Sort(axis, descending, True), x)


def top_k(x: Value, k: Size, axis: int, *, largest: bool = True) -> tuple[Value, Value]:
    """The first `k` elements in the order of `argsort`, and their positions as int64."""
    axis = normalize_axis(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ShapeError(f"cannot take {sizes.current(k)} along axis {axis} of {describe(x.shape)}")
    if largest and k == 1:
        places = argmax(x, axis)
    else:
        places = slice_axis(argsort(x, axis, descending=largest), axis, 0, k)
    return take_along_axis(x, places, axis), cast(places, INT64)


def argsort_rows(rows: Value) -> Value:
    """Sorts the rows of a matrix like words: a stable sort by each column, from the last."""
    count, width = rows.shape
    if width == 1:
        return argsort(flatten(rows), 0)

    def step(number: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        (order,) = states
        keys = gather(rows, [order, width - 1 - number])
        return [gather(order, [argsort(keys, 0)])], []

    return arange(count) if rows.is_empty else repeat(width, [arange(count)], step)[0][0]
