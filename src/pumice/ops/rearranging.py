"""Functions that repeat elements, or move them between axes."""

from collections.abc import Sequence

from pumice.core import sizes
from pumice.core.dtypes import INT64
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, broadcast_to, permute, reshape
from pumice.ops.arithmetic import convert, where
from pumice.ops.indexing import arange, gather, positions
from pumice.ops.shaping import expand_dims, normalize_axis


def repeat(x: Value, times: Size, axis: int) -> Value:
    """Each element `times` times in a row."""
    stretch = p.Stretch(normalize_axis(axis, x.ndim), times)
    return x if sizes.term(times) == 1 else apply(stretch, x)


def tile(x: Value, repeats: Sequence[Size]) -> Value:
    if len(repeats) != x.ndim or any(times < 0 for times in repeats):
        raise ShapeError(f"cannot tile {describe(x.shape)} by {describe(repeats)}")
    single: list[Size] = []
    copies: list[Size] = []
    for size, times in zip(x.shape, repeats, strict=True):
        single += [size] if times == 1 else [1, size]
        copies += [size] if times == 1 else [times, size]
    shape = tuple(times * size for size, times in zip(x.shape, repeats, strict=True))
    return reshape(broadcast_to(reshape(x, tuple(single)), tuple(copies)), shape)


def depth_to_space(x: Value, block: int, *, channel_major: bool) -> Value:
    """Spread the channels of [batch, channels, height, width] over squares of side `block`.

    With `channel_major`, one square comes from neighbouring channels, as in a pixel shuffle.
    """
    if x.ndim != 4 or block < 1 or x.shape[1] % block**2 != 0:
        raise ShapeError(f"cannot spread the channels of {describe(x.shape)} in blocks of {block}")
    batch, depth, height, width = x.shape
    depth //= block**2
    if channel_major:
        x = permute(reshape(x, (batch, depth, block, block, height, width)), (0, 1, 4, 2, 5, 3))
    else:
        x = permute(reshape(x, (batch, block, block, depth, height, width)), (0, 3, 4, 1, 5, 2))
    return reshape(x, (batch, depth, height * block, width * block))


def space_to_depth(x: Value, block: int, *, channel_major: bool) -> Value:
    """The inverse of `depth_to_space`."""
    if x.ndim != 4 or block < 1 or any(size % block != 0 for size in x.shape[2:]):
        raise ShapeError(f"cannot cut {describe(x.shape)} into blocks of {block}")
    batch, depth, height, width = x.shape
    height, width = height // block, width // block
    x = reshape(x, (batch, depth, height, block, width, block))
    x = permute(x, (0, 1, 3, 5, 2, 4) if channel_major else (0, 3, 5, 1, 2, 4))
    return reshape(x, (batch, depth * block**2, height, width))


def reverse_sequences(x: Value, lengths: Value, *, batch_first: bool) -> Value:
    """Reverse the start of each sequence. The first two axes of `x` are the batch and time."""
    batch_axis, time_axis = (0, 1) if batch_first else (1, 0)
    if x.ndim < 2 or lengths.shape != (x.shape[batch_axis],):
        raise ShapeError(f"lengths {describe(lengths.shape)} do not fit {describe(x.shape)}")
    steps = x.shape[time_axis]
    time = expand_dims(arange(steps, INT64), [batch_axis])
    lengths = expand_dims(convert(lengths, INT64), [time_axis])
    source = where(time < lengths, lengths - 1 - time, time)
    source = where(lengths < 0, steps, source)  # out of range, as a length that is too great is
    batch = positions(x.shape[batch_axis], batch_axis, 2)
    return gather(x, [batch, source] if batch_first else [source, batch])
