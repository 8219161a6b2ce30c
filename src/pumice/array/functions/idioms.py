"""NumPy's shorthands for other functions."""

import math
from collections.abc import Sequence
from typing import Any

from pumice.array.core.arguments import axis_of, integers, require_kind, shape_of
from pumice.array.core.conversion import ArrayLike, astype
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.dtypes import can_cast, result_type
from pumice.array.core.ndarray import Array
from pumice.array.functions import info, searching
from pumice.array.functions.checking import unless
from pumice.array.functions.creation import arange, asarray
from pumice.array.functions.info import ndim
from pumice.array.functions.manipulation import atleast_1d, atleast_2d, concat, flip, ravel, reshape
from pumice.array.functions.sorting import argsort, sort
from pumice.array.lazy.sizes import open_tape
from pumice.core.dtypes import INT64
from pumice.core.errors import ArgumentError, InputError, ShapeError


def array(obj: Any, dtype: Any = None, *, copy: bool | None = True, device: Any = None) -> Array:
    return asarray(obj, dtype, device=device, copy=copy)


def ascontiguousarray(x: ArrayLike, /, dtype: Any = None) -> Array:
    return reshape(ravel(x := atleast_1d(asarray(x, dtype))), x.shape)


def flipud(x: ArrayLike, /) -> Array:
    return flip(x, 0)


def fliplr(x: ArrayLike, /) -> Array:
    return flip(x, 1)


@keeps_float64
def dstack(arrays: Any, /) -> Array:
    return concat([x if x.ndim > 2 else x[..., None] for x in map(atleast_2d, arrays)], 2)


@keeps_float64
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Array:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise InputError("select: there is one choice for each condition, and at least one")
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        require_kind("select", asarray(condition).dtype, "b")
        default = searching.where(condition, choice, default)
    return asarray(default)


def _require_within(x: ArrayLike, kth: Any, axis: int | None) -> None:
    size = info.size(x, None if axis is None else axis_of("partition", axis, ndim(x)))
    if not all(-size <= k < size for k in integers("partition", kth)):
        raise InputError(f"partition: {kth} is out of bounds for a size of {size}")


def partition(x: ArrayLike, /, kth: Any, axis: int | None = -1) -> Array:
    """It sorts, which partitions at every place."""
    _require_within(x, kth, axis)
    return sort(x, axis)


def argpartition(x: ArrayLike, /, kth: Any, axis: int | None = -1) -> Array:
    _require_within(x, kth, axis)
    return argsort(x, axis)


def unravel_index(indices: ArrayLike, /, shape: Any) -> tuple[Array, ...]:
    flat, sizes = asarray(indices), shape_of("unravel_index", shape)
    require_kind("unravel_index", flat.dtype, "iu")
    shown = "the shape" if open_tape() else f"shape {sizes}"  # printing a traced size fixes it
    error = InputError(f"unravel_index: an index is out of bounds for {shown}")
    flat = astype(unless(lambda x: (x < 0) | (x >= math.prod(sizes)), flat, error), INT64)
    return tuple(flat // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes))


def _target(name: str, x: Any) -> Array:
    if not isinstance(x, Array):
        raise ArgumentError(f"{name} works in place on an Array, not a {type(x).__name__}")
    return x


@keeps_float64
def copyto(dst: Array, src: ArrayLike, /, *, where: Any = True) -> None:
    if not can_cast(result_type(dst, src), _target("copyto", dst).dtype, "same_kind"):
        raise ArgumentError(f"copyto: {result_type(dst, src)} does not fit into {dst.dtype}")
    dst[...] = src if where is True else searching.where(where, src, dst)


def fill_diagonal(x: Array, /, val: ArrayLike) -> None:
    if _target("fill_diagonal", x).ndim != 2:
        raise ShapeError(f"fill_diagonal: an array of shape {x.shape} is no matrix")
    places = arange(min(x.shape), device=x.device)
    values = ravel(asarray(val, x.dtype))
    x[places, places] = values[places % values.size]
