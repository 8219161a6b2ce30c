"""Functions whose result has a size that depends on the elements. Each reads it back once."""

from typing import NamedTuple

from pumice.core import dtypes, sizes
from pumice.core.dtypes import BOOL, INT32, INT64
from pumice.graph.host import host_sizes, keeping
from pumice.graph.value import Value, elementwise, full, permute, reshape
from pumice.ops.arithmetic import cast, equal, fmod, maximum
from pumice.ops.indexing import arange, flat_positions, flatten, gather, scatter
from pumice.ops.reduction import reduce
from pumice.ops.scan import scan
from pumice.ops.shaping import concat, pad, slice_axis
from pumice.ops.sorting import argsort, argsort_rows


def flat_nonzero(x: Value) -> Value:
    """The row-major positions of the elements that are not 0, as int32."""
    if x.is_empty:
        return full((0,), 0, INT32)
    mask = flatten(cast(x, BOOL))
    (length,) = mask.shape
    totals = scan("add", cast(mask, INT32), 0)
    with keeping(lambda: [mask, totals]):
        (count,) = host_sizes(slice_axis(totals, 0, length - 1, length))
    if count == 0:
        return full((0,), 0, INT32)
    return scatter(full((count,), 0, INT32), [totals - 1], flat_positions(mask.shape), mask=mask)


def nonzero(x: Value) -> Value:
    """[axes of `x`, elements that are not 0], as int64."""
    flat = flat_nonzero(x)
    if flat.is_empty or not x.ndim:
        return full((x.ndim, *flat.shape), 0, INT64)
    flat = reshape(flat, (1, *flat.shape))
    strides = (sizes.product(x.shape[axis + 1 :]) for axis in range(x.ndim))
    rows = [fmod(flat / stride, size) for stride, size in zip(strides, x.shape, strict=True)]
    return cast(concat(rows, 0), INT64)


class Unique(NamedTuple):
    """All but `values` are int32."""

    values: Value
    firsts: Value
    """Where each of them first occurs."""
    inverse: Value
    """Which of them each slice of the input is."""
    counts: Value


def unique(x: Value, axis: int, *, ascending: bool = True) -> Unique:
    """The distinct slices along `axis`, ascending or as they first occur. NaN equals NaN."""
    length, others = x.shape[axis], [other for other in range(x.ndim) if other != axis]
    if length == 0:
        return Unique(x, *[arange(0)] * 3)
    rows = reshape(permute(x, [axis, *others]), (length, sizes.product(x.shape[i] for i in others)))
    order, places = argsort_rows(rows), arange(length)
    this, previous = (gather(rows, [i]) for i in (order, gather(order, [maximum(places - 1, 0)])))
    same = equal(this, previous)
    if dtypes.is_float(x.dtype):
        same = same | (elementwise("isnan", this) & elementwise("isnan", previous))
    is_new = reduce("maximum", ~same, [1], keepdims=False) | equal(places, 0)
    with keeping(lambda: [order]):
        starts = flat_nonzero(is_new)
    firsts, counts = gather(order, [starts]), pad(starts, [(-1, 1)], length) - starts
    groups = scan("add", cast(is_new, INT32), 0) - 1
    if not ascending:
        by_first = argsort(firsts, 0)
        firsts, counts = gather(firsts, [by_first]), gather(counts, [by_first])
        groups = gather(_undo(by_first, arange(by_first.shape[0])), [groups])
    return Unique(gather(x, [firsts], axis), firsts, _undo(order, groups), counts)


def _undo(order: Value, x: Value) -> Value:
    """The vector that gives `x` when it is gathered in `order`."""
    return scatter(full(x.shape, 0, x.dtype), [order], x)
