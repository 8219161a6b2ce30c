"""Transposed convolution, as one ordinary convolution whose features are the stride's phases."""

import math
from collections.abc import Sequence

from pumice.core import sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph.value import Value, full, permute, reshape
from pumice.ops.overlaps import extend, merge, spread
from pumice.ops.shaping import flip, slice_axis
from pumice.ops.windows import Sliding, conv


def conv_transpose(x: Value, weights: Value, sliding: Sliding, groups: int = 1) -> Value:
    """`weights` are [channels, features of a group, *window].

    The padding is cut from the result, and a negative one extends it with zeros. Where the stride
    does not divide the window, zeros fill it up, so a NaN or an infinity in `x` makes NaN of
    results up to a stride beyond its own window.
    """
    window = sliding.window(x, first_axis=2)
    if groups < 1 or x.shape[1] != weights.shape[0] or x.shape[1] % groups != 0:
        raise ShapeError(
            f"cannot convolve {describe(x.shape)} with the transpose of "
            f"{describe(weights.shape)} in {groups} groups"
        )
    lengths = [
        (size - 1) * stride + span - sum(pair)
        for size, stride, span, pair in zip(
            x.shape[2:], sliding.strides, window.spans, sliding.padding, strict=True
        )
    ]
    if any(length < 1 for length in lengths):
        raise ShapeError(f"the padding leaves a result of size {describe(lengths)}")
    if x.is_empty or weights.is_empty:
        return full((x.shape[0], weights.shape[1] * groups, *lengths), 0, x.dtype)

    # Of each `stride` results, only every `gap`th is reached by any weight.
    gaps = [math.gcd(*pair) for pair in zip(sliding.strides, sliding.dilations, strict=True)]
    phases, taps, dilations, padding = [], [], [], []
    for i, axis in enumerate(window.axes):
        stride, (before, _) = sliding.strides[i], sliding.padding[i]
        period, dilation = stride // gaps[i], sliding.dilations[i] // gaps[i]
        if period > 1:
            weights, dilation = spread(weights, axis, dilation), 1
        extent = int(weights.shape[axis])
        phases.append(min(period, extent))
        taps.append(math.ceil(extent / period))
        dilations.append(dilation)
        first, stop = before // stride, sizes.ceil_divide(before + lengths[i], stride)
        padding.append(((taps[i] - 1) * dilation - first, stop - x.shape[axis]))

    dense = Sliding(tuple(taps), (1,) * len(taps), tuple(dilations), tuple(padding))
    result = conv(x, _filters(weights, taps, phases, groups), dense, groups)
    result = _interleave(result, phases, gaps, sliding.strides, groups)
    for i, (before, _) in enumerate(sliding.padding):
        start = before % sliding.strides[i]
        result = slice_axis(result, 1 + i, start, start + lengths[i])
    return permute(result, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def _filters(weights: Value, taps: Sequence[int], phases: Sequence[int], groups: int) -> Value:
    """The mirrored weights of each phase: [(group, *phase, feature), channels of a group, *tap]."""
    depth, features = weights.shape[0] // groups, weights.shape[1]
    pairs = list(zip(taps, phases, strict=True))
    for axis, pair in enumerate(pairs, 2):
        weights = extend(weights, axis, math.prod(pair))
    weights = reshape(weights, (groups, depth, features, *(n for pair in pairs for n in pair)))
    tap_axes, phase_axes = range(3, weights.ndim, 2), range(4, weights.ndim, 2)
    for axis in tap_axes:
        weights = flip(weights, axis)
    weights = permute(weights, (0, *phase_axes, 2, 1, *tap_axes))
    return reshape(weights, (groups * math.prod(phases) * features, depth, *taps))


def _interleave(
    x: Value, phases: Sequence[int], gaps: Sequence[int], strides: Sequence[int], groups: int
) -> Value:
    """From [batch, (group, *phase, feature), *space] to [batch, *finer space, (group, feature)]."""
    rank, features = len(phases), x.shape[1] // (groups * math.prod(phases))
    x = permute(x, (0, *range(2, x.ndim), 1))
    x = reshape(x, (*x.shape[:-1], groups, *phases, features))
    paired = (axis for i in range(1, rank + 1) for axis in (i, rank + 1 + i))
    x = permute(x, (0, *paired, rank + 1, x.ndim - 1))
    for axis, (gap, stride) in enumerate(zip(gaps, strides, strict=True), 1):
        x = merge(extend(spread(x, axis + 1, gap), axis + 1, stride), axis)
    return merge(x, rank + 1)
