"""Sorting, and the functions of sets that rest on it. Every sort is stable, with NaN last."""

from typing import Any, NamedTuple

from pumice import ops
from pumice.array.core.arguments import axis_of
from pumice.array.core.conversion import ArrayLike, astype, duplicate, to_array
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.comparing import comparable
from pumice.array.functions.creation import full_like, zeros_like
from pumice.array.functions.elementwise import isnan
from pumice.array.functions.manipulation import concat, reshape
from pumice.array.functions.reductions import cumulative_sum, diff
from pumice.array.functions.searching import searchsorted, true_places
from pumice.core.dtypes import BOOL, INT32, INT64
from pumice.graph.value import Value
from pumice.ops import sorting
from pumice.ops.complex.tensor import AnyValue, Complex, by_parts
from pumice.ops.indexing import scatter


def _argsort(x: AnyValue, *, axis: int, descending: bool) -> Value:
    """Complex numbers go by their real parts, and then by their imaginary ones."""
    if not isinstance(x, Complex):
        return sorting.argsort(x, axis, descending=descending)
    real, imag = (ops.broadcast_to(part, x.shape) for part in x.parts)
    first = sorting.argsort(imag, axis, descending=descending)
    second = sorting.argsort(ops.take_along_axis(real, first, axis), axis, descending=descending)
    return ops.take_along_axis(first, second, axis)


def _sort(x: AnyValue, *, axis: int, descending: bool) -> AnyValue:
    if not isinstance(x, Complex):
        return sorting.sort(x, axis, descending=descending)
    order = _argsort(x, axis=axis, descending=descending)
    return by_parts(lambda part: ops.take_along_axis(part, order, axis), x)


def _sorted(build: Any, x: ArrayLike, axis: int | None, descending: bool) -> Array:
    x = reshape(x, -1) if axis is None else to_array(x)
    axis = axis_of("sort", axis or 0, x.ndim)
    return record(build, x, axis=axis, descending=bool(descending))


def sort(
    x: ArrayLike,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Array:
    x = to_array(x)
    return _sorted(_sort, x, axis, descending)._in_order(None if axis is None else x._order)


def argsort(
    x: ArrayLike,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = True,
) -> Array:
    return astype(_sorted(_argsort, x, axis, descending), INT64)


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _unsort(x: Value, order: Value) -> Value:
    return scatter(ops.full(x.shape, 0, x.dtype), [order], x)


def _unique(x: ArrayLike, *, equal_nan: bool = False) -> UniqueAllResult:
    """What is not asked for is never computed."""
    x = to_array(x)
    flat = reshape(x, -1)
    if not x.size:
        none = zeros_like(flat, INT64)
        return UniqueAllResult(duplicate(flat), none, zeros_like(x, INT64), duplicate(none))
    order = _sorted(_argsort, flat, 0, False)
    ordered = flat[order]
    differs = ordered[1:] != ordered[:-1]
    if equal_nan:
        differs &= ~(isnan(ordered[1:]) & isnan(ordered[:-1]))
    is_new = concat([full_like(differs, True, shape=1), differs])
    starts = true_places(is_new)
    inverse = record(_unsort, cumulative_sum(is_new, dtype=INT32) - 1, order, name="unique")
    counts = diff(starts, append=to_array(x.size, INT32))
    positions = (order[starts], reshape(inverse, x.shape), counts)
    return UniqueAllResult(ordered[starts], *(astype(part, INT64) for part in positions))


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """Ascending. As the standard says, no NaN equals another."""
    return _unique(x)


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    return UniqueCountsResult(*_unique(x)[::3])


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    return UniqueInverseResult(*_unique(x)[::2])


def unique_values(x: ArrayLike, /) -> Array:
    return _unique(x).values


def unique(
    x: ArrayLike,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    values, *more = _unique(x, equal_nan=equal_nan)
    wanted = zip(more, (return_index, return_inverse, return_counts), strict=True)
    chosen = [part for part, is_wanted in wanted if is_wanted]
    return (values, *chosen) if chosen else values


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Array:
    wanted, table = comparable(*(to_array(x) if x.__class__ is int else x for x in (x1, x2)))
    if not table.size:
        return full_like(wanted, invert, BOOL)
    table = sort(table, None)
    nearest = table[searchsorted(table, wanted).clip(None, table.size - 1)]
    return (nearest != wanted if invert else nearest == wanted)._as_array()
