"""Functions that pick elements by index."""

import operator
from collections.abc import Callable, Sequence

from pumice.core import dtypes, sizes
from pumice.core.dtypes import INT32, INT64, UINT64, DType
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph import primitives as p
from pumice.graph.value import (
    Value,
    apply,
    at_hand,
    broadcast_shapes,
    broadcast_to,
    constant,
    full,
    reshape,
)
from pumice.ops.arithmetic import convert, fmod, remainder
from pumice.ops.shaping import normalize_axis, part_count, slice_axis, squeeze


def arange(length: Size, dtype: DType = INT32) -> Value:
    return apply(p.Iota(length, dtype))


def _check_indices(x: Value, indices: Sequence[Value], axis: int) -> None:
    if axis + len(indices) > x.ndim:
        raise ShapeError(f"too many indices for a tensor of shape {describe(x.shape)}")
    for index in indices:
        if not dtypes.is_integer(index.dtype):
            raise ShapeError(f"indices must be integers, got {index.dtype}")


def gather(x: Value, indices: Sequence[Value], axis: int = 0) -> Value:
    """NumPy's `x[:, ..., i, j]`, where `i` indexes `axis`."""
    _check_indices(x, indices, axis)
    shape = broadcast_shapes(*(index.shape for index in indices))
    result = apply(p.Gather(axis), x, *(broadcast_to(index, shape) for index in indices))
    if x.is_empty and not result.is_empty:
        raise p.out_of_range(x.shape)
    return result


def scatter(
    x: Value,
    indices: Sequence[Value],
    updates: Value,
    axis: int = 0,
    *,
    function: str | None = None,
    mask: Value | None = None,
) -> Value:
    """A copy of `x` after NumPy's `x[:, ..., i, j] = updates`, where `i` indexes `axis`.

    With `function`, such as "add", updates join what is there. Indices where `mask` is false
    are passed over, and need not be in range.
    """
    _check_indices(x, indices, axis)
    mask = constant(True) if mask is None else mask
    shape = broadcast_shapes(mask.shape, *(index.shape for index in indices))
    updates = broadcast_to(updates, (*x.shape[:axis], *shape, *x.shape[axis + len(indices) :]))
    spread = (broadcast_to(index, shape) for index in (mask, *indices))
    result = apply(p.Scatter(axis, function), x, updates, *spread)
    if x.is_empty and not updates.is_empty and mask.footprint is not None:
        raise p.out_of_range(x.shape)
    return x if updates.is_empty else result


def scatter_mean(x: Value, indices: Sequence[Value], updates: Value) -> Value:
    """The mean of each element and its updates. Integers round down.

    Each is divided before the sum, which therefore cannot overflow.
    """
    wide = INT64 if dtypes.is_integer(x.dtype) and x.dtype != UINT64 else dtypes.working(x.dtype)
    counts = scatter(full(x.shape, 1, INT32), indices, constant(1, INT32), function="add")
    counts = convert(counts, wide)

    def total(part: Callable[[Value, Value], Value]) -> Value:
        shares = part(convert(updates, wide), gather(counts, indices))
        return scatter(part(convert(x, wide), counts), indices, shares, function="add")

    result = total(operator.truediv)
    if dtypes.is_integer(wide):
        rest = total(fmod)
        result = result + (rest - remainder(rest, counts)) / counts
    return convert(result, x.dtype)


def take(x: Value, indices: Value, axis: int) -> Value:
    axis = normalize_axis(axis, x.ndim)
    known = at_hand(indices)
    if known is None or known.ndim or indices.dtype.kind != "i":
        return gather(x, [indices], axis)
    index, size = known.item(), x.shape[axis]
    if not -size <= index < size:
        raise p.out_of_range(x.shape)
    start = index + size if index < 0 else index
    return squeeze(slice_axis(x, axis, start, start + 1), [axis])


def take_along_axis(x: Value, indices: Value, axis: int) -> Value:
    return gather(x, along_axis(x, indices, axis))


def along_axis(x: Value, indices: Value, axis: int) -> list[Value]:
    """An index for each axis of `x`: `indices` for `axis`, and their own position for the rest."""
    if indices.ndim != x.ndim:
        raise ShapeError(f"indices {describe(indices.shape)} need the rank of {describe(x.shape)}")
    grid = [positions(indices.shape[other], other, x.ndim) for other in range(x.ndim)]
    grid[normalize_axis(axis, x.ndim)] = indices
    return grid


def positions(length: Size, axis: int, rank: int) -> Value:
    """0, 1, 2 and so on along one axis of `rank`."""
    return reshape(arange(length), tuple(length if other == axis else 1 for other in range(rank)))


def flat_positions(shape: Shape) -> Value:
    """Each element's position in row-major order."""
    return reshape(arange(sizes.product(shape)), shape)


def flatten(x: Value) -> Value:
    return reshape(x, (sizes.product(x.shape),))


def unstack(x: Value, axis: int = -1) -> list[Value]:
    """The slices along a short axis, without it."""
    axis = normalize_axis(axis, x.ndim)
    count = part_count(x.shape[axis])
    return [squeeze(slice_axis(x, axis, i, i + 1), [axis]) for i in range(count)]


def block(x: Value, starts: Shape, lengths: Shape) -> Value:
    """The part of `x` that `UpdateSlice` replaces."""
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        if sizes.term(length) != sizes.term(x.shape[axis]):
            x = apply(p.Slice(axis, start, 1, length), x)
    return x
