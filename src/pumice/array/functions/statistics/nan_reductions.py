"""Reductions that pass over NaN. Where NumPy warns of a slice that is all NaN, these do not."""

import math
from typing import Any

from pumice.array.core.arguments import axes_of, axis_of, require_kind
from pumice.array.core.conversion import ArrayLike, array_beside, astype, gives_scalar
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.dtypes import checked, inexact, kind
from pumice.array.core.ndarray import Array
from pumice.array.functions import reductions
from pumice.array.functions.checking import unless
from pumice.array.functions.creation import asarray
from pumice.array.functions.elementwise import isnan, sqrt
from pumice.array.functions.info import ndim
from pumice.array.functions.reductions import count_of, cumprod, cumsum, prod
from pumice.array.functions.searching import argmax, argmin, where
from pumice.array.lazy.tape import Dims
from pumice.core import dtypes
from pumice.core.dtypes import INT32, INT64, DType
from pumice.core.errors import InputError, ShapeError


def _filled(x: ArrayLike, fill: float) -> Array:
    x = asarray(x)
    return where(isnan(x), fill, x) if kind(x.dtype) in "fc" else x


@keeps_float64
def nansum(
    x: ArrayLike, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Array:
    return reductions.sum(_filled(x, 0), axes_of("nansum", axis, ndim(x)), dtype, keepdims=keepdims)


@keeps_float64
def nanprod(
    x: ArrayLike, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Array:
    return prod(_filled(x, 1), axes_of("nanprod", axis, ndim(x)), dtype, keepdims=keepdims)


def _running_axis(name: str, x: ArrayLike, axis: int | None) -> int | None:
    return None if axis is None else axis_of(name, axis, max(ndim(x), 1))


@keeps_float64
def nancumsum(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    return cumsum(_filled(x, 0), _running_axis("nancumsum", x, axis), dtype)


@keeps_float64
def nancumprod(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    return cumprod(_filled(x, 1), _running_axis("nancumprod", x, axis), dtype)


def _for_mean(name: str, x: ArrayLike, axis: Any, dtype: Any) -> tuple[Array, Dims, DType]:
    """In the dtype of the arithmetic, the axes, and the dtype of the result."""
    x = array_beside(x, dtype)
    dtype = inexact(x.dtype) if dtype is None else checked(dtype, x)
    require_kind(name, dtype, "fc")
    return astype(x, dtypes.working(dtype), copy=False), axes_of(name, axis, x.ndim), dtype


def _count(x: Array, axes: Dims, keepdims: bool) -> Array:
    count = reductions.sum(~isnan(x), axes, INT32 if x.size < 2**31 else INT64, keepdims=keepdims)
    return astype(count, x.real.dtype)


def _mean(x: Array, axes: Dims, keepdims: bool) -> Array:
    return nansum(x, axes, keepdims=keepdims) / _count(x, axes, keepdims)


def nanmean(
    x: ArrayLike, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Array:
    x, axes, dtype = _for_mean("nanmean", x, axis, dtype)
    return astype(_mean(x, axes, keepdims), dtype, copy=False)


def _variance(
    name: str, x: ArrayLike, axis: Any, dtype: Any, correction: Any, ddof: Any, keepdims: bool
) -> tuple[Array, DType]:
    if correction and ddof:
        raise InputError(f"{name}: `correction` and `ddof` are the same; give one")
    x, axes, dtype = _for_mean(name, x, axis, dtype)
    d = where(isnan(x), 0, x - _mean(x, axes, True))
    squares = d.real * d.real + d.imag * d.imag if d.dtype.kind == "c" else d * d
    freedom = _count(x, axes, keepdims) - asarray(correction or ddof, squares.dtype)
    result = where(
        freedom > 0, reductions.sum(squares, axes, keepdims=keepdims) / freedom, math.nan
    )
    return result, result.dtype if dtype.kind == "c" else dtype


@gives_scalar
def nanvar(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: float = 0.0,
    ddof: float = 0.0,
    keepdims: bool = False,
) -> Array:
    return astype(*_variance("nanvar", x, axis, dtype, correction, ddof, keepdims), copy=False)


def nanstd(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: float = 0.0,
    ddof: float = 0.0,
    keepdims: bool = False,
) -> Array:
    variance, dtype = _variance("nanstd", x, axis, dtype, correction, ddof, keepdims)
    return astype(sqrt(variance), dtype, copy=False)


def _is_all_nan(name: str, x: Array, axis: Any, keepdims: bool) -> Array:
    require_kind(name, x.dtype, "biuf")
    if not count_of(x, axes_of(name, axis, x.ndim)):
        raise ShapeError(f"{name}: an array of shape {x.shape} has none over no elements")
    return reductions.all(isnan(x), axis, keepdims=keepdims)


def _extreme(name: str, x: ArrayLike, axis: Any, keepdims: bool) -> Array:
    x = asarray(x)
    is_empty = _is_all_nan(name, x, axis, keepdims)
    fold, fill = (reductions.max, -math.inf) if name == "nanmax" else (reductions.min, math.inf)
    result = fold(_filled(x, fill), axis, keepdims=keepdims)
    return where(is_empty, asarray(math.nan, x.dtype), result) if kind(x.dtype) == "f" else result


@gives_scalar
def nanmax(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _extreme("nanmax", x, axis, keepdims)


@gives_scalar
def nanmin(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _extreme("nanmin", x, axis, keepdims)


@gives_scalar
def _position(name: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    x = asarray(x)
    is_empty = _is_all_nan(name, x, axis, keepdims)
    if kind(x.dtype) == "f":
        is_empty = unless(asarray, is_empty, InputError(f"{name}: a slice is all NaN"))
    find, fill = (argmax, -math.inf) if name == "nanargmax" else (argmin, math.inf)
    return where(is_empty, -1, find(_filled(x, fill), axis, keepdims=keepdims))


def nanargmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """A slice that is all NaN raises. Under `jit`, where nothing is read, it gives -1."""
    return _position("nanargmax", x, axis, keepdims)


def nanargmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    """A slice that is all NaN raises. Under `jit`, where nothing is read, it gives -1."""
    return _position("nanargmin", x, axis, keepdims)
