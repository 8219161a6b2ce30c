"""Sampling at arbitrary points, on tensors of [batch, channels, *space].

A grid is [batch, *space of the result, coordinates]. Its coordinates run from -1 to 1, and name the
last axis first. With `align_corners` these ends are the centres of the outermost elements, and
otherwise their outer edges.
"""

from collections.abc import Sequence

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT64, INT32, DType
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.value import Operand, Value, broadcast_to, elementwise, reshape
from pumice.ops.arithmetic import clip, convert, where
from pumice.ops.borders import Border, fold_index
from pumice.ops.indexing import gather, positions, unstack
from pumice.ops.reduction import reduce
from pumice.ops.shaping import slice_axis
from pumice.ops.vision.filters import Filter, blending_dtype, from_blend

_FARTHEST = 2**30  # a position and its neighbours must fit in an int32


def grid_sample(
    x: Value, grid: Value, kernel: Filter | None, border: Border | None, *, align_corners: bool
) -> Value:
    """Without a `kernel` it takes the nearest element, and without a `border` the outside is 0."""
    rank = x.ndim - 2
    if rank < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ShapeError(f"cannot sample {describe(x.shape)} on a grid of {describe(grid.shape)}")
    grid = convert(grid, FLOAT64 if x.dtype == FLOAT64 else dtypes.working(grid.dtype))
    points = [
        ((coordinate + 1) * (size - 1) if align_corners else (coordinate + 1) * size - 1) * 0.5
        for coordinate, size in zip(reversed(unstack(grid)), x.shape[2:], strict=True)
    ]
    return sample(x, points, kernel, border)


def sample(
    x: Value,
    points: Sequence[Value],
    kernel: Filter | None,
    border: Border | None,
    *,
    fill: Value | None = None,
    channels_last: bool = False,
) -> Value:
    """`points` are [batch or 1, *space of the result], one for each axis, and count in elements.

    `fill` broadcasts to the result, and takes the place of 0 outside.
    """
    batch, *space = points[0].shape
    # All is laid out as the result is, followed by the taps of each axis.
    taps = range(2 + len(space), 2 + len(space) + (len(points) if kernel else 0))
    layout = (batch, *((*space, 1) if channels_last else (1, *space)), *(1 for _ in taps))
    indices, weights = [], []
    for axis, coordinate in enumerate(points):
        point = clip(reshape(coordinate, layout), -_FARTHEST, _FARTHEST)
        if kernel is None:
            indices.append(convert(elementwise("round", point), INT32))
            continue
        below = elementwise("floor", point)
        steps = positions(2 * kernel.radius, taps[axis], len(layout)) - (kernel.radius - 1)
        indices.append(convert(below, INT32) + steps)
        ahead = convert(steps, point.dtype) - (point - below)
        weights.append(kernel.weight(where(steps > 0, ahead, -ahead)))  # |0| has no gradient
    outside = 0 if fill is None else reshape(fill, (*fill.shape, *(1 for _ in taps)))
    samples = _read(x, indices, border, outside, channels_last)
    if kernel is None:
        return samples
    samples = convert(samples, blending_dtype(x.dtype))
    for weight in weights:
        samples = samples * convert(weight, samples.dtype)
    return from_blend(reduce("add", samples, taps, keepdims=False), x.dtype)


def _read(
    x: Value, indices: Sequence[Value], border: Border | None, outside: Operand, channels_last: bool
) -> Value:
    channel = x.ndim - 1 if channels_last else 1
    pairs = list(zip(indices, x.shape[1:-1] if channels_last else x.shape[2:], strict=True))
    batch, channels = (positions(x.shape[axis], axis, indices[0].ndim) for axis in (0, channel))
    every = [batch, *(fold_index(index, size, border or "edge") for index, size in pairs)]
    every.insert(channel, channels)
    samples = gather(x, every)
    if border is None:
        for index, size in pairs:
            samples = where((index >= 0) & (index < size), samples, outside)
    return samples


def affine_grid(matrices: Value, space: Sequence[Size], *, align_corners: bool) -> Value:
    """The grid that [batch, coordinates, coordinates + 1] `matrices` make of a regular one."""
    rank = len(space)
    if matrices.shape[1:] != (rank, rank + 1) or any(size < 0 for size in space):
        raise ShapeError(f"{describe(matrices.shape)} cannot transform a {describe(space)} grid")
    batch, dtype = matrices.shape[0], dtypes.working(matrices.dtype)

    def column(number: int) -> Value:
        entries = convert(slice_axis(matrices, 2, number, number + 1), dtype)
        return reshape(entries, (batch, *(1,) * rank, rank))

    grid = column(rank)
    for axis, size in enumerate(space):
        steps = positions(size, axis + 1, rank + 2)
        grid = grid + column(rank - axis - 1) * _centres(steps, size, dtype, align_corners)
    return broadcast_to(convert(grid, matrices.dtype), (batch, *space, rank))


def _centres(steps: Value, size: Size, dtype: DType, align_corners: bool) -> Value:
    if align_corners and size == 1:
        return convert(steps - 1, dtype)
    return convert(2 * steps + 1 - size, dtype) / (size - 1 if align_corners else size)
