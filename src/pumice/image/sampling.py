"""Images sampled at other positions.

A position is (x, y), in pixels from the centre of the top left one.
"""

import math
from typing import Literal, TypeAlias

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.formulas import rounded
from pumice.core import sizes
from pumice.core.dtypes import FLOAT32, FLOAT64, DType
from pumice.core.errors import ShapeError
from pumice.graph.value import Value
from pumice.image.arguments import Border, border_of, color_of
from pumice.image.images import Axes, Layout, float_dtype, images, real_array, with_fixed_channels
from pumice.ops import borders
from pumice.ops.arithmetic import absolute
from pumice.ops.vision.filters import Cubic, Filter, Triangle
from pumice.ops.vision.warping import sample

Mode: TypeAlias = Literal["nearest", "bilinear", "bicubic"]

_FILTERS: dict[str, Filter | None] = {"nearest": None, "bilinear": Triangle(), "bicubic": Cubic()}


def remap(
    x: ArrayLike,
    map_x: ArrayLike,
    map_y: ArrayLike,
    *,
    mode: Mode = "bilinear",
    border: Border = "constant",
    fill: ArrayLike = 0,
    layout: Layout = "HWC",
) -> Array:
    """Each pixel comes from the position that the maps hold for it, or is `fill` if that is NaN.

    The maps are [height, width], or have the batch's axes before those.
    """
    x, axes = images("remap", x, layout)
    maps = real_array("remap", map_x, "iuf"), real_array("remap", map_y, "iuf")
    if maps[0].shape != maps[1].shape or maps[0].ndim < 2:
        raise ShapeError(
            f"remap: the maps must both be [..., height, width], not {maps[0].shape} and "
            f"{maps[1].shape}"
        )
    require_batch("remap", "maps", maps[0].shape[:-2], axes.batch(x.shape))
    columns, rows = (xp.astype(one, position_dtype(x), copy=False) for one in maps)
    return sample_at("remap", x, axes, columns, rows, mode, border, fill)


def position_dtype(x: Array) -> DType:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def require_batch(name: str, what: str, own: tuple[int, ...], batch: tuple[int, ...]) -> None:
    if own not in ((), batch):
        raise ShapeError(f"{name}: a batch of {own} {what} does not fit one of {batch} images")


def sample_at(
    name: str,
    x: Array,
    axes: Axes,
    columns: Array,
    rows: Array,
    mode: Mode,
    border: Border,
    fill: ArrayLike,
) -> Array:
    one_of(name, "mode", mode, _FILTERS)
    if mode != "nearest":
        float_dtype(name, x.dtype)
    color, rule = color_of(name, "fill", fill, x, axes), border_of(name, border)
    return record(
        _sampled, x, columns, rows, color, axes=axes, kernel=_FILTERS[mode], border=rule, name=name
    )


def _sampled(
    x: Value,
    columns: Value,
    rows: Value,
    color: Value,
    *,
    axes: Axes,
    kernel: Filter | None,
    border: borders.Border | None,
) -> Value:
    *own, height, width = columns.shape
    shape, is_last = axes.resized(x.shape, (height, width)), axes.has_channels_last
    if 0 in shape:
        return ops.full(shape, 0, x.dtype)
    x, count = with_fixed_channels(x, axes), sizes.product(axes.batch(x.shape))
    inner = x.shape[-3:] if axes.channel is not None else (1, *x.shape[-2:])
    points = [ops.reshape(one, (sizes.product(own), height, width)) for one in (rows, columns)]
    is_finite = (absolute(points[0]) < math.inf) & (absolute(points[1]) < math.inf)
    points = [ops.where(is_finite, one, 0) for one in points]
    flat = ops.reshape(x, (count, *inner))
    result = sample(flat, points, kernel, border, fill=color, channels_last=is_last)
    result = ops.where(ops.expand_dims(is_finite, [3 if is_last else 1]), result, color)
    return rounded(ops.reshape(result, shape))
