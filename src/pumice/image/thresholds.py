"""Fixed, Otsu and adaptive thresholds, applied to each channel."""

import math
from typing import Literal, TypeAlias, get_args

from pumice import ops
from pumice.array.core.arguments import common_shape, one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, INT32, UINT8
from pumice.core.errors import ShapeError
from pumice.graph.value import Value
from pumice.image.arguments import (
    Window,
    by_channel,
    color_of,
    numbers_of,
    odd_window,
    real,
    scalar,
)
from pumice.image.filters import averaged, blurred
from pumice.image.images import Axes, Layout, as_pixels, float_dtype, images, white
from pumice.image.neighborhoods import LONGEST_LINE
from pumice.ops.arithmetic import absolute
from pumice.ops.indexing import scatter
from pumice.ops.scan import scan
from pumice.ops.vision.filters import blending_dtype

Mode: TypeAlias = Literal["binary", "truncate", "to_zero"]
Method: TypeAlias = Literal["mean", "gaussian"]

_BINS = 256


def threshold(
    x: ArrayLike,
    level: ArrayLike,
    *,
    mode: Mode = "binary",
    invert: bool = False,
    value: ArrayLike | None = None,
    layout: Layout = "HWC",
) -> Array:
    """Picks the pixels above `level`, or with `invert` the others.

    `level` is one number, one for each channel, or an array that broadcasts to `x`.
    "binary" makes those `value`, by default white, and the rest 0. "truncate" makes them `level`,
    and "to_zero" keeps only them.
    """
    x, axes = images("threshold", x, layout)
    one_of("threshold", "mode", mode, get_args(Mode))
    levels = numbers_of("threshold", "level", level, float_dtype("threshold", x.dtype))
    if levels.ndim == 1:
        levels = by_channel("threshold", "level", levels, x.shape, axes)
    if common_shape("threshold", x.shape, levels.shape) != x.shape:
        raise ShapeError(f"threshold: levels of shape {levels.shape} do not fit {x.shape}")
    color = color_of("threshold", "value", white(x.dtype) if value is None else value, x, axes)
    return record(_threshold, x, levels, color, mode=mode, invert=bool(invert))


def _threshold(x: Value, level: Value, color: Value, *, mode: Mode, invert: bool) -> Value:
    is_above = ops.convert(x, level.dtype) > level
    is_picked = ~is_above if invert else is_above
    if mode == "truncate":
        level = level if dtypes.is_float(x.dtype) else ops.elementwise("floor", level)
        return ops.where(is_picked, as_pixels(level, x.dtype), x)
    return ops.where(is_picked, color if mode == "binary" else x, 0)


def adaptive_threshold(
    x: ArrayLike,
    size: Window,
    offset: float = 0,
    *,
    method: Method = "mean",
    invert: bool = False,
    value: ArrayLike | None = None,
    layout: Layout = "HWC",
) -> Array:
    """A binary `threshold`, whose level is the mean of the window around a pixel, less `offset`."""
    name = "adaptive_threshold"
    x, axes = images(name, x, layout)
    one_of(name, "method", method, get_args(Method))
    window, work = odd_window(name, size, LONGEST_LINE), float_dtype(name, x.dtype)
    color = color_of(name, "value", white(x.dtype) if value is None else value, x, axes)
    if method == "mean":
        local = averaged(name, x, axes, window, "edge")
    else:
        sigmas = [0.15 * side + 0.35 for side in window]  # as OpenCV derives them
        local = blurred(name, x, axes, sigmas, window, "edge")
    levels = local.astype(work) - scalar(real(name, "offset", offset), work)
    return record(_threshold, x, levels, color, mode="binary", invert=bool(invert), name=name)


def otsu_level(x: ArrayLike, *, layout: Layout = "HWC") -> Array:
    """The level for `threshold` that parts each channel best, as images of one pixel.

    It is the greatest pixel of the darker part. Other dtypes than uint8 are counted in 256 bins
    between the least and the greatest finite pixel.
    """
    x, axes = images("otsu_level", x, layout)
    float_dtype("otsu_level", x.dtype)
    return record(_otsu_level, x, axes=axes)


def _otsu_level(x: Value, *, axes: Axes) -> Value:
    shape = axes.resized(x.shape, (1, 1))
    if x.is_empty:
        return ops.full(shape, 0, x.dtype)
    bins, count = _bins(x, axes), sizes.product(shape)
    rows = ops.reshape(ops.arange(count), shape)
    empty, one = ops.full((count, _BINS), 0, INT32), ops.constant(1, INT32)
    histograms = scatter(empty, [rows, bins], one, function="add", mask=bins < _BINS)
    is_dark = bins <= ops.reshape(_best_cut(histograms), shape)
    return ops.reduce("maximum", ops.where(is_dark, x, dtypes.limits(x.dtype)[0]), axes.space)


def _bins(x: Value, axes: Axes) -> Value:
    """A pixel that is not finite lies beyond the last."""
    if x.dtype == UINT8:
        return ops.cast(x, INT32)
    x = ops.convert(x, blending_dtype(x.dtype)) * 0.5  # so that no range overflows
    is_finite = absolute(x) < math.inf
    least = ops.reduce("minimum", ops.where(is_finite, x, math.inf), axes.space)
    span = ops.reduce("maximum", ops.where(is_finite, x, -math.inf), axes.space) - least
    scaled = ops.minimum((x - least) / ops.where(span > 0, span, 1) * _BINS, _BINS - 1)
    return ops.convert(ops.where(is_finite, scaled, _BINS), INT32)


def _best_cut(histograms: Value) -> Value:
    """The first bin after which a cut gives the greatest variance between the two parts."""
    counts, levels = ops.convert(histograms, FLOAT32), ops.arange(_BINS, FLOAT32)
    below, total = scan("add", histograms, 1), ops.reduce("add", histograms, [1])
    mean = ops.reduce("add", counts * levels, [1]) / ops.convert(total, FLOAT32)
    moment = scan("add", counts * (levels - mean), 1)
    weight = ops.convert(below, FLOAT32) * ops.convert(total - below, FLOAT32)
    return ops.cast(ops.argmax(ops.where(weight > 0, moment * moment / weight, 0), 1), INT32)
