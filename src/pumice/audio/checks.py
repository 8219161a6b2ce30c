"""Checks of signals and settings. Each takes the function's name first."""

import math
import numbers
import sys
from typing import Any

import numpy as np

from pumice import array as xp
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.core.errors import ArgumentError, InputError, ShapeError


def array(name: str, what: str, given: ArrayLike) -> Array:
    try:
        return xp.asarray(given)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {what} must be an array of numbers; {error}") from None


def floats(name: str, what: str, given: ArrayLike) -> Array:
    """As float32 or float64."""
    x = array(name, what, given)
    if kind(x.dtype) != "f":
        raise ArgumentError(f"{name}: {what} must hold real floats, not {x.dtype}")
    return xp.astype(x, dtypes.working(x.dtype), copy=False)


def reals(name: str, what: str, given: ArrayLike, dtype: DType) -> Array:
    """Data from the host is converted there, since a device may lack the dtype that it had."""
    if kind(found := array(name, what, given).dtype) not in "iuf":
        raise ArgumentError(f"{name}: {what} must hold real numbers, not {found}")
    return xp.asarray(given, dtype)


def signal(name: str, given: ArrayLike) -> Array:
    y = array(name, "the signal", given)
    if kind(y.dtype) in "iu":
        raise ArgumentError(
            f"{name}: the signal must hold floats, not {y.dtype}; scale integer PCM first, "
            "as in `y.astype('float32') / 32768` for 16 bits"
        )
    if not y.ndim or not y.shape[-1]:
        raise ShapeError(f"{name}: a signal of shape {y.shape} has no samples along a last axis")
    return floats(name, "the signal", y)


def real(name: str, what: str, number: Any, least: float = -math.inf) -> float:
    if isinstance(number, np.ndarray | np.generic) and not number.ndim:
        number = number.item()
    if not isinstance(number, numbers.Real):
        raise ArgumentError(f"{name}: {what} must be a real number, got {number!r}")
    if not abs(number) <= sys.float_info.max:  # type: ignore[operator]
        raise InputError(f"{name}: {what} must be finite, got {number}")
    if number < least:
        raise InputError(f"{name}: {what} must be at least {least:g}, got {number}")
    return float(number)


def positive(name: str, what: str, number: Any) -> float:
    if (value := real(name, what, number)) <= 0:
        raise InputError(f"{name}: {what} must be positive, got {number}")
    return value


def count(name: str, what: str, number: Any, most: int = 2**31 - 1) -> int:
    """A whole float passes, since a rate or `0.025 * rate` is often one."""
    value = real(name, what, number)
    if not (value.is_integer() and 1 <= value <= most):
        raise InputError(f"{name}: {what} must be a whole number from 1 to {most}, got {number}")
    return int(value)
