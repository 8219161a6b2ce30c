"""Medians and quantiles, by sorting."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.array.core.arguments import axes_of, require_kind
from pumice.array.core.conversion import ArrayLike, astype, gives_scalar
from pumice.array.core.defaults import is_narrow, keeps_float64, narrowed
from pumice.array.core.dtypes import inexact, kind, result_type
from pumice.array.core.ndarray import Array
from pumice.array.functions import reductions
from pumice.array.functions.checking import can_read, on_host
from pumice.array.functions.creation import asarray
from pumice.array.functions.elementwise import isnan
from pumice.array.functions.manipulation import reshape
from pumice.array.functions.reductions import as_rows, mean
from pumice.array.functions.searching import take_along_axis, where
from pumice.array.functions.sorting import sort
from pumice.array.lazy.tape import Dims
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT64, INT32, NDArray
from pumice.core.errors import InputError, OutOfRangeError, ShapeError

# Hyndman and Fan's continuous definitions: element k of n lies at (k - a) / (n + 1 - a - b).
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_PICKING = ("lower", "higher", "nearest", "inverted_cdf", "closest_observation")
_METHODS = ("linear", "midpoint", "averaged_inverted_cdf", *_CONTINUOUS, *_PICKING)


def _ordered(name: str, x: Array, axis: Any, keepdims: bool) -> tuple[Array, Dims]:
    """A sorted row for each result, with NaN last, and the results' shape."""
    rows, shape = as_rows(x, axes_of(name, axis, x.ndim), keepdims)
    if x.dtype.kind == "c":  # a NaN in the imaginary part alone would not sort last
        rows = where(isnan(rows.imag), complex(math.nan, math.nan), rows)
    return sort(reshape(rows, (math.prod(shape), rows.shape[-1]))), shape


def _counted(rows: Array) -> Array:
    return reductions.sum(~isnan(rows), 1, INT32, keepdims=True)


def _spoilt(result: Array, rows: Array) -> Array:
    """NaN for each row that has one."""
    return where(isnan(rows[:, -1:]), rows[:, -1:], result)


def _median(name: str, x: ArrayLike, axis: Any, keepdims: bool, *, skips_nan: bool) -> Array:
    x = asarray(x)
    rows, shape = _ordered(name, x, axis, keepdims)
    dtype = inexact(x.dtype)
    if not x.size:
        return mean(x, axis, keepdims=keepdims)
    count = _counted(rows) if skips_nan else asarray([[rows.shape[1]]], INT32)
    low, high = (
        astype(take_along_axis(rows, place), dtypes.working(dtype))
        for place in ((count - 1) // 2, count // 2)
    )
    result = astype(where(count % 2 == 1, low, (low + high) / 2), dtype)
    return reshape(result if skips_nan else _spoilt(result, rows), shape, copy=True)


@gives_scalar
def median(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _median("median", x, axis, keepdims, skips_nan=False)


@gives_scalar
def nanmedian(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _median("nanmedian", x, axis, keepdims, skips_nan=True)


def _place(count: Any, q: NDArray, method: str) -> Any:
    """Where `q` lies among `count` sorted elements, from 0. `count` is of either library."""
    if method in _CONTINUOUS:
        a, b = _CONTINUOUS[method]
        return count * q + (a + q * (1 - a - b)) - 1
    if method == "inverted_cdf":
        return np.ceil(count * q) - 1
    if method == "averaged_inverted_cdf":
        return (np.ceil(count * q) - 1 + np.floor(count * q)) / 2
    if method == "closest_observation":
        return np.rint(count * q) - 1
    place = (count - 1) * q
    if method == "midpoint":
        return (np.floor(place) + np.ceil(place)) / 2
    return {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}.get(method, np.positive)(
        place
    )


def _counts(rows: Array, is_ragged: bool) -> tuple[Any, Callable[[Any], Any]]:
    """A column of counts, and what picks each row's entry from a table with a row for each count.

    Only float64 finds the same elements as NumPy. Under a default of float32 the host does that
    part: for the counts that it reads back or, in a trace, for every possible count.
    """
    if not is_ragged:
        return np.array([[rows.shape[1]]], FLOAT64), lambda table: table
    counted = _counted(rows)
    if not is_narrow():
        return astype(counted, FLOAT64), lambda table: table
    if can_read(counted):
        return np.asarray(counted, FLOAT64), lambda table: table
    every = np.arange(rows.shape[1] + 1, dtype=FLOAT64)[:, None]
    return every, lambda table: asarray(table)[counted[:, 0]]


def _blend(low: Array, high: Array, rise: Array, fall: Array) -> Array:
    """From the nearer end, so that a share of 0 or 1 is exact."""
    low, high = (asarray(x, rise.dtype) for x in (low, high))
    gap = high - low
    return where(rise < 0.5, low + gap * rise, high - gap * fall)


@keeps_float64
def _quantile(name: str, x: ArrayLike, q: Any, axis: Any, method: str, keepdims: bool) -> Array:
    x, whole = asarray(x), 100 if name.endswith("percentile") else 1
    skips_nan = name.startswith("nan")
    levels = on_host(name, q)
    is_weak = not levels.ndim and not isinstance(q, Array | np.generic | np.ndarray)
    if not ((levels >= 0) & (levels <= whole)).all():
        raise InputError(f"{name}: q must be from 0 to {whole}")
    if levels.ndim > 2:
        raise ShapeError(f"{name}: q has at most 2 axes, not shape {levels.shape}")
    if method not in _METHODS:
        raise InputError(f"{name}: the method is one of {', '.join(_METHODS)}, not {method!r}")
    levels = levels if whole == 1 else np.asarray(levels / whole)
    picks = method in _PICKING or (method == "linear" and levels.dtype.kind in "biu")
    require_kind(name, x.dtype, "biuf" if picks else "iuf")
    rows, shape = _ordered(name, x, axis, keepdims)
    if not x.size and skips_nan:
        return mean(x, axis, keepdims=keepdims)
    if not rows.shape[1]:
        raise OutOfRangeError(f"{name}: an array of shape {x.shape} has none over no elements")

    levels = levels if kind(levels.dtype) == "f" else levels.astype(FLOAT64)
    is_ragged = skips_nan and kind(x.dtype) == "f"
    count, for_rows = _counts(rows, is_ragged)
    # A product in the dtype of `q` rounds as NumPy's does, which decides the element at a tie.
    place = _place(count.astype(dtypes.working(levels.dtype)), levels.reshape(1, -1), method)
    place = np.maximum(np.minimum(place, count - 1), 0)
    below = np.floor(place)
    result = take_along_axis(rows, for_rows(below.astype(INT32)))
    if not picks:
        dtype = inexact(x.dtype) if is_weak else result_type(x, narrowed(levels.dtype))
        above = take_along_axis(rows, for_rows(np.minimum(below + 1, count - 1).astype(INT32)))
        share = place - below
        shares = (for_rows(asarray(s, dtypes.working(dtype))) for s in (share, 1 - share))
        result = astype(_blend(result, above, *shares), dtype)
    result = result if skips_nan else _spoilt(result, rows)
    return reshape(result.T, (*levels.shape, *shape), copy=True)


@gives_scalar
def quantile(
    x: ArrayLike, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`q` is read on the host."""
    return _quantile("quantile", x, q, axis, method, keepdims)


@gives_scalar
def percentile(
    x: ArrayLike, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    return _quantile("percentile", x, q, axis, method, keepdims)


@gives_scalar
def nanquantile(
    x: ArrayLike, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    return _quantile("nanquantile", x, q, axis, method, keepdims)


@gives_scalar
def nanpercentile(
    x: ArrayLike, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    return _quantile("nanpercentile", x, q, axis, method, keepdims)
