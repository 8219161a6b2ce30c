"""Functions that put values into bins, and count them."""

from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.arguments import integer, require_kind
from pumice.array.core.conversion import ArrayLike, astype, gives_scalar
from pumice.array.core.defaults import is_narrow, keeps_float64, narrowed
from pumice.array.core.dtypes import inexact
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import reductions
from pumice.array.functions.checking import can_read, on_host, unless
from pumice.array.functions.comparing import is_whole
from pumice.array.functions.creation import arange, asarray, zeros_like
from pumice.array.functions.elementwise import isnan
from pumice.array.functions.info import ndim
from pumice.array.functions.manipulation import concat, reshape, stack
from pumice.array.functions.reductions import diff
from pumice.array.functions.searching import searchsorted, where
from pumice.core.dtypes import BOOL, INT32, INT64, UINT8
from pumice.core.errors import ArgumentError, InputError, ShapeError, UnsupportedError
from pumice.core.sizes import Size
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, by_parts
from pumice.ops.indexing import scatter

_MOST = 2**31 - 1  # bins, and values: both are counted in int32


def _tally(bins: Value, weights: AnyValue, count: Size) -> AnyValue:
    is_inside = (bins >= 0) & (bins < count)

    def totals(part: Value) -> Value:
        return scatter(
            ops.full((count,), 0, part.dtype), [bins], part, function="add", mask=is_inside
        )

    return by_parts(totals, weights)


def _totals(name: str, bins: Array, weights: Array | None, count: int) -> Array:
    """What falls outside the `count` bins is left out."""
    if max(bins.size, count) > _MOST:
        raise UnsupportedError(f"{name}: {bins.size} values or {count} bins are 2^31 or more")
    addends = asarray(1, INT32) if weights is None else weights
    totals = record(_tally, astype(bins, INT32), addends, count, name=name)
    return astype(totals, INT64) if weights is None else totals


def bincount(x: ArrayLike, /, weights: Any = None, minlength: int = 0) -> Array:
    """The least and the greatest value are read back, since they decide an error and the shape."""
    x = asarray(x, INT64 if isinstance(x, list | tuple) and not x else None)
    require_kind("bincount", x.dtype, "biu")
    if x.ndim != 1:
        raise ShapeError(f"bincount: an array of shape {x.shape} is no vector")
    if (minlength := integer("bincount", minlength)) < 0:
        raise InputError(f"bincount: minlength cannot be {minlength}")
    if weights is not None:
        require_kind("bincount", (weights := asarray(weights)).dtype, "biuf")
        if weights.shape != x.shape:
            raise ShapeError(f"bincount: weights {weights.shape} do not fit values {x.shape}")
        weights = astype(weights, float)
    if not x.size:
        return zeros_like(x, INT64, shape=minlength)
    least, greatest = stack([reductions.min(x), reductions.max(x)]).tolist()
    if least < 0:
        raise InputError(f"bincount: a value cannot be {least}")
    return _totals("bincount", x, weights, max(greatest + 1, minlength))


def _descends(x: Array) -> Array:
    """From each element to the next, with NaN as the greatest."""
    return (x[:-1] > x[1:]) | isnan(x[:-1]) & ~isnan(x[1:])


@keeps_float64
@gives_scalar
def digitize(x: ArrayLike, /, bins: ArrayLike, right: bool = False) -> Array:
    x, bins = asarray(x), asarray(bins)
    for real in (x, bins):
        require_kind("digitize", real.dtype, "biuf")
    if bins.ndim != 1:
        raise ShapeError(f"digitize: bins of shape {bins.shape} are no vector")
    error = InputError("digitize: the bins must ascend or descend")
    bins = unless(
        lambda b: reductions.any(_descends(b)) & reductions.any(_descends(b[::-1])), bins, error
    )
    falls = reductions.any(_descends(bins))
    found = searchsorted(where(falls, bins[::-1], bins), x, "left" if right else "right")
    return where(falls, bins.size - found, found)


def _even_edges(x: Array, count: int, limits: Any) -> Array:
    """NumPy's own, from the two ends, where those can be read: one ulp would move a count."""
    if count < 1:
        raise InputError(f"histogram: there cannot be {count} bins")
    sample = np.empty(0, x.dtype)
    if limits is not None:
        if len(limits) != 2:
            raise InputError("histogram: the range is a least and a greatest value")
        limits = [end if type(end) in (int, float) else _end(end) for end in limits]
    elif x.size:
        ends = stack([reductions.min(x), reductions.max(x)])
        if not can_read(ends):
            ends = astype(ends, inexact(x.dtype))
            margin = astype(ends[0] == ends[1], ends.dtype) / 2
            low, high = ends[0] - margin, ends[1] + margin
            starts = arange(count, dtype=ends.dtype) * ((high - low) / count) + low
            return concat([starts, high[None]])
        sample = np.asarray(ends)
    try:
        edges = np.histogram_bin_edges(sample, count, limits)
        return asarray(edges, narrowed(edges.dtype), device=x.device)
    except ValueError as error:
        raise InputError(f"histogram: {error}") from None


def _end(given: Any) -> Any:
    end = on_host("histogram", given)
    return end[()] if isinstance(given, Array | np.generic | np.ndarray) else end.item()


def _edges(x: Array, bins: Any, limits: Any) -> Array:
    if isinstance(bins, str):
        raise UnsupportedError(
            f"histogram: bins are a number or their edges, not the rule {bins!r}"
        )
    edges = asarray(bins)
    if not edges.ndim:
        return _even_edges(x, integer("histogram", bins), limits)
    require_kind("histogram", edges.dtype, "biuf")
    if edges.ndim != 1:
        raise ShapeError(f"histogram: edges of shape {edges.shape} are no vector")
    edges = unless(lambda e: e[:-1] > e[1:], edges, InputError("histogram: the edges must ascend"))
    return astype(edges, edges.dtype, device=None if isinstance(bins, Array) else x.device)


@keeps_float64
def histogram(
    x: ArrayLike, /, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Array, Array]:
    """The counts and the edges. The last bin holds its upper edge too."""
    x = asarray(x)
    require_kind("histogram", x.dtype, "biuf")
    if weights is not None and (weights := asarray(weights)).shape != x.shape:
        raise ShapeError(f"histogram: weights {weights.shape} do not fit values {x.shape}")
    if weights is not None and weights.dtype == BOOL:
        raise ArgumentError("histogram: weights are numbers, not bool")
    x = reshape(astype(x, UINT8) if x.dtype == BOOL else x, -1)
    edges = _edges(x, bins, range)
    count = max(edges.size - 1, 0)
    if not x.size or not count:
        counts = zeros_like(x, INT64 if weights is None else weights.dtype, shape=count)
    else:
        found = where(x == edges[-1], count, searchsorted(edges, x, "right")) - 1
        if is_narrow() and is_whole(x) and range is None and not ndim(bins):
            found = found.clip(0, count - 1)  # float32 may have rounded the outer edges inwards
        if weights is None:
            counts = _totals("histogram", found, None, count)
        else:
            counts = _totals("histogram", found, reshape(weights, -1), count)
    if density:
        counts = counts / astype(diff(edges), float) / reductions.sum(counts)
    return counts, edges
