"""Reductions and cumulative sums and products."""

import builtins
import functools
import math
from collections.abc import Sequence
from typing import Any

from pumice import ops
from pumice.array.core import orders
from pumice.array.core.arguments import axes_of, axis_of, integer, require_kind
from pumice.array.core.conversion import (
    ArrayLike,
    array_beside,
    astype,
    converted,
    gives_scalar,
    number,
    to_array,
)
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.dtypes import checked, inexact, kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import elementwise
from pumice.array.functions.creation import full_like
from pumice.array.functions.formulas import rounded
from pumice.array.functions.manipulation import (
    along,
    atleast_1d,
    broadcast_to,
    concat,
    moveaxis,
    reshape,
)
from pumice.array.lazy.tape import Dims
from pumice.core import dtypes
from pumice.core.dtypes import BOOL, INT64, UINT64, DType
from pumice.core.errors import InputError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.loops import repeat
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, Complex, by_parts, part_dtype
from pumice.ops.reduction import squared_deviations
from pumice.ops.scan import scan

_WIDEST = {"b": INT64, "i": INT64, "u": UINT64}
_ON_BOOLS = {"add": "maximum", "multiply": "minimum"}


def _reduce(x: AnyValue, *, function: str, axes: Dims, keepdims: bool) -> AnyValue:
    function = _ON_BOOLS.get(function, function) if x.dtype == BOOL else function
    return rounded(by_parts(lambda part: ops.reduce(function, part, axes, keepdims=keepdims), x))


def _ordered(result: Array, x: Array, axes: Dims, keepdims: bool) -> Array:
    if x._order:
        result._order = orders.of_reduced(x.shape, x._order, axes, keepdims)
    return result


def fold(name: str, function: str, x: Array, axis: Any, keepdims: bool) -> Array:
    """`function` is one of the graph's reductions."""
    axes = axes_of(name, axis, x.ndim)
    result = record(_reduce, x, function=function, axes=axes, keepdims=bool(keepdims), name=name)
    return _ordered(result, x, axes, keepdims)


def _widened(x: ArrayLike, dtype: Any) -> Array:
    """For a sum or a product."""
    x = array_beside(x, dtype)
    return converted(x, _WIDEST.get(x.dtype.kind, x.dtype) if dtype is None else checked(dtype, x))


def sum(x: ArrayLike, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    return fold("sum", "add", _widened(x, dtype), axis, keepdims)


@gives_scalar
def prod(x: ArrayLike, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = _widened(x, dtype)
    if x.dtype.kind != "c":
        return fold("prod", "multiply", x, axis, keepdims)
    rows, shape = as_rows(x, axes_of("prod", axis, x.ndim), keepdims)
    if not rows.size:
        return full_like(x, 1, shape=shape)
    return reshape(cumulative_prod(rows, axis=-1)[..., -1], shape, copy=True)


def as_rows(x: Array, axes: Dims, keepdims: bool) -> tuple[Array, Dims]:
    """`x` with `axes` joined as its last one, and the shape of a fold over them."""
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    rows = reshape(moveaxis(x, axes, range(-len(axes), 0)), (*kept, count_of(x, axes)))
    return rows, tuple([1 if i in axes else n for i, n in enumerate(x.shape)] if keepdims else kept)


def count_of(x: Array, axes: Sequence[int]) -> int:
    return math.prod(map(x.shape.__getitem__, axes))


def _extreme(name: str, function: str, x: ArrayLike, axis: Any, keepdims: bool) -> Array:
    x = to_array(x)
    require_kind(name, x.dtype, "biuf")
    if not count_of(x, axes_of(name, axis, x.ndim)):
        raise ShapeError(f"{name}: an array of shape {x.shape} has no {function} over no elements")
    return fold(name, function, x, axis, keepdims)


def max(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _extreme("max", "maximum", x, axis, keepdims)


def min(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return _extreme("min", "minimum", x, axis, keepdims)


def ptp(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims)


def all(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return fold("all", "minimum", astype(x, BOOL, copy=False), axis, keepdims)


def any(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return fold("any", "maximum", astype(x, BOOL, copy=False), axis, keepdims)


def count_nonzero(x: ArrayLike, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    return sum(astype(x, BOOL, copy=False), axis, keepdims=keepdims)


def allclose(
    x1: ArrayLike, x2: ArrayLike, /, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(all(elementwise.isclose(x1, x2, rtol, atol, equal_nan)))


@keeps_float64
def array_equal(x1: ArrayLike, x2: ArrayLike, /, equal_nan: bool = False) -> bool:
    a, b = to_array(x1), to_array(x2)
    if a.shape != b.shape:
        return False
    return bool(all((a == b) | (a != a) & (b != b) if equal_nan else a == b))


def _for_mean(x: ArrayLike, dtype: Any) -> tuple[Array, DType]:
    """In the dtype of the arithmetic, and that of the result."""
    x = array_beside(x, dtype)
    dtype = inexact(x.dtype) if dtype is None else checked(dtype, x)
    return converted(x, dtypes.working(dtype)), dtype


def _mean(x: AnyValue, count: Value, *, axes: Dims, keepdims: bool) -> AnyValue:
    return by_parts(lambda part: ops.reduce("add", part, axes, keepdims=keepdims) / count, x)


def _as_part(count: float, x: Array) -> Array:
    return Array(number(count, part_dtype(x.dtype)))


def mean(x: ArrayLike, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x, dtype = _for_mean(x, dtype)
    axes = axes_of("mean", axis, x.ndim)
    count = _as_part(count_of(x, axes), x)
    result = record(_mean, x, count, axes=axes, keepdims=bool(keepdims))
    return converted(_ordered(result, x, axes, keepdims), dtype)


def _variance(x: AnyValue, freedom: Value, *, axes: Dims, keepdims: bool) -> Value:
    squares = functools.partial(squared_deviations, axes=axes, keepdims=keepdims)
    if isinstance(x, Value):
        return squares(x) / freedom
    real, imag = (squares(ops.broadcast_to(part, x.shape)) for part in x.parts)
    return (real + imag) / freedom


def _spread(
    name: str, x: ArrayLike, axis: Any, dtype: Any, correction: Any, ddof: Any, keepdims: bool
) -> tuple[Array, DType]:
    """The variance in the dtype of the arithmetic, and the dtype of the result."""
    if correction and ddof:
        raise InputError(f"{name}: `correction` and `ddof` are the same; give one")
    x, dtype = _for_mean(x, dtype)
    axes = axes_of(name, axis, x.ndim)
    freedom = _as_part(builtins.max(count_of(x, axes) - (correction or ddof), 0), x)
    result = record(_variance, x, freedom, axes=axes, keepdims=bool(keepdims), name=name)
    return _ordered(result, x, axes, keepdims), part_dtype(dtype)


def var(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: float = 0.0,
    ddof: float = 0.0,
    keepdims: bool = False,
) -> Array:
    return astype(*_spread("var", x, axis, dtype, correction, ddof, keepdims), copy=False)


def std(
    x: ArrayLike,
    /,
    axis: Any = None,
    dtype: Any = None,
    *,
    correction: float = 0.0,
    ddof: float = 0.0,
    keepdims: bool = False,
) -> Array:
    variance, dtype = _spread("std", x, axis, dtype, correction, ddof, keepdims)
    return astype(elementwise.sqrt(variance), dtype, copy=False)


# Running totals


def _scan(x: AnyValue, *, function: str, axis: int) -> AnyValue:
    function = _ON_BOOLS.get(function, function) if x.dtype == BOOL else function
    return rounded(by_parts(lambda part: scan(function, part, axis), x))


def _complex_products(z: Complex, doublings: Size, *, axis: int) -> Complex:
    """Each step joins a run with the one before it, and so doubles its length."""

    def step(turn: Value, parts: list[Value]) -> tuple[list[Value], list[Value]]:
        reach = ops.elementwise("shift_left", 1, turn)
        earlier = ops.maximum(ops.arange(z.shape[axis]) - reach, 0)
        joined = Complex(*parts) * Complex(*(ops.gather(x, [earlier], axis) for x in parts))
        has_earlier = ops.positions(z.shape[axis], axis, z.ndim) >= reach
        return [ops.where(has_earlier, a, b) for a, b in zip(joined.parts, parts, strict=True)], []

    return Complex(*repeat(doublings, [ops.broadcast_to(x, z.shape) for x in z.parts], step)[0])


def running(name: str, function: str, x: Array, axis: Any, include_initial: bool = False) -> Array:
    """`function` is one of the graph's reductions."""
    x = atleast_1d(x)
    if axis is None and x.ndim > 1:
        raise InputError(f"{name}: an array of shape {x.shape} needs an `axis`")
    axis = axis_of(name, axis or 0, x.ndim)
    if kind(x.dtype) == "c" and function == "multiply" and x.size:
        doublings = (x.shape[axis] - 1).bit_length()
        result = record(_complex_products, x, doublings, axis=axis, name=name)
    else:
        result = record(_scan, x, function=function, axis=axis, name=name)
    result._order = x._order
    if not include_initial:
        return result
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return concat([full_like(x, int(function == "multiply"), shape=shape), result], axis)


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return running("cumulative_sum", "add", _widened(x, dtype), axis, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return running("cumulative_prod", "multiply", _widened(x, dtype), axis, include_initial)


@keeps_float64
def cumsum(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    return cumulative_sum(reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)


@keeps_float64
def cumprod(x: ArrayLike, /, axis: int | None = None, dtype: Any = None) -> Array:
    return cumulative_prod(reshape(x, -1) if axis is None else x, axis=axis, dtype=dtype)


@keeps_float64
def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Array:
    x, n = to_array(x), integer("diff", n)
    if n < 0:
        raise InputError(f"diff: the order cannot be {n}")
    axis = axis_of("diff", axis, x.ndim)
    if prepend is not None or append is not None:
        parts = [to_array(part) for part in (prepend, x, append) if part is not None]
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(builtins.min(n, x.shape[axis])):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == BOOL else later - earlier
    return x
