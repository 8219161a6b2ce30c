"""Convolution and pooling, on tensors of [batch, channels, *space]."""

import math
from dataclasses import dataclass

from pumice.core import sizes
from pumice.core.dtypes import INT64
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph import primitives as p
from pumice.graph.value import Operand, Value, apply, full, identity, permute, reshape
from pumice.ops.arithmetic import convert, where
from pumice.ops.extrema import is_extreme, last_position
from pumice.ops.indexing import arange
from pumice.ops.reduction import reduce, vector_norm
from pumice.ops.shaping import pad

Widths = tuple[tuple[Size, Size], ...]
_NONE = (0, 0)


@dataclass(frozen=True)
class Sliding:
    """How a window moves over the spatial axes."""

    extents: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Widths
    overhang: bool = False
    """Add a last window that crosses the end of the padding, unless it would start in there."""

    def window(self, x: Value, first_axis: int) -> p.Window:
        rank = x.ndim - 2
        settings = (self.extents, self.strides, self.dilations)
        if rank < 1 or any(len(setting) != rank for setting in (*settings, self.padding)):
            raise ShapeError(
                f"the window {list(self.extents)}, its strides, dilations and padding "
                f"do not match the spatial axes of {describe(x.shape)}"
            )
        if not all(0 < number < 2**31 for setting in settings for number in setting):
            raise ShapeError("a window's sizes, strides and dilations must be from 1 to 2^31 - 1")
        return p.Window(tuple(range(first_axis, first_axis + rank)), *settings)


def conv(x: Value, weights: Value, sliding: Sliding, groups: int = 1) -> Value:
    """`weights` are [features, channels of a group, *window]."""
    window = sliding.window(x, first_axis=1)
    if groups < 1 or x.shape[1] != weights.shape[1] * groups or weights.shape[0] % groups != 0:
        raise ShapeError(
            f"cannot convolve {describe(x.shape)} with {describe(weights.shape)} in {groups} groups"
        )
    space = range(2, x.ndim)
    x = pad(permute(x, (0, *space, 1)), (_NONE, *sliding.padding, _NONE))
    primitive, operands = p.Convolution(window, groups), (x, permute(weights, (*space, 1, 0)))
    result = (
        full(primitive.infer(operands)[0], 0, x.dtype)
        if x.is_empty
        else apply(primitive, *operands)
    )
    return permute(result, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def patches(x: Value, conv: p.Convolution) -> Value:
    """The padded operand of `conv` as [groups, places, (*window, channels of a group)]."""
    windows, taps = apply(conv.window, x), math.prod(conv.window.extents)
    rows, channels = sizes.product(windows.shape[: x.ndim - 1]), x.shape[-1] // conv.groups
    split = reshape(windows, (rows, conv.groups, channels, taps))
    return reshape(permute(split, (1, 0, 3, 2)), (conv.groups, rows, taps * channels))


def max_pool(x: Value, sliding: Sliding) -> Value:
    return _pool("maximum", x, sliding, identity("maximum", x.dtype))


def average_pool(x: Value, sliding: Sliding, *, count_padding: bool) -> Value:
    """What overhangs the padding is never counted, as in PyTorch and onnxruntime."""
    total = _pool("add", x, sliding, 0)
    padded = any(pair != _NONE for pair in sliding.padding)
    if not sliding.overhang and (count_padding or not padded):
        return total / sizes.product(sliding.extents)
    return total / _pool("add", full((1, 1, *x.shape[2:]), 1, x.dtype), sliding, int(count_padding))


def lp_pool(x: Value, sliding: Sliding, order: float) -> Value:
    windows = pooling_windows(x, sliding, 0, 0)
    return vector_norm(windows, range(x.ndim, windows.ndim), order, keepdims=False)


def _pool(function: str, x: Value, sliding: Sliding, padding: float) -> Value:
    windows = pooling_windows(x, sliding, padding, identity(function, x.dtype))
    return reduce(function, windows, range(x.ndim, windows.ndim), keepdims=False)


def pooling_windows(x: Value, sliding: Sliding, padding: Operand, beyond: Operand) -> Value:
    """[batch, channels, *steps, *window]. `beyond` fills what overhangs the padding."""
    window = sliding.window(x, first_axis=2)
    padded = pad(x, (_NONE, _NONE, *sliding.padding), padding)
    if sliding.overhang:
        extra: list[tuple[Size, Size]] = [_NONE, _NONE]
        for axis, span, stride in zip(window.axes, window.spans, window.strides, strict=True):
            size = padded.shape[axis]
            last = sizes.ceil_divide(size - span, stride) * stride
            starts_inside = last < size - sliding.padding[axis - 2][1]
            extra.append((0, last + span - size if starts_inside else 0))
        padded = pad(padded, extra, beyond)
    return apply(window, padded)


def max_pool_indices(x: Value, sliding: Sliding) -> Value:
    """Where each window's first greatest element is, in the flattened spatial axes."""
    space = x.shape[2:]
    end = last_position(sizes.product(space))
    least = identity("maximum", x.dtype)
    windows = pooling_windows(x, sliding, least, least)
    places = pooling_windows(reshape(arange(end + 1), (1, 1, *space)), sliding, end, end)
    within = range(x.ndim, windows.ndim)
    found = where(is_extreme(windows, reduce("maximum", windows, within)), places, end)
    return convert(reduce("minimum", found, within, keepdims=False), INT64)
