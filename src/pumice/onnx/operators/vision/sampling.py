"""Operators that resample images."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from pumice import ops
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_floats, host_sizes
from pumice.graph.value import at_hand
from pumice.onnx.attributes import choice
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.borders import Border
from pumice.ops.vision import resizing, warping
from pumice.ops.vision.filters import Cubic, Filter, Triangle
from pumice.ops.vision.resizing import Alignment, Crop, Resampling, Rounding, Scale

_ALIGNMENTS: dict[str, Alignment] = {
    "half_pixel": "edges",
    "pytorch_half_pixel": "edges",
    "half_pixel_symmetric": "middles",
    "align_corners": "corners",
    "asymmetric": "starts",
    "tf_half_pixel_for_nn": "edge_to_start",
    "tf_crop_and_resize": "corners",  # when the region is the whole axis
}
_ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
    "floor": "floor",
    "ceil": "ceil",
}


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """In opset 11 `roi` and `scales` cannot be left out, so an empty tensor stands for none."""
    roi, scales, sizes = (None if v is None or v.is_empty else v for v in (roi, scales, sizes))
    axes = [ops.normalize_axis(axis, x.ndim) for axis in axes or range(x.ndim)]
    ops.normalize_axes(axes, x.ndim)  # refuses an axis that is named twice
    old = [x.shape[axis] for axis in axes]
    if scales is not None and sizes is None:
        targets = _by_scales(old, host_floats(scales))
    elif sizes is not None and scales is None:
        targets = _by_sizes(old, host_sizes(sizes), keep_aspect_ratio_policy)
    else:
        raise ModelError("exactly one of scales and sizes must be given")

    transformation = coordinate_transformation_mode
    alignment = choice("coordinate_transformation_mode", transformation, _ALIGNMENTS)
    plan = {}
    for number, (axis, (length, scale)) in enumerate(zip(axes, targets, strict=True)):
        placement: Alignment | Crop = alignment
        if transformation == "pytorch_half_pixel" and length == 1:
            placement = "starts"
        elif transformation == "tf_crop_and_resize" and x.shape[axis] != 1:
            placement = _crop(roi, number, len(axes), length)
        elif transformation == "tf_half_pixel_for_nn" and scale.new == scale.old:
            continue  # the batch and the channels must not move by half an element
        plan[axis] = Resampling(length, scale, placement)

    kernels: dict[str, Filter | None]
    kernels = {"nearest": None, "linear": Triangle(), "cubic": Cubic(cubic_coeff_a)}
    if (kernel := choice("mode", mode, kernels)) is None:
        rounding = choice("nearest_mode", nearest_mode, _ROUNDINGS)
        return resizing.resize_nearest(x, plan, rounding, extrapolation_value)
    return resizing.resize(
        x,
        plan,
        kernel,
        antialias=bool(antialias),
        exclude_outside=bool(exclude_outside),
        fill=extrapolation_value,
    )


@operator("Resize", since=10, until=10)
@operator("Upsample", since=9)
def resize_from_starts(x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    return upsample(x, scales=host_floats(scales), mode=mode)


@operator("Upsample", until=8)
def upsample(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    """These opsets do not say where samples lie, or how they round. This is onnxruntime's way."""
    targets = enumerate(_by_scales(x.shape, scales))
    plan = {axis: Resampling(length, scale, "starts") for axis, (length, scale) in targets}
    if kernel := choice("mode", mode, {"nearest": None, "linear": Triangle()}):
        return resizing.resize(x, plan, kernel)
    for axis, how in plan.items():
        x = resizing.resize_nearest(x, {axis: how}, "ceil" if scales[axis] < 1 else "floor")
    return x


def _crop(roi: Value | None, number: int, count: int, length: Size) -> Alignment | Crop:
    if roi is None or roi.shape != (2 * count,):
        raise ModelError(f"tf_crop_and_resize needs a roi of {2 * count} numbers")
    known = at_hand(roi)
    if known is not None and known[number::count].tolist() == [0, 1] and length != 1:
        return "corners"
    start, end = (ops.slice_axis(roi, 0, i, i + 1) for i in (number, number + count))
    return Crop(ops.reshape(start, ()), ops.reshape(end, ()))


def _by_sizes(old: Sequence[Size], new: Sequence[Size], policy: str) -> list[tuple[Size, Scale]]:
    if len(old) != len(new) or any(size < 0 for size in new):
        raise ShapeError(f"cannot resize {describe(old)} to {describe(new)}")
    scales = [Scale(*pair) for pair in zip(new, old, strict=True)]
    policies = {"stretch": 0, "not_larger": -1, "not_smaller": 1}
    if not (sign := choice("keep_aspect_ratio_policy", policy, policies)):
        return list(zip(new, scales, strict=True))
    if 0 in old:
        raise ShapeError(f"{describe(old)} has no aspect ratio")
    best = scales[0]
    for scale in scales[1:]:
        if sign * (scale.new * best.old - best.new * scale.old) > 0:
            best = scale
    return [
        (length if scale is best else (2 * size * best.new + best.old) // (2 * best.old), best)
        for size, length, scale in zip(old, new, scales, strict=True)
    ]


def _by_scales(old: Sequence[Size], scales: Sequence[float]) -> list[tuple[Size, Scale]]:
    if len(old) != len(scales) or not all(0 < scale < math.inf for scale in scales):
        raise ShapeError(f"cannot resize {describe(old)} by the scales {list(scales)}")
    meant = [_meant(scale) for scale in scales]
    return [
        (_scaled(size, scale, fraction), Scale(fraction.numerator, fraction.denominator))
        for size, scale, fraction in zip(old, scales, meant, strict=True)
    ]


def _meant(scale: float) -> Fraction:
    """A simple fraction that rounds to this float32, such as 1/3 or 3/5."""
    limit = 1
    while np.float32(float(near := Fraction(scale).limit_denominator(limit))) != np.float32(scale):
        limit *= 2
    return near


def _scaled(size: Size, scale: float, meant: Fraction) -> Size:
    """The floor of the float32 product, as in onnxruntime: 10 * 0.7 is 7, but 30 * 2.1 is 62.

    It stays symbolic wherever that product's rounding provably agrees with `meant`.
    """
    if scale == 1:
        return size
    length = size * meant.numerator // meant.denominator
    numerator, denominator = scale.as_integer_ratio()
    # A float32 product that is below a whole number by 2^-25 of it, or less, rounds up to it.
    # One that is below it by over 2^-24 does not.
    if size * meant.numerator < 2**31 and size <= 2**24 and length < 2**24:
        reaches = size * numerator * 2**25 >= length * denominator * (2**25 - 1)
        if reaches and size * numerator * 2**24 < (length + 1) * denominator * (2**24 - 1):
            return length
    with np.errstate(over="ignore"):
        return int(np.float32(int(size)) * np.float32(scale))


@operator("GridSample", since=16)
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Value:
    """Before opset 20, the modes were called bilinear and bicubic."""
    kernels: dict[str, Filter | None] = {"nearest": None, "linear": Triangle(), "cubic": Cubic()}
    borders: dict[str, Border | None] = {
        "zeros": None,
        "border": "edge",
        "reflection": "reflect" if align_corners else "symmetric",
    }
    kernel = choice("mode", mode.removeprefix("bi"), kernels)
    border = choice("padding_mode", padding_mode, borders)
    return warping.grid_sample(x, grid, kernel, border, align_corners=bool(align_corners))


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    batch, _, *space = shape = host_sizes(size)
    if theta.shape[:1] != (batch,):
        raise ShapeError(f"{describe(theta.shape)} cannot transform a batch of {describe(shape)}")
    return warping.affine_grid(theta, space, align_corners=bool(align_corners))
