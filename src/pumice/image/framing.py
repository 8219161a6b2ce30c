"""Cropping, flipping, padding and letterboxing. They take every real dtype."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import integers, one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import Offset, record
from pumice.array.functions.checking import sizes_on_host
from pumice.core.errors import InputError, ShapeError
from pumice.core.sizes import Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply
from pumice.image.arguments import LONGEST_SIDE, Border, Pair, border_of, color_of, size_of
from pumice.image.boxes import corners
from pumice.image.images import Axes, Layout, images
from pumice.image.resizing import Mode, resized
from pumice.ops import borders

Direction: TypeAlias = Literal["horizontal", "vertical", "both"]


def crop(
    x: ArrayLike, top: int, left: int, height: int, width: int, *, layout: Layout = "HWC"
) -> Array:
    """The rectangle must lie inside the image."""
    x, axes = images("crop", x, layout)
    top, left = integers("crop", (top, left))
    start, size = (top, left), size_of("crop", (height, width))
    whole = axes.size(x.shape)
    if any(not 0 <= start[i] <= whole[i] - size[i] for i in (0, 1)):
        raise ShapeError(f"crop: a size of {size} from {start} leaves an image of size {whole}")
    return _cut("crop", x, axes, start, size)


def center_crop(x: ArrayLike, size: Sequence[int], *, layout: Layout = "HWC") -> Array:
    """An image that is too small is surrounded with 0."""
    x, axes = images("center_crop", x, layout)
    size, (height, width) = size_of("center_crop", size), axes.size(x.shape)
    inner = min(size[0], height), min(size[1], width)
    start = _half(height - inner[0]), _half(width - inner[1])
    part = _cut("center_crop", x, axes, start, inner)
    return part if inner == size else _centered("center_crop", part, axes, size, 0)


def _half(n: int) -> int:
    """`round(n / 2)`, which goes to the even neighbour, in the arithmetic of sizes."""
    return (n + n // 2 % 2) // 2


def _cut(name: str, x: Array, axes: Axes, start: Pair, size: Pair) -> Array:
    return record(_sliced, x, [*map(Offset, start)], size, axes=axes, name=name)


def _sliced(x: Value, starts: Sequence[Size], size: Sequence[Size], *, axes: Axes) -> Value:
    for axis, start, length in zip(axes.space, starts, size, strict=True):
        x = ops.slice_axis(x, axis, start, start + length)
    return x


def flip(x: ArrayLike, direction: Direction = "horizontal", *, layout: Layout = "HWC") -> Array:
    """A horizontal flip swaps left and right."""
    x, axes = images("flip", x, layout)
    one_of("flip", "direction", direction, get_args(Direction))
    flipped = {"horizontal": (axes.width,), "vertical": (axes.height,), "both": axes.space}
    return xp.copy(xp.flip(x, flipped[direction]))


def pad(
    x: ArrayLike,
    widths: int | Sequence[int] | Sequence[Sequence[int]],
    *,
    border: Border = "constant",
    fill: ArrayLike = 0,
    layout: Layout = "HWC",
) -> Array:
    """`widths` is one number, (vertical, horizontal), or ((top, bottom), (left, right))."""
    x, axes = images("pad", x, layout)
    table = sizes_on_host("pad", widths, "iu")
    if table.shape not in ((), (2,), (2, 2)) or ((table < 0) | (table > LONGEST_SIDE)).any():
        raise InputError(
            "pad: widths is one number, (vertical, horizontal) or ((top, bottom), (left, right)), "
            f"each from 0 to {LONGEST_SIDE}, not {widths!r}"
        )
    pairs = np.broadcast_to(table[:, None] if table.ndim == 1 else table, (2, 2)).tolist()
    size_of("pad", [n + sum(pair) for n, pair in zip(axes.size(x.shape), pairs, strict=True)])
    if (rule := border_of("pad", border)) is None:
        return _surround("pad", x, axes, pairs, fill)
    return record(_extended, x, pairs, axes=axes, border=rule, name="pad")


def _extended(
    x: Value, widths: Sequence[tuple[Size, Size]], *, axes: Axes, border: borders.Border
) -> Value:
    return borders.extend(x, axes.padding(x.ndim, widths), border)


def _centered(name: str, x: Array, axes: Axes, size: Pair, fill: Any) -> Array:
    spare = [outer - inner for outer, inner in zip(size, axes.size(x.shape), strict=True)]
    return _surround(name, x, axes, [(n // 2, n - n // 2) for n in spare], fill)


def _surround(name: str, x: Array, axes: Axes, widths: Sequence[Pair], fill: Any) -> Array:
    offsets = [[*map(Offset, pair)] for pair in widths]
    color = color_of(name, "fill", fill, x, axes)
    return record(_surrounded, x, color, offsets, axes=axes, name=name)


def _surrounded(
    x: Value, color: Value, widths: Sequence[tuple[Size, Size]], *, axes: Axes
) -> Value:
    def padded(x: Value, fill: Value) -> Value:
        """Unlike `ops.pad`, it does not ask for the sign of each width, and compile for that."""
        return apply(p.Pad(axes.padding(x.ndim, widths)), x, fill)

    if not color.ndim:
        return padded(x, color)
    inside = padded(ops.broadcast_to(ops.constant(True), x.shape), ops.constant(False))
    return ops.where(inside, padded(x, ops.constant(0, x.dtype)), color)


def letterbox(
    x: ArrayLike,
    size: Sequence[int],
    *,
    fill: ArrayLike = 0,
    mode: Mode = "bilinear",
    antialias: bool = False,
    layout: Layout = "HWC",
) -> Array:
    """As large as fits into `size` with the same proportions, in the middle of `fill`."""
    x, axes = images("letterbox", x, layout)
    size = size_of("letterbox", size)
    inner = _fitted(axes.size(x.shape), size)
    x = resized("letterbox", x, axes, inner, mode, align_corners=False, antialias=antialias)
    return _centered("letterbox", x, axes, size, fill)


def unletterbox(boxes: ArrayLike, size: Sequence[int], original: Sequence[int]) -> Array:
    """`boxes` in a letterbox of `size`, as boxes in the image of size `original`, cut to it."""
    boxes = corners("unletterbox", boxes)
    size, original = size_of("unletterbox", size), size_of("unletterbox", original)
    inner = _fitted(original, size)
    margins = [(outer - length) // 2 for outer, length in zip(size, inner, strict=True)]
    margin, stretch, edge = (
        xp.asarray([across, down] * 2, boxes.dtype)
        for down, across in (margins, np.divide(original, inner), original)
    )
    return xp.minimum(xp.maximum((boxes - margin) * stretch, 0), edge)


def _fitted(image: Pair, frame: Pair) -> Pair:
    scale = min(frame[0] / image[0], frame[1] / image[1])
    return max(1, round(image[0] * scale)), max(1, round(image[1] * scale))
