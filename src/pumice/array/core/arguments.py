"""Checks of the arguments that many functions share. Each takes the function's name first."""

import math
import operator
from collections.abc import Collection
from typing import Any

from pumice.array.core.dtypes import kind
from pumice.array.lazy.tape import Dims
from pumice.core.dtypes import DType
from pumice.core.errors import ArgumentError, AxisError, InputError, ShapeError, TracingError

MOST_AXES = 31  # and one for the parts of complex numbers
_MOST_ELEMENTS = 2**47


def integer(name: str, number: Any) -> int:
    try:
        return int(operator.index(number))
    except TracingError:
        raise
    except TypeError:
        raise ArgumentError(f"{name}: expected an integer, got {number!r}") from None


def size_of(name: str, number: Any) -> int:
    """As `integer`, but it does not fix a traced size."""
    return number if number.__class__ is int else integer(name, number)


def integers(name: str, numbers: Any) -> Dims:
    """One, or several. A traced size stays one."""
    if hasattr(numbers, "__iter__") and getattr(numbers, "ndim", 1) > 0:
        return tuple([x if x.__class__ is int else integer(name, x) for x in numbers])
    return (size_of(name, numbers),)


def one_of(name: str, what: str, given: Any, options: Collection[str | None]) -> None:
    if not isinstance(given, str | None) or given not in options:
        listed = ", ".join(map(repr, options))
        raise InputError(f"{name}: {what} is one of {listed}, not {given!r}")


def shape_of(name: str, shape: Any) -> Dims:
    sizes = integers(name, shape)
    if any(size < 0 for size in sizes):
        raise ShapeError(f"{name}: a shape cannot be negative, got {sizes}")
    if len(sizes) > MOST_AXES:
        raise ShapeError(f"{name}: an array may have {MOST_AXES} axes, not {len(sizes)}")
    if math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
        raise ShapeError(f"{name}: an array of shape {sizes} is too large")
    return sizes


def axis_of(name: str, axis: Any, rank: int) -> int:
    axis = axis if type(axis) is int else integer(name, axis)
    if not -rank <= axis < rank:
        raise AxisError(f"{name}: axis {axis} is out of bounds for an array of dimension {rank}")
    return int(axis % rank)


def axes_of(name: str, axes: Any, rank: int) -> Dims:
    """In the given order. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    if type(axes) is int:
        return (axis_of(name, axes, rank),)
    found = tuple([axis_of(name, axis, rank) for axis in integers(name, axes)])
    if len(set(found)) < len(found):
        raise ShapeError(f"{name}: {axes} names one axis twice")
    return found


def require_kind(name: str, dtype: DType, kinds: str) -> None:
    if kind(dtype) not in kinds:
        raise ArgumentError(f"{name} is not defined for {dtype}")


def common_shape(name: str, *shapes: Dims) -> Dims:
    """What they broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"{name}: shapes {listed} cannot be broadcast together")
    return tuple(result)
