"""Puts elements back where slices and windows took them from. All of it but a sum is views."""

import functools
import math
import operator

from pumice.core.sizes import Shape, Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, reshape
from pumice.ops.reduction import reduce
from pumice.ops.shaping import expand_dims, move_axis, pad, slice_axis

_MOST_SHIFTS = 4  # up to this many overlapping windows are added elementwise, which fuses


def pad_axis(x: Value, axis: int, before: Size, after: Size) -> Value:
    return pad(x, [(before, after) if i == axis else (0, 0) for i in range(x.ndim)])


def extend(x: Value, axis: int, length: Size) -> Value:
    """With zeros at the end, or cut there."""
    return pad_axis(x, axis, 0, length - x.shape[axis])


def merge(x: Value, axis: int) -> Value:
    """Join `axis` and the next one."""
    return reshape(x, (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))


def spread(x: Value, axis: int, step: int) -> Value:
    """Move neighbours `step` apart, with zeros between them."""
    apart = merge(extend(expand_dims(x, [axis + 1]), axis + 1, step), axis)
    return slice_axis(apart, axis, 0, apart.shape[axis] - (step - 1))


def overlap_add(windows: Value, window: p.Window, shape: Shape) -> Value:
    """A tensor of `shape`, with the sum of all that `window` would have taken from each place."""
    for axis, stride, dilation in zip(window.axes, window.strides, window.dilations, strict=True):
        taps = spread(move_axis(windows, len(shape), axis + 1), axis + 1, dilation)
        windows = _overlapped(taps, axis, stride)
        if not isinstance(shape[axis], int):  # so that it is only ever cut, whatever the size
            windows = slice_axis(pad_axis(windows, axis, 0, stride - 1), axis, 0, shape[axis])
        windows = extend(windows, axis, shape[axis])
    return windows


def _overlapped(x: Value, axis: int, stride: int) -> Value:
    """From [..., steps, span, ...]. Part `i` of the window at step `s` lands in block `s + i`."""
    before, (steps, span), after = x.shape[:axis], x.shape[axis : axis + 2], x.shape[axis + 2 :]
    parts = math.ceil(int(span) / stride)
    x = extend(x, axis + 1, parts * stride)
    if parts <= _MOST_SHIFTS:
        pieces = (slice_axis(x, axis + 1, i * stride, (i + 1) * stride) for i in range(parts))
        shifted = (pad_axis(piece, axis, i, parts - 1 - i) for i, piece in enumerate(pieces))
        return merge(functools.reduce(operator.add, shifted), axis)
    # Rows that are read back one shorter than they were written each move one further.
    rows = move_axis(reshape(x, (*before, steps, parts, stride, *after)), axis + 1, axis)
    blocks = steps + parts - 1
    flat = extend(merge(extend(rows, axis + 1, blocks + 1), axis), axis, parts * blocks)
    skewed = reshape(flat, (*before, parts, blocks * stride, *after))
    return reduce("add", skewed, [axis], keepdims=False)
