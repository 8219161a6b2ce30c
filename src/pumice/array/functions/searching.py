"""Functions that find elements, and that pick them by what was found."""

from typing import Any, overload

from pumice import ops
from pumice.array.core.arguments import axis_of, require_kind
from pumice.array.core.conversion import ArrayLike, array_beside, astype, gives_scalar, to_array
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import Offset, record
from pumice.array.functions.comparing import comparable
from pumice.array.functions.creation import positions, zeros_like
from pumice.array.functions.elementwise import choose_between
from pumice.array.functions.formulas import REAL, isnan
from pumice.array.functions.manipulation import along, ravel, reshape, stack
from pumice.array.functions.reductions import cumulative_sum
from pumice.core.dtypes import BOOL, INT32, INT64
from pumice.core.errors import InputError, OutOfRangeError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.loops import repeat
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, Complex, by_parts
from pumice.ops.indexing import scatter


def _locate(x: Value, *, greatest: bool, axis: int, keepdims: bool) -> Value:
    return (ops.argmax if greatest else ops.argmin)(x, axis, keepdims=keepdims)


def _position(name: str, x: ArrayLike, axis: int | None, keepdims: bool) -> Array:
    x = to_array(x)
    require_kind(name, x.dtype, "biuf")
    if axis is None:
        return reshape(_position(name, reshape(x, -1), 0, False), (1,) * x.ndim * bool(keepdims))
    axis, greatest = axis_of(name, axis, x.ndim), name == "argmax"
    return record(_locate, x, greatest=greatest, axis=axis, keepdims=bool(keepdims), name=name)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _position("argmax", x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _position("argmin", x, axis, keepdims)


def _nonzero(mask: Value, totals: Value, count: Size) -> Value:
    places = ops.arange(mask.shape[0])
    return scatter(ops.full((count,), 0, INT32), [totals - 1], places, mask=mask)


def true_places(x: ArrayLike) -> Array:
    """As int32. Their count is read back, since it decides the shape."""
    mask = astype(reshape(x, -1), BOOL, copy=False)
    if mask.size >= 2**31:
        raise InputError("nonzero: an array of 2^31 elements or more is too large to search")
    totals = cumulative_sum(mask, dtype=INT32)
    count = int(totals[-1]) if mask.size else 0
    return record(_nonzero, mask, totals, count) if count else zeros_like(totals, shape=0)


def flatnonzero(x: ArrayLike, /) -> Array:
    return astype(true_places(x), INT64)


def nonzero(x: ArrayLike, /) -> tuple[Array, ...]:
    if not (x := to_array(x)).ndim:
        raise ShapeError("nonzero: an array with no axes has no positions")
    flat, indices = true_places(x), []
    for size in x.shape[:0:-1]:
        flat, index = divmod(flat, max(size, 1))
        indices.append(index)
    return tuple(astype(index, INT64) for index in (flat, *indices[::-1]))


def argwhere(x: ArrayLike, /) -> Array:
    return stack(nonzero(x), axis=1)


@overload
def where(condition: Any, /) -> tuple[Array, ...]: ...
@overload
def where(condition: Any, x1: ArrayLike, x2: ArrayLike, /) -> Array: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """With `condition` alone, as `nonzero`."""
    if (x1 is None) != (x2 is None):
        raise InputError("where: give both choices, or neither")
    return nonzero(condition) if x1 is None else choose_between(condition, x1, x2)._as_array()


def _sorts_before(a: Any, b: Any) -> Value:
    if isinstance(a, Complex):
        (x, y), (u, v) = a.parts, b.parts
        return _sorts_before(x, u) | ~_sorts_before(u, x) & _sorts_before(y, v)
    if a.dtype != b.dtype:
        return REAL["less"](a, b) | isnan(b)  # type: ignore[no-any-return]
    return ~a & b if a.dtype == BOOL else (a < b) | isnan(b) & ~isnan(a)  # type: ignore[no-any-return]


def _searchsorted(table: AnyValue, wanted: AnyValue, bits: Size, *, right: bool) -> Value:
    """The answer is found bit by bit, from the top."""
    (length,) = table.shape

    def step(number: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        trial = states[0] + ops.elementwise("shift_left", 1, bits - 1 - number)
        last = by_parts(lambda part: ops.gather(part, [ops.minimum(trial, length) - 1]), table)
        passes = ~_sorts_before(wanted, last) if right else _sorts_before(last, wanted)
        return [ops.where(passes & (trial <= length), trial, states[0])], []

    return ops.cast(repeat(bits, [ops.full(wanted.shape, 0, INT32)], step)[0][0], INT64)


@gives_scalar
def searchsorted(x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: Any = None) -> Array:
    table, wanted = comparable(array_beside(x1, x2), array_beside(x2, x1))
    if table.ndim != 1 or table.size >= 2**31:
        raise ShapeError(f"searchsorted: an array of shape {table.shape} is no vector to search")
    if side not in ("left", "right"):
        raise InputError(f"searchsorted: side is 'left' or 'right', not {side!r}")
    table = table if sorter is None else take(table, sorter)
    if not table.size or not wanted.size:
        return zeros_like(wanted, INT64)
    bits = Offset(table.size.bit_length())
    return record(_searchsorted, table, wanted, bits, right=side == "right")


@gives_scalar
def take(x: ArrayLike, indices: Any, /, axis: int | None = None) -> Array:
    x, indices = ravel(x) if axis is None else to_array(x), to_array(indices)
    if indices.dtype == BOOL or not indices.size:
        indices = astype(indices, INT32)
    require_kind("take", indices.dtype, "iu")
    return x[along(axis_of("take", axis or 0, x.ndim), indices)]


def take_along_axis(x: ArrayLike, indices: Any, /, axis: int | None = -1) -> Array:
    x, indices = ravel(x) if axis is None else to_array(x), to_array(indices)
    axis = axis_of("take_along_axis", axis or 0, x.ndim)
    if indices.ndim != x.ndim:
        raise ShapeError(f"take_along_axis: indices {indices.shape} need the rank of {x.shape}")
    if indices.dtype.kind not in "iu":
        raise OutOfRangeError(f"take_along_axis: indices are integers, not {indices.dtype}")
    key = [
        reshape(positions(size, INT32, x.device), (size, *[1] * (x.ndim - 1 - other)))
        for other, size in enumerate(x.shape)
    ]
    return x[(*key[:axis], indices, *key[axis + 1 :])]
