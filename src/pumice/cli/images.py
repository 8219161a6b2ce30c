"""Fits an image to a model's input."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError, UnsupportedError
from pumice.execution import Parameter

if TYPE_CHECKING:
    from PIL.Image import Image

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Layout(StrEnum):
    chw = "chw"
    hwc = "hwc"


@dataclass(frozen=True)
class Fitting:
    """The input becomes `(pixel * scale - mean) / deviation`, with pixels from 0 to 255."""

    scale: tuple[float, ...] | None = None
    mean: tuple[float, ...] = (0,)
    deviation: tuple[float, ...] = (1,)
    layout: Layout | None = None
    size: tuple[int, int] | None = None
    """Height and width."""
    crop: bool = False


def read_image(path: Path, parameter: Parameter, fitting: Fitting) -> NDArray:
    axes, declared = _axes(path, parameter, fitting.layout)
    fixed = {axis: size for axis, size in zip(axes, declared, strict=True) if isinstance(size, int)}
    channels = fixed.get("c", 3 if "c" in axes else 1)
    if channels not in _MODES or fixed.get("n", 1) != 1:
        raise InputError(f"input {parameter.name!r} is {parameter}, which one image cannot fill")
    image = _open(path, _MODES[channels])
    height, width = fitting.size or (fixed.get("h", image.height), fixed.get("w", image.width))
    if (fixed.get("h", height), fixed.get("w", width)) != (height, width):
        raise InputError(
            f"--resize {height}x{width} does not fit input {parameter.name!r}, {parameter}"
        )
    pixels = _resized(image, (width, height), fitting.crop).reshape(height, width, channels)

    is_float = dtypes.is_float(parameter.dtype)
    scale = fitting.scale or (1 / 255 if is_float else 1,)
    settings = {"scale": scale, "mean": fitting.mean, "deviation": fitting.deviation}
    for name, numbers in settings.items():
        if len(numbers) not in (1, channels):
            raise InputError(f"--{name} has {len(numbers)} numbers, for {channels} channels")
    values = (pixels * np.array(scale) - fitting.mean) / fitting.deviation
    if not is_float:
        values, (least, greatest) = np.rint(values), dtypes.limits(parameter.dtype)
        if values.min() < least or values.max() > greatest:
            raise InputError(f"the image's values do not fit {parameter.dtype}: set --mean")
    order = [axis for axis in "nc" if axis not in axes] + list(axes)
    arranged = values[None].transpose(["nhwc".index(axis) for axis in order])
    return np.asarray(arranged.reshape(arranged.shape[-len(axes) :]), parameter.dtype)


def _axes(
    path: Path, parameter: Parameter, layout: Layout | None
) -> tuple[str, tuple[int | str | None, ...]]:
    """A letter for each axis of the input, and the sizes that the model declares for them."""
    shape = (None,) * 4 if parameter.shape is None else parameter.shape
    if len(shape) == 2 and all(isinstance(size, int) and size > 1 for size in shape):
        return "hw", shape
    if len(shape) not in (3, 4) or 0 in shape:
        raise InputError(
            f"input {parameter.name!r} is {parameter}, which is no image: "
            f"it takes a .npy or .npz file, not {str(path)!r}"
        )
    if layout is None:
        first, last = shape[-3] in _MODES, shape[-1] in _MODES
        if first == last:
            raise InputError(
                f"input {parameter.name!r} is {parameter}: "
                "say where its channels are, with --layout chw or --layout hwc"
            )
        layout = Layout.hwc if last else Layout.chw
    return f"n{layout}"[-len(shape) :], shape


def _resized(image: "Image", size: tuple[int, int], crop: bool) -> NDArray:
    from PIL import Image, ImageOps

    method = Image.Resampling.BILINEAR
    return np.asarray(ImageOps.fit(image, size, method) if crop else image.resize(size, method))


def _open(path: Path, mode: str) -> "Image":
    try:
        from pumice.cli.image_files import decoded
    except ImportError:
        raise UnsupportedError(
            f"reading {str(path)!r} as an image needs `pip install pillow`"
        ) from None
    return decoded(path, mode)
