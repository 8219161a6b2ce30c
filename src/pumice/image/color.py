"""Colour spaces, with OpenCV's definitions and ranges. Each conversion goes through RGB."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from pumice import ops
from pumice.array.core.arguments import one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.core import dtypes
from pumice.core.dtypes import UINT8, DType
from pumice.core.errors import ArgumentError, ShapeError
from pumice.graph.value import Value
from pumice.image.images import Layout, as_pixels, images, white
from pumice.ops import elementwise, where
from pumice.ops.arithmetic import absolute, equal
from pumice.ops.complex.vjps import with_gradient_of
from pumice.ops.vision.filters import blending_dtype

Space: TypeAlias = Literal["gray", "rgb", "bgr", "rgba", "bgra", "hsv", "ycrcb", "lab"]
Planes: TypeAlias = Sequence[Value]

_ORDERS = {"gray": "y", "rgb": "rgb", "bgr": "bgr", "rgba": "rgba", "bgra": "bgra"}
"""The spaces that differ only in which channels they have."""
_LUMA = (0.299, 0.587, 0.114)  # ITU-R BT.601
_RED_GAIN, _BLUE_GAIN = 0.713, 0.564
_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_TO_RELATIVE = _TO_XYZ / _TO_XYZ.sum(1, keepdims=True)  # to the white of D65
_KNEE = 6 / 29  # where Lab's cube root turns into a line


def convert_color(x: ArrayLike, source: Space, target: Space, *, layout: Layout = "HWC") -> Array:
    """Floats run from 0 to 1. A grey result keeps an axis of one channel, if `x` has one."""
    x, axes = images("convert_color", x, layout)
    for what, space in (("source", source), ("target", target)):
        one_of("convert_color", what, space, [*_ORDERS, *_MODELS])
    if x.dtype != UINT8 and not dtypes.is_float(x.dtype):
        raise ArgumentError(f"convert_color takes uint8 or floats, not {x.dtype}")
    if axes.channels(x.shape) != (wanted := len(_ORDERS.get(source, "123"))):
        raise ShapeError(
            f"convert_color: {source} has {wanted} channels, but images of shape {x.shape}, as "
            f"{layout}, have {axes.channels(x.shape)}"
        )
    axis = axes.channel
    if axis is None and target != "gray":
        axis = axes.height if layout == "CHW" else x.ndim
        x = x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
    if axis is None or source == target:
        return x.copy()
    return record(_convert_color, x, axis=axis, source=source, target=target)


def _convert_color(x: Value, *, axis: int, source: str, target: str) -> Value:
    planes = [ops.slice_axis(x, axis, i, i + 1) for i in range(x.shape[axis])]
    named = {"a": ops.full(planes[0].shape, white(x.dtype), x.dtype)}
    if source in _MODELS:
        rgb = _MODELS[source].decode([*map(_widened, planes)], x.dtype)
        named.update(zip("rgb", (as_pixels(one, x.dtype) for one in rgb), strict=True))
    else:
        letters = "rgb" if source == "gray" else source
        named.update(zip(letters, planes * 3, strict=False))
        rgb = [_widened(named[letter]) for letter in "rgb"]
    if target in _MODELS:
        planes = [as_pixels(one, x.dtype) for one in _MODELS[target].encode(rgb, x.dtype)]
    elif target == "gray":
        planes = [as_pixels(_mixed(_LUMA, rgb), x.dtype)]
    else:
        planes = [named[letter] for letter in target]
    return ops.concat(planes, axis)


def _widened(x: Value) -> Value:
    return ops.convert(x, blending_dtype(x.dtype))


def _mixed(weights: Sequence[float], planes: Planes) -> Value:
    return planes[0] * weights[0] + planes[1] * weights[1] + planes[2] * weights[2]


def _to_hsv(rgb: Planes, dtype: DType) -> Planes:
    red, green, blue = rgb
    value = ops.maximum(ops.maximum(red, green), blue)
    least = ops.minimum(ops.minimum(red, green), blue)
    chroma = value - least
    # The hue is smooth where two channels tie for the greatest, if all its terms take the same one.
    greatest = where(equal(value, red), red, where(equal(value, green), green, blue))
    span = with_gradient_of(chroma, greatest - least)
    others = where(equal(value, green), blue - red + 2 * span, red - green + 4 * span)
    turn, circle = where(equal(value, red), green - blue, others), _circle(dtype)
    hue = turn * (circle / 6) / where(equal(span, 0), 1, span)
    hue = elementwise("round", hue) if dtype == UINT8 else hue  # so that 179.5 comes round to 0
    saturation = chroma * white(dtype) / where(equal(value, 0), 1, absolute(value))
    return where(hue < 0, hue + circle, hue), saturation, value


def _from_hsv(hsv: Planes, dtype: DType) -> Planes:
    hue, saturation, value = hsv
    sixths, chroma = hue * (6 / _circle(dtype)), value * saturation * (1 / white(dtype))

    def primary(shift: int) -> Value:
        phase = sixths + shift
        phase = phase - 6 * elementwise("floor", phase * (1 / 6))
        return value - chroma * ops.clip(ops.minimum(phase, 4 - phase), 0, 1)

    return primary(5), primary(3), primary(1)


def _circle(dtype: DType) -> int:
    return 180 if dtype == UINT8 else 360


def _to_ycrcb(rgb: Planes, dtype: DType) -> Planes:
    luma, zero = _mixed(_LUMA, rgb), _neutral(dtype)
    return luma, (rgb[0] - luma) * _RED_GAIN + zero, (rgb[2] - luma) * _BLUE_GAIN + zero


def _from_ycrcb(planes: Planes, dtype: DType) -> Planes:
    luma, zero = planes[0], _neutral(dtype)
    red, blue = (planes[1] - zero) * (1 / _RED_GAIN), (planes[2] - zero) * (1 / _BLUE_GAIN)
    return (
        luma + red,
        luma - red * (_LUMA[0] / _LUMA[1]) - blue * (_LUMA[2] / _LUMA[1]),
        luma + blue,
    )


def _neutral(dtype: DType) -> float:
    return 128 if dtype == UINT8 else 0.5


# The branch that `where` passes over is kept finite, or its gradient would be NaN.


def _to_lab(rgb: Planes, dtype: DType) -> Planes:
    def light(x: Value) -> Value:
        x = ops.clip(x * (1 / white(dtype)), 0, 1)
        return where(x > 0.04045, elementwise("power", (x + 0.055) / 1.055, 2.4), x / 12.92)

    def root(x: Value) -> Value:
        curved = elementwise("cbrt", ops.maximum(x, _KNEE**3))
        return where(x > _KNEE**3, curved, x * (1 / (3 * _KNEE**2)) + 4 / 29)

    linear = [*map(light, rgb)]
    x, y, z = (root(_mixed(row, linear)) for row in _TO_RELATIVE.tolist())
    lightness, a, b = 116 * y - 16, 500 * (x - y), 200 * (y - z)
    return (lightness * 2.55, a + 128, b + 128) if dtype == UINT8 else (lightness, a, b)


def _from_lab(lab: Planes, dtype: DType) -> Planes:
    def cube(x: Value) -> Value:
        return where(x > _KNEE, x * x * x, (x - 4 / 29) * (3 * _KNEE**2))

    def signal(x: Value) -> Value:
        curved = 1.055 * elementwise("power", ops.maximum(x, 0.0031308), 1 / 2.4) - 0.055
        return ops.clip(where(x > 0.0031308, curved, 12.92 * x), 0, 1) * white(dtype)

    lightness, a, b = (lab[0] / 2.55, lab[1] - 128, lab[2] - 128) if dtype == UINT8 else lab
    y = (lightness + 16) / 116
    relative = [cube(y + a / 500), cube(y), cube(y - b / 200)]
    return [signal(_mixed(row, relative)) for row in np.linalg.inv(_TO_RELATIVE).tolist()]


@dataclass(frozen=True)
class _Model:
    """Both take and give floats, in the ranges that images of the dtype have."""

    encode: Callable[[Planes, DType], Planes]
    decode: Callable[[Planes, DType], Planes]


_MODELS = {
    "hsv": _Model(_to_hsv, _from_hsv),
    "ycrcb": _Model(_to_ycrcb, _from_ycrcb),
    "lab": _Model(_to_lab, _from_lab),
}
