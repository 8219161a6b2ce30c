"""Transposed convolution, as ordinary convolutions whose features are the stride's phases.

Phases that take different numbers of weights get separate convolutions. Zeros that filled the
shorter ones up would carry a NaN or an infinity beyond its window.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pumice.core import sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.value import Value, full, permute, reshape
from pumice.ops.linalg.matmul import matmul
from pumice.ops.nn.windows import Sliding, conv
from pumice.ops.overlaps import extend, merge, overlap_add, pad_axis, spread
from pumice.ops.shaping import concat, flip, pad, slice_axis


@dataclass(frozen=True)
class _Run:
    """Neighbouring phases of one axis, which read the same elements of the input."""

    phase: int
    count: int
    weight: int
    """The first one of the first phase. A phase's others follow it a period apart."""
    taps: int
    delay: int
    """In strides, from an element of the input to its product with that weight."""


@dataclass(frozen=True)
class _Axis:
    """The result has blocks of a stride. Only every `gap`th place in one, a phase, is reached."""

    gap: int
    period: int
    dilation: int
    extent: int
    first: Size
    stop: Size
    """This and `first` bound the blocks that the padding leaves."""

    def runs(self) -> list[_Run]:
        found: list[_Run] = []
        for weight in range(min(self.period, self.extent)):
            delay, phase = divmod(weight * self.dilation, self.period)
            taps = len(range(weight, self.extent, self.period))
            if found and self.dilation == 1 and found[-1].taps == taps:
                found[-1] = replace(found[-1], count=found[-1].count + 1)
            else:
                found.append(_Run(phase, 1, weight, taps, delay))
        return sorted(found, key=lambda run: run.phase)


def conv_transpose(x: Value, weights: Value, sliding: Sliding, groups: int = 1) -> Value:
    """`weights` are [channels, features of a group, *window].

    The padding is cut from the result, and a negative one extends it with zeros.
    """
    shape = _result_shape(x, weights, sliding, groups)
    if x.is_empty or weights.is_empty:
        return full(shape, 0, x.dtype)
    axes = []
    for i, (stride, dilation) in enumerate(zip(sliding.strides, sliding.dilations, strict=True)):
        gap, (before, _) = math.gcd(stride, dilation), sliding.padding[i]
        blocks = before // stride, sizes.ceil_divide(before + shape[2 + i], stride)
        axes.append(_Axis(gap, stride // gap, dilation // gap, sliding.extents[i], *blocks))
    result = _interleave(_phases(x, weights, groups, axes, ()), axes)
    for i, (before, _) in enumerate(sliding.padding):
        start = before % sliding.strides[i]
        result = slice_axis(result, 1 + i, start, start + shape[2 + i])
    return permute(result, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def conv_transpose_by_windows(x: Value, weights: Value, sliding: Sliding, groups: int) -> Value:
    """The same as a matmul and a col2im, which stores a window for each element of `x`.

    It is for weights that may not be finite, which a convolution would multiply by its padding.
    """
    shape = _result_shape(x, weights, sliding, groups)
    if x.is_empty or weights.is_empty:
        return full(shape, 0, x.dtype)
    batch, space, channels = x.shape[0], x.shape[2:], x.shape[1] // groups
    rows = permute(reshape(x, (batch, groups, channels, sizes.product(space))), (0, 1, 3, 2))
    columns = reshape(weights, (groups, channels, sizes.product(weights.shape[1:])))
    products = reshape(
        matmul(rows, columns), (*rows.shape[:3], shape[1] // groups, *weights.shape[2:])
    )
    products = permute(products, (0, 1, 3, 2, *range(4, products.ndim)))
    windows = reshape(products, (*shape[:2], *space, *sliding.extents))
    uncut = (length + sum(pair) for length, pair in zip(shape[2:], sliding.padding, strict=True))
    total = overlap_add(windows, sliding.window(x, first_axis=2), (*shape[:2], *uncut))
    return pad(total, [(0, 0), (0, 0), *((-before, -after) for before, after in sliding.padding)])


def _result_shape(x: Value, weights: Value, sliding: Sliding, groups: int) -> Shape:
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
    return (x.shape[0], weights.shape[1] * groups, *lengths)


def _phases(
    x: Value, weights: Value, groups: int, axes: Sequence[_Axis], chosen: tuple[_Run, ...]
) -> Value:
    """[batch, *block, group, *phase, feature], with only the `chosen` runs of the first axes."""
    if len(chosen) == len(axes):
        return _convolved(x, weights, groups, [*zip(axes, chosen, strict=True)])
    along, pieces, filled = len(axes) + 2 + len(chosen), [], 0
    for run in axes[len(chosen)].runs():
        piece = _phases(x, weights, groups, axes, (*chosen, run))
        pieces.append(pad_axis(piece, along, run.phase - filled, 0))
        filled = run.phase + run.count
    return concat(pieces, along)


def _convolved(x: Value, weights: Value, groups: int, runs: Sequence[tuple[_Axis, _Run]]) -> Value:
    padding = tuple(
        ((run.taps - 1) * axis.dilation + run.delay - axis.first, axis.stop - run.delay - size)
        for (axis, run), size in zip(runs, x.shape[2:], strict=True)
    )
    taps, dilations = zip(*((run.taps, axis.dilation) for axis, run in runs), strict=True)
    dense = Sliding(taps, (1,) * len(runs), dilations, padding)
    result = conv(x, _filters(weights, runs, groups), dense, groups)
    result = permute(result, (0, *range(2, x.ndim), 1))
    phases = (run.count for _, run in runs)
    return reshape(result, (*result.shape[:-1], groups, *phases, weights.shape[1]))


def _filters(weights: Value, runs: Sequence[tuple[_Axis, _Run]], groups: int) -> Value:
    """The mirrored weights of each phase: [(group, *phase, feature), channels of a group, *tap]."""
    channels, features = weights.shape[0] // groups, weights.shape[1]
    weights = reshape(weights, (groups, channels, *weights.shape[1:]))
    tap_axes = range(3, 3 + 2 * len(runs), 2)
    for along, (axis, run) in zip(tap_axes, runs, strict=True):
        width = min(axis.period, axis.extent)
        rows = math.ceil(axis.extent / width)
        split = (*weights.shape[:along], rows, width, *weights.shape[along + 1 :])
        weights = reshape(extend(weights, along, rows * width), split)
        weights = slice_axis(weights, along + 1, run.weight, run.weight + run.count)
        weights = flip(slice_axis(weights, along, 0, run.taps), along)
    weights = permute(weights, (0, *(along + 1 for along in tap_axes), 2, 1, *tap_axes))
    phases = math.prod(run.count for _, run in runs)
    return reshape(weights, (groups * phases * features, channels, *(run.taps for _, run in runs)))


def _interleave(x: Value, axes: Sequence[_Axis]) -> Value:
    """From [batch, *block, group, *phase, feature] to [batch, *space, (group, feature)]."""
    rank = len(axes)
    paired = (along for i in range(1, rank + 1) for along in (i, rank + 1 + i))
    x = permute(x, (0, *paired, rank + 1, x.ndim - 1))
    for along, axis in enumerate(axes, 1):
        x = merge(extend(spread(x, along + 1, axis.gap), along + 1, axis.gap * axis.period), along)
    return merge(x, rank + 1)
