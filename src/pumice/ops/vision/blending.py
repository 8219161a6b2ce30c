"""The weighted sums of resampling. They differ in how the compiler can fuse them."""

from typing import NamedTuple

import numpy as np

from pumice.core.dtypes import DType
from pumice.core.sizes import Size
from pumice.graph.value import Value, broadcast_to, constant, reshape
from pumice.ops.arithmetic import equal, where
from pumice.ops.indexing import gather, unstack
from pumice.ops.rearranging import tile
from pumice.ops.reduction import reduce
from pumice.ops.shaping import expand_dims, pad, slice_axis


class Taps(NamedTuple):
    """Where each sample of an axis reads, and with which weights. Both are [taps, samples]."""

    indices: Value
    weights: Value

    def normalized(self) -> "Taps":
        total = reduce("add", self.weights, [0])
        return Taps(self.indices, self.weights / where(equal(total, 0), 1, total))


def along(table: Value, axis: int, rank: int) -> Value:
    """Line up the first axis of `table` with `axis` of a tensor of `rank`."""
    return reshape(table, (*table.shape, *(1,) * (rank - axis - 1)))


def _total(parts: list[Value], weights: list[Value], axis: int) -> Value:
    pairs = zip(parts, weights, strict=True)
    first, *others = (part * along(weight, axis, part.ndim) for part, weight in pairs)
    return sum(others, first)


def blend_long(x: Value, axis: int, taps: Taps) -> Value:
    """For any number of taps. One without weight does not pass a NaN on."""
    weights = along(taps.weights, axis, x.ndim)
    products = where(equal(weights, 0), 0, gather(x, [taps.indices], axis) * weights)
    return reduce("add", products, [axis], keepdims=False)


def blend_short(x: Value, axis: int, taps: Taps) -> Value:
    """For a few taps, which are unrolled."""
    parts = [gather(x, [index], axis) for index in unstack(taps.indices, 0)]
    return _total(parts, unstack(taps.weights, 0), axis)


def blend_square(x: Value, axis: int, down: Taps, across: Taps) -> Value:
    """Along `axis` and the next in one pass, with no tensor in between."""

    def row(index: Value) -> Value:
        parts = [gather(x, [along(index, 0, 2), i], axis) for i in unstack(across.indices, 0)]
        return _total(parts, unstack(across.weights, 0), axis + 1)

    return _total([*map(row, unstack(down.indices, 0))], unstack(down.weights, 0), axis)


def enlarge(x: Value, axis: int, factors: tuple[int, int]) -> Value:
    """Bilinear, by whole factors along `axis` and the next, with half-pixel centres.

    Taps and weights are views here, so it needs no tables and is a single kernel.
    """
    down, across = factors
    before, (height, width), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    # The padding gets no weight.
    x = pad(x, [(1, 1) if other in (axis, axis + 1) else (0, 0) for other in range(x.ndim)])
    copies = (*before, height + 2, down, width + 2, across, *after)
    x = broadcast_to(expand_dims(x, [axis + 1, axis + 3]), copies)
    x = reshape(x, (*before, (height + 2) * down, (width + 2) * across, *after))

    def neighbours(x: Value, axis: int, size: Size, factor: int) -> list[Value]:
        starts = (factor - factor // 2, 2 * factor - factor // 2)
        return [slice_axis(x, axis, start, start + size * factor) for start in starts]

    rows = [
        _total(neighbours(row, axis + 1, width, across), _ramps(width, across, x.dtype), axis + 1)
        for row in neighbours(x, axis, height, down)
    ]
    return _total(rows, _ramps(height, down, x.dtype), axis)


def _ramps(size: Size, factor: int, dtype: DType) -> list[Value]:
    """The weights of the element before each sample, and of the one after it."""
    period = constant((np.arange(factor) + (1 - factor % 2) / 2) / factor, dtype)
    rising = pad(tile(period, [size - 1]), [(factor // 2, 0)], 1)
    rising = pad(rising, [(0, factor - factor // 2)], 0)
    return [1 - rising, rising]
