"""Checks of the arguments that image functions share. Each takes the function's name first."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from pumice import array as xp
from pumice.array.core import conversion
from pumice.array.core.arguments import integer, integers, one_of, require_kind
from pumice.array.core.dtypes import checked
from pumice.array.core.ndarray import Array
from pumice.array.functions.checking import on_host
from pumice.array.lazy.tape import Dims
from pumice.core import dtypes
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.image.images import Axes, float_dtype
from pumice.ops import borders

Border: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
Pair: TypeAlias = tuple[int, int]
Window: TypeAlias = int | Sequence[int]

LONGEST_SIDE = 2**24  # float32 tells no more positions apart
_MOST_PIXELS = 2**31


def border_of(name: str, border: Border) -> borders.Border | None:
    """None stands for a constant."""
    one_of(name, "border", border, ("constant", "edge", "reflect", "symmetric", "wrap"))
    return None if border == "constant" else border


def bounded(name: str, what: str, given: Any, least: int, most: int) -> int:
    if not least <= (number := integer(name, given)) <= most:
        raise InputError(f"{name}: {what} is from {least} to {most}, not {number}")
    return number


def pair_of(name: str, what: str, given: Any, most: int) -> Pair:
    """Down and across. One integer stands for both."""
    found = integers(name, given)
    if len(found) not in (1, 2) or not all(1 <= x <= most for x in found):
        raise InputError(f"{name}: {what} is one or two integers from 1 to {most}, not {given!r}")
    return found[0], found[-1]


def size_of(name: str, size: Any) -> Pair:
    """Libraries differ on what a single number means, so it is refused."""
    found = integers(name, size)
    if len(found) != 2 or not all(1 <= side <= LONGEST_SIDE for side in found):
        raise ShapeError(
            f"{name}: a size is (height, width), each from 1 to {LONGEST_SIDE}, not {size!r}"
        )
    if found[0] * found[1] > _MOST_PIXELS:
        raise ShapeError(f"{name}: an image of size {found} would have over 2^31 pixels")
    return found[0], found[1]


def odd_window(name: str, size: Window, most: int) -> Pair:
    window = pair_of(name, "size", size, most)
    if not all(side % 2 for side in window):
        raise InputError(f"{name}: size must be odd, not {size!r}")
    return window


def real(name: str, what: str, given: Any, least: float = -math.inf) -> float:
    """A finite number. One that `jit` lets vary stays so."""
    if not isinstance(given, numbers.Real):
        raise ArgumentError(f"{name}: {what} must be a number, not a {type(given).__name__}")
    number: Any = given.item() if isinstance(given, np.generic) else given
    if not abs(number) <= sys.float_info.max:
        raise InputError(f"{name}: {what} must be finite, not {number}")
    if number < least:
        raise InputError(f"{name}: {what} must be at least {least}, not {number}")
    return number if isinstance(number, float) else float(number)


def positive(name: str, what: str, given: Any) -> float:
    if (number := real(name, what, given)) <= 0:
        raise InputError(f"{name}: {what} must be positive, not {number}")
    return number


def positive_pair(name: str, what: str, given: Any) -> tuple[float, float]:
    """Down and across. One number stands for both."""
    pair = given if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise InputError(f"{name}: {what} is one number or two, not {given!r}")
    return positive(name, what, pair[0]), positive(name, what, pair[1])


def scalar(number: float, dtype: DType) -> Array:
    """It is data, so another one compiles nothing."""
    return Array(conversion.number(number, dtype))


def result_dtype(name: str, dtype: Any, default: DType) -> DType:
    try:
        chosen = default if dtype is None else checked(dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    float_dtype(name, chosen)
    return chosen


def finite_numbers(name: str, what: str, given: Any) -> NDArray:
    """As float64, on the host."""
    found = on_host(name, given, "biuf").astype(np.float64)
    if not np.isfinite(found).all():
        raise InputError(f"{name}: {what} must be finite")
    return found


def numbers_of(name: str, what: str, given: Any, dtype: DType) -> Array:
    """Numbers from the host must be finite. A Pumice array is not read, so it is not checked."""
    if isinstance(given, float):
        return scalar(real(name, what, given), dtype)
    if isinstance(given, Array):
        require_kind(name, given.dtype, "biuf")
        return xp.astype(given, dtype, copy=False)
    return xp.asarray(finite_numbers(name, what, given), dtype)


def by_channel(name: str, what: str, values: Array, shape: Dims, axes: Axes) -> Array:
    """One value, or one for each channel, shaped to broadcast to images of `shape`."""
    channels = axes.channels(shape)
    if values.shape not in ((), (1,), (channels,)):
        raise ShapeError(
            f"{name}: {what} of shape {values.shape} is neither one number nor one for each of "
            f"{channels} channels"
        )
    if values.size == 1 or axes.has_channels_last:
        return values
    return xp.reshape(values, (channels, 1, 1))


def color_of(name: str, what: str, given: Any, x: Array, axes: Axes) -> Array:
    """A pixel of the dtype of `x`."""
    if isinstance(given, float) and dtypes.is_float(x.dtype):
        return scalar(given, x.dtype)
    if not isinstance(given, Array):
        given = on_host(name, given)
        least, most = dtypes.limits(x.dtype)
        fits = (given == np.floor(given)) & (least <= given) & (given <= most)
        if not dtypes.is_float(x.dtype) and not fits.all():
            raise InputError(f"{name}: an image of {x.dtype} cannot hold the {what} {given}")
    return by_channel(name, what, xp.asarray(given, x.dtype), x.shape, axes)
