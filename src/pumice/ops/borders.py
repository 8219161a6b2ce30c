"""What lies beyond the ends of an axis."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe, negative_part
from pumice.graph.value import Value, broadcast_to, elementwise, full
from pumice.ops.arithmetic import clip, minimum, remainder
from pumice.ops.indexing import arange, gather
from pumice.ops.shaping import concat, pad, slice_axis

Border: TypeAlias = Literal["edge", "reflect", "symmetric", "wrap"]
"""As in `numpy.pad`: "symmetric" repeats the last element, and "reflect" does not."""


def fold_index(index: Value, size: Size, border: Border) -> Value:
    """The position within an axis of `size` that any `index` stands for."""
    if border == "edge" or size == 1:
        return clip(index, 0, size - 1)
    if border == "wrap":
        return remainder(index, size)
    if border == "reflect":
        phase = remainder(elementwise("absolute", index), 2 * size - 2)
        return minimum(phase, 2 * size - 2 - phase)
    phase = remainder(index, 2 * size)
    return minimum(phase, 2 * size - 1 - phase)


def extend(x: Value, widths: Sequence[tuple[Size, Size]], border: Border) -> Value:
    """Pad `x` with its own elements. A negative width crops, before anything is added."""
    x = pad(x, [(negative_part(before), negative_part(after)) for before, after in widths])
    for axis, (before, after) in enumerate(widths):
        if before > 0 or after > 0:
            x = _extend_axis(x, axis, max(before, 0), max(after, 0), border)
    return x


def _extend_axis(x: Value, axis: int, before: Size, after: Size, border: Border) -> Value:
    size = x.shape[axis]

    def shape(length: Size) -> tuple[Size, ...]:
        return (*x.shape[:axis], length, *x.shape[axis + 1 :])

    if size == 0:
        raise ShapeError(f"cannot extend the empty axis {axis} of {describe(x.shape)}")
    if x.is_empty:
        return full(shape(before + size + after), 0, x.dtype)
    # Slices are preferred to a gather, since they keep the layout between two convolutions.
    skip = int(border == "reflect")
    if border == "edge":
        head = broadcast_to(slice_axis(x, axis, 0, 1), shape(before))
        tail = broadcast_to(slice_axis(x, axis, size - 1, size), shape(after))
    elif before + skip > size or after + skip > size:
        return gather(x, [fold_index(arange(before + size + after) - before, size, border)], axis)
    elif border == "wrap":
        head, tail = slice_axis(x, axis, size - before, size), slice_axis(x, axis, 0, after)
    else:
        head = slice_axis(x, axis, before + skip - 1, skip - 1, -1)
        tail = slice_axis(x, axis, size - skip - 1, size - skip - 1 - after, -1)
    return concat([head, x, tail], axis)


def center_crop_or_pad(x: Value, shape: Sequence[Size]) -> Value:
    """An odd element is taken from, or added to, the end. What is added is 0."""
    widths: list[tuple[Size, Size]] = []
    for size, wanted in zip(x.shape, shape, strict=True):
        before = (wanted - size) // 2 if wanted >= size else -((size - wanted) // 2)
        widths.append((before, wanted - size - before))
    return pad(x, widths)
