"""Pooling within boxes, from [batch, channels, height, width] to [boxes, channels, *bins].

A box is (left, top, right, bottom), in elements. All boxes take as many taps as the one that needs
most, and that number is read back. The work is laid out as [boxes, channels, *bins, *taps].
"""

from typing import NamedTuple

from pumice.core import dtypes
from pumice.core.dtypes import INT32
from pumice.core.errors import ShapeError
from pumice.core.sizes import LEAST_SYMBOLIC, Size, describe
from pumice.graph.host import host_sizes
from pumice.graph.value import Value, elementwise, full, permute, reshape
from pumice.ops.arithmetic import (
    absolute,
    clip,
    convert,
    equal,
    fmod,
    maximum,
    minimum,
    sign,
    where,
)
from pumice.ops.indexing import gather, positions, unstack
from pumice.ops.reduction import reduce
from pumice.ops.shaping import concat, move_axis, squeeze

_RANK = 6
_TAPS = (4, 5)


class _Taps(NamedTuple):
    """Along one axis, each sample has two taps."""

    indices: Value
    weights: Value
    inside: Value
    used: Value


def align(
    x: Value,
    boxes: Value,
    images: Value,
    bins: tuple[int, int],
    samples: int,
    *,
    least: float | None,
    average: bool,
) -> Value:
    """Each bin pools `samples` bilinear samples along each axis, or with 0 about one an element.

    A smaller box grows to a side of `least`. Without `average`, the result is the greatest of the
    weighted elements, four a sample.
    """
    _check(x, boxes, images, bins)
    if x.is_empty or boxes.is_empty:
        return full((boxes.shape[0], x.shape[1], *bins), 0, x.dtype)
    starts, ends = _corners(boxes)
    steps = [clip(b - a, least, None) / n for a, b, n in zip(starts, ends, bins, strict=True)]
    counts: list[Size] = [samples, samples]
    grids = [full((), samples, boxes.dtype)] * 2
    if not samples:
        grids = [where(step > 0, elementwise("ceil", step), 0) for step in steps]
        # Samples are over half an element apart, so no more than this many can meet the image.
        counts = _largest([minimum(grids[i], 2 * x.shape[2 + i] + 6) for i in (0, 1)])

    def along(axis: int) -> _Taps:
        size, step, grid = x.shape[2 + axis], steps[axis], grids[axis]
        start = starts[axis] + convert(positions(bins[axis], 2 + axis, _RANK), step.dtype) * step
        taps = positions(2 * counts[axis], _TAPS[axis], _RANK)
        number, upper = convert(taps / 2, step.dtype), fmod(taps, 2)
        if not samples:  # all but one of those before the image are passed over
            before = elementwise("floor", (-1 - start) / step * grid) - 1
            number = number + maximum(minimum(before, grid - 1), 0)
        point = start + (number + 0.5) * step / grid
        used = number < grid
        inside = used & (point >= -1) & (point <= size)
        point = where(inside, clip(point, 0, size - 1), 0)
        below = elementwise("floor", point)
        weights = where(equal(upper, 1), point - below, 1 - (point - below))
        return _Taps(minimum(convert(below, INT32) + upper, size - 1), weights, inside, used)

    down, across = along(0), along(1)
    values = convert(_read(x, images, down.indices, across.indices), boxes.dtype)
    terms = where(down.inside & across.inside, down.weights * across.weights * values, 0)
    area = grids[0] * grids[1]
    if average:
        pooled = reduce("add", terms, _TAPS) / maximum(area, 1)
    else:
        terms = where(down.used & across.used, terms, dtypes.limits(terms.dtype)[0])
        pooled = where(area > 0, reduce("maximum", terms, _TAPS), 0)
    return convert(reshape(pooled, pooled.shape[:4]), x.dtype)


def max_pool(x: Value, boxes: Value, images: Value, bins: tuple[int, int]) -> Value:
    """Boxes are rounded to whole elements, and include both ends. An empty bin gives 0."""
    _check(x, boxes, images, bins)
    if x.is_empty or boxes.is_empty:
        return full((boxes.shape[0], x.shape[1], *bins), 0, x.dtype)
    starts, ends = _corners(sign(boxes) * elementwise("floor", absolute(boxes) + 0.5))
    firsts, lengths = [], []
    for axis, (start, end) in enumerate(zip(starts, ends, strict=True)):
        step = maximum(end - start + 1, 1) / bins[axis]
        number = convert(positions(bins[axis], 2 + axis, _RANK), step.dtype)
        edges = elementwise("floor", number * step), elementwise("ceil", (number + 1) * step)
        first, stop = (
            convert(where(start + edge > 0, minimum(start + edge, x.shape[2 + axis]), 0), INT32)
            for edge in edges
        )
        firsts.append(first)
        lengths.append(stop - first)
    # A bin that is shorter than the longest repeats its last element.
    down, across = (
        maximum(first + minimum(positions(count, axis, _RANK), length - 1), 0)
        for first, length, count, axis in zip(
            firsts, lengths, _largest(lengths), _TAPS, strict=True
        )
    )
    pooled = reduce("maximum", _read(x, images, down, across), _TAPS)
    return reshape(where((lengths[0] > 0) & (lengths[1] > 0), pooled, 0), pooled.shape[:4])


def _check(x: Value, boxes: Value, images: Value, bins: tuple[int, int]) -> None:
    if x.ndim != 4 or images.ndim != 1 or boxes.shape != (*images.shape, 4) or min(bins) < 1:
        raise ShapeError(
            f"cannot pool boxes {describe(boxes.shape)} of images {describe(images.shape)} "
            f"from {describe(x.shape)} into {list(bins)} bins"
        )


def _per_box(vector: Value) -> Value:
    return reshape(vector, (*vector.shape, *[1] * (_RANK - 1)))


def _corners(boxes: Value) -> tuple[list[Value], list[Value]]:
    left, top, right, bottom = map(_per_box, unstack(boxes))
    return [top, left], [bottom, right]


def _largest(counts: list[Value]) -> list[Size]:
    tops = [convert(reduce("maximum", count, range(_RANK)), INT32) for count in counts]
    return host_sizes(concat([maximum(top, LEAST_SYMBOLIC) for top in tops], 0))


def _read(x: Value, images: Value, down: Value, across: Value) -> Value:
    """Whole rows of channels, which lie side by side after a convolution."""
    rows = gather(permute(x, (0, 2, 3, 1)), [_per_box(images), down, across])
    return move_axis(squeeze(rows, [1]), -1, 1)
