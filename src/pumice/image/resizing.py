"""Images at another size."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

from pumice.array.core.arguments import one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.formulas import rounded
from pumice.core.errors import ArgumentError, InputError
from pumice.core.sizes import Size
from pumice.graph.value import Value
from pumice.image.arguments import LONGEST_SIDE, Pair, bounded, positive_pair, size_of
from pumice.image.images import (
    Axes,
    Layout,
    evident_width,
    float_dtype,
    images,
    vectorized,
    with_fixed_channels,
)
from pumice.ops.vision import resizing
from pumice.ops.vision.filters import Cubic, Triangle
from pumice.ops.vision.resizing import Alignment, Resampling, Scale

Mode: TypeAlias = Literal["nearest", "bilinear", "bicubic", "area"]

_MOST_WHOLE_FACTOR = 8  # each is compiled in


def resize(
    x: ArrayLike,
    size: Sequence[int] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    shorter: int | None = None,
    mode: Mode = "bilinear",
    align_corners: bool = False,
    antialias: bool = False,
    layout: Layout = "HWC",
) -> Array:
    """To `size`, by `scale`, or so that the shorter side has the length `shorter`.

    `antialias` makes "bilinear" and "bicubic" the filters of Pillow, which widen as they shrink.
    """
    x, axes = images("resize", x, layout)
    if sum(given is not None for given in (size, scale, shorter)) != 1:
        raise ArgumentError("resize: give exactly one of size, scale and shorter")
    old = axes.size(x.shape)
    if scale is not None:
        size = _scaled("resize", old, scale)
    elif shorter is not None:
        side = bounded("resize", "shorter", shorter, 1, LONGEST_SIDE)
        size = tuple(length * side // min(old) for length in old)
    return resized("resize", x, axes, size_of("resize", size), mode, align_corners, antialias)


def upsample(
    x: ArrayLike,
    scale: float | Sequence[float] = 2,
    *,
    mode: Mode = "bilinear",
    align_corners: bool = False,
    layout: Layout = "HWC",
) -> Array:
    """`resize(x, scale=scale)`."""
    x, axes = images("upsample", x, layout)
    size = _scaled("upsample", axes.size(x.shape), scale)
    return resized("upsample", x, axes, size, mode, align_corners, antialias=False)


def _scaled(name: str, size: Pair, scale: float | Sequence[float]) -> Pair:
    # With a whole factor as an int, a traced size stays open.
    down, across = (x if x % 1 else int(x) for x in positive_pair(name, "scale", scale))
    height, width = size[0] * down, size[1] * across
    if height > LONGEST_SIDE or width > LONGEST_SIDE:
        raise InputError(f"{name}: a scale of {scale} makes a side longer than {LONGEST_SIDE}")
    return size_of(name, (max(1, round(height)), max(1, round(width))))


def resized(
    name: str, x: Array, axes: Axes, size: Pair, mode: Mode, align_corners: bool, antialias: bool
) -> Array:
    one_of(name, "mode", mode, get_args(Mode))
    if mode != "nearest":
        float_dtype(name, x.dtype)
    if antialias and mode == "nearest":
        raise InputError(f"{name}: mode 'nearest' cannot antialias")
    if align_corners and (antialias or mode == "area"):
        raise InputError(f"{name}: align_corners goes with neither antialias nor mode 'area'")
    height, width = axes.size(x.shape)
    factor = size[0] // height
    is_whole = size == (factor * height, factor * width) and factor <= _MOST_WHOLE_FACTOR
    if is_whole and mode in ("nearest", "bilinear") and not align_corners:
        return record(_enlarged, x, axes=axes, factor=factor, mode=mode, name=name)
    alignment = "corners" if align_corners else "edges"
    options: dict[str, Any] = {"mode": mode, "alignment": alignment, "antialias": bool(antialias)}
    return record(_resized, x, size, axes=axes, name=name, **options)


def _enlarged(x: Value, *, axes: Axes, factor: int, mode: Mode) -> Value:
    x = vectorized(x, axes)
    plan = {axis: Resampling(x.shape[axis] * factor, Scale(factor, 1)) for axis in axes.space}
    return _resampled(x, plan, mode, antialias=False)


def _resized(
    x: Value,
    size: tuple[Size, Size],
    *,
    axes: Axes,
    mode: Mode,
    alignment: Alignment,
    antialias: bool,
) -> Value:
    x = with_fixed_channels(x, axes)
    lengths = {axes.height: size[0], axes.width: evident_width(size[1])}
    plan = {axis: Resampling(n, Scale(n, x.shape[axis]), alignment) for axis, n in lengths.items()}
    return _resampled(x, plan, mode, antialias)


def _resampled(x: Value, plan: dict[int, Resampling], mode: Mode, antialias: bool) -> Value:
    if mode == "nearest":
        return resizing.resize_nearest(x, plan, "half_up")
    if mode == "area":
        return rounded(resizing.resize_area(x, {axis: how.length for axis, how in plan.items()}))
    kernel = Triangle() if mode == "bilinear" else Cubic(-0.5 if antialias else -0.75)
    return rounded(resizing.resize(x, plan, kernel, antialias=antialias, exclude_outside=antialias))
