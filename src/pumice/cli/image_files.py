"""Reads an image as a viewer shows it. Importing this needs Pillow."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from pumice.core.errors import InputError

_ONE_IMAGE = ("MPO", "PSD")  # their other frames are a phone's previews, and layers
_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0  # a tag of TIFF, and a value of it


def decoded(path: Path, mode: str) -> Image.Image:
    """In `mode`, from 0 to 255. For "L", 16 bits give floats."""
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is turned.
        with path.open("rb") as file, Image.open(file) as stored:
            frames = 1 if stored.format in _ONE_IMAGE else getattr(stored, "n_frames", 1)
            image = _converted(stored, mode)
    except Exception as error:  # each decoder has errors of its own
        is_unknown = isinstance(error, UnidentifiedImageError)
        reason = (
            "it is empty, or of a kind that Pillow lacks, such as HEIC" if is_unknown else error
        )
        raise InputError(
            f"{str(path)!r} is not named .npy or .npz, and is no readable image: {reason}"
        ) from None
    if frames > 1:
        warnings.warn(f"{str(path)!r} has {frames} frames, and the first is used", stacklevel=1)
    return image


def _converted(stored: Image.Image, mode: str) -> Image.Image:
    image = _upright(stored)
    if image.mode.startswith("I;16") or (image.mode == "I" and stored.format in ("PNG", "PPM")):
        return _from_16_bits(image, mode, _is_negative(stored))
    if image.mode in ("I", "F"):
        raise ValueError("its signed or 32-bit pixels have no known range")
    if image.mode in ("CMYK", "LAB"):
        image = _in_rgb(image)
    if mode != "RGBA" and image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert(mode)


def _upright(stored: Image.Image) -> Image.Image:
    stored.load()
    try:
        return ImageOps.exif_transpose(stored)
    except SyntaxError:
        raise ValueError("its EXIF data is damaged, so which way is up is not known") from None


def _is_negative(stored: Image.Image) -> bool:
    return stored.format == "TIFF" and stored.getexif().get(_PHOTOMETRIC) == _WHITE_IS_ZERO


def _from_16_bits(image: Image.Image, mode: str, is_negative: bool) -> Image.Image:
    """Pillow would clip them to 255, and turns a negative round only at 8 bits."""
    levels = np.asarray(image)
    grey = (65535 - levels if is_negative else levels) / 257
    is_clear = levels == image.info.get("transparency", -1)
    if mode == "RGBA":
        pixels = np.dstack([grey, np.where(is_clear, 0, 255)])
    else:
        pixels = np.where(is_clear, 255, grey)
    if mode == "L":
        return Image.fromarray(pixels.astype(np.float32))
    return Image.fromarray(np.rint(pixels).astype(np.uint8)).convert(mode)


def _in_rgb(image: Image.Image) -> Image.Image:
    """Amounts of ink stand for a colour only through the profile of their press."""
    if image.mode != "CMYK" or not (profile := image.info.get("icc_profile")):
        return image.convert("RGB")
    screen = ImageCms.createProfile("sRGB")
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), screen, "CMYK", "RGB").apply(image)
    except ImageCms.PyCMSError:
        raise ValueError("its colour profile is damaged, or is not one for CMYK") from None
