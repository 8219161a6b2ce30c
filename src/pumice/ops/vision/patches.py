"""Functions of the patches that a window cuts from tensors of [batch, channels, *space]."""

import math
from collections.abc import Sequence

from pumice.core import dtypes, sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.value import Value, full, permute, reshape
from pumice.ops.arithmetic import convert
from pumice.ops.indexing import positions, unstack
from pumice.ops.linalg.matmul import matmul
from pumice.ops.nn.windows import Sliding, pooling_windows
from pumice.ops.overlaps import overlap_add
from pumice.ops.shaping import pad
from pumice.ops.vision.filters import Triangle
from pumice.ops.vision.warping import sample


def _steps(space: Sequence[Size], sliding: Sliding) -> Shape:
    """How many places the window takes along each axis."""
    windows = pooling_windows(full((1, 1, *space), False, dtypes.BOOL), sliding, False, False)
    return windows.shape[2 : 2 + len(space)]


def fold(patches: Value, space: Sequence[Size], sliding: Sliding) -> Value:
    """Add up patches of [batch, (channels, *window), (*steps)], each at its place in `space`."""
    steps, rank, volume = _steps(space, sliding), len(space), math.prod(sliding.extents)
    if patches.shape[2:] != (sizes.product(steps),) or patches.shape[1] % volume != 0:
        raise ShapeError(
            f"{describe(patches.shape)} does not hold {describe(steps)} patches "
            f"of {list(sliding.extents)}"
        )
    x = reshape(patches, (patches.shape[0], patches.shape[1] // volume, *sliding.extents, *steps))
    x = permute(x, (0, 1, *range(2 + rank, x.ndim), *range(2, 2 + rank)))
    padded = [size + sum(pair) for size, pair in zip(space, sliding.padding, strict=True)]
    whole = full((*x.shape[:2], *padded), 0, x.dtype)
    whole = overlap_add(x, sliding.window(whole, first_axis=2), whole.shape)
    return pad(whole, [(0, 0), (0, 0), *((-before, -after) for before, after in sliding.padding)])


def deformable_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    sliding: Sliding,
    groups: int,
    offset_groups: int,
) -> Value:
    """A convolution whose taps are moved by `offsets`, and scaled by `mask`.

    These are [batch, (offset_groups, *window, axes), *steps], and the same without `axes`.
    """
    batch, channels, *space = x.shape
    steps, rank, volume = _steps(space, sliding), len(space), math.prod(sliding.extents)
    features, taps = weights.shape[0], offset_groups * volume
    if (
        min(groups, offset_groups) < 1
        or (channels, channels % offset_groups, features % groups)
        != (weights.shape[1] * groups, 0, 0)
        or offsets.shape != (batch, taps * rank, *steps)
        or (mask is not None and mask.shape != (batch, taps, *steps))
    ):
        given = ", ".join(describe(value.shape) for value in (x, weights, offsets, mask) if value)
        raise ShapeError(f"{given} do not fit {groups} groups and {offset_groups} of offsets")
    planes, dtype = batch * offset_groups, dtypes.working(x.dtype)
    offsets = reshape(convert(offsets, dtype), (planes, *sliding.extents, rank, *steps))
    points = []
    for i, offset in enumerate(unstack(offsets, 1 + rank)):
        tap = positions(sliding.extents[i], 1 + i, offset.ndim) * sliding.dilations[i]
        start = positions(steps[i], 1 + rank + i, offset.ndim) * sliding.strides[i]
        points.append(convert(start + tap - sliding.padding[i][0], dtype) + offset)
    patches = sample(
        reshape(x, (planes, channels // offset_groups, *space)), points, Triangle(), None
    )
    if mask is not None:
        patches = patches * reshape(mask, (planes, 1, *sliding.extents, *steps))
    patch_size = weights.shape[1] * volume
    filters = reshape(weights, (groups, features // groups, patch_size))
    result = matmul(filters, reshape(patches, (batch, groups, patch_size, sizes.product(steps))))
    return reshape(result, (batch, features, *steps))
