"""Arrays from a shape or a range. They are formulas, and take no memory unless they are stored."""

import math
from numbers import Real
from typing import Any

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core import conversion
from pumice.array.core.arguments import integer, shape_of
from pumice.array.core.conversion import WEAK, ArrayLike, astype, spread
from pumice.array.core.defaults import as_numpy, default_float, is_narrow, keeps_float64, narrowed
from pumice.array.core.dtypes import COMPLEX128, checked, kind, result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import Offset, record
from pumice.array.lazy import offload
from pumice.array.lazy.tape import AUTO
from pumice.core.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, DType
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.value import Value


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    """Data from the host is copied at once, so a later change to it does not show."""
    result = conversion.asarray(obj, dtype, device=device, copy=copy)
    if not result._is_scalar or copy is False:
        return result
    return (conversion.copy(result) if result is obj else result)._as_array()


def copy(x: Any, /) -> Array:
    """It costs nothing: the two share their memory until one is assigned to."""
    return conversion.copy(x)._as_array()


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    fill = conversion.asarray(fill_value, dtype, device=device)
    return record(spread, fill, shape_of("full", shape))._as_array()


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    return full(shape, 0, default_float() if dtype is None else dtype, device=device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    return full(shape, 1, default_float() if dtype is None else dtype, device=device)


def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """It holds zeros, unless a kernel gets it as an output: that need not start from them."""
    fill = asarray(0, default_float() if dtype is None else dtype, device=device)
    return record(spread, fill, shape_of("empty", shape), name="empty")._as_array()


def is_unset(x: Array) -> bool:
    return x.node.op is not None and x.node.op.name == "empty"


def _ordered_as(x: Array, result: Array) -> Array:
    return result._in_order(x._order if result.ndim == x.ndim else None)


def full_like(
    x: ArrayLike, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Array:
    x = asarray(x)
    shape = x.shape if shape is None else shape
    dtype = x.dtype if dtype is None else checked(dtype, (x, fill_value))
    is_placed = device is None and isinstance(fill_value, Array) and x.device == AUTO
    result = full(shape, fill_value, dtype, device=None if is_placed else device or x.device)
    return _ordered_as(x, result)


def zeros_like(
    x: ArrayLike, /, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Array:
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(
    x: ArrayLike, /, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Array:
    return full_like(x, 1, dtype, shape=shape, device=device)


def empty_like(
    x: ArrayLike, /, dtype: Any = None, *, shape: Any = None, device: Any = None
) -> Array:
    x = asarray(x)
    dtype = x.dtype if dtype is None else checked(dtype, x)
    return _ordered_as(
        x, empty(x.shape if shape is None else shape, dtype, device=device or x.device)
    )


def _arange(length: Size, *, dtype: DType) -> Value:
    return ops.cast(ops.arange(length, INT32 if length < 2**31 else INT64), dtype)


def positions(length: int, dtype: DType, device: str) -> Array:
    return record(_arange, *shape_of("arange", length), dtype=dtype, device=device)


def _number(name: str, x: Any) -> Any:
    x = x.item() if isinstance(x, Array | np.generic | np.ndarray) else x
    try:
        return x if isinstance(x, int) else float(x)
    except (TypeError, ValueError):
        raise ArgumentError(f"{name}: expected a real number, got {x!r}") from None


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Array:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    start, stop, step = (_number("arange", x) for x in bounds)
    is_whole = all(isinstance(x, int) for x in (start, stop, step))
    if step == 0 or not (is_whole or math.isfinite((stop - start) / step)):
        raise InputError(f"arange: steps of {step} do not lead from {start} to {stop}")
    length = max(0, -((start - stop) // step) if is_whole else math.ceil((stop - start) / step))
    stands_for_wide = is_narrow() and (dtype is None or dtype is float)
    dtype = checked(dtype if dtype is not None else INT64 if is_whole else float, bounds)
    if dtype == BOOL:
        raise ArgumentError("arange is not defined for bool")
    device, work = offload.label(device), FLOAT32 if kind(dtype) == "f" else dtype
    work = dtype if dtype.itemsize > 4 else work
    if length == 0:
        return zeros(0, dtype, device=device)
    first, second = (asarray(x, work) for x in (start, start + step * (length > 1)))
    counted = positions(length, work, device)
    # NumPy's stride has the error of `start + step`, which in float32 can be most of a step.
    stride = asarray(step, work) if stands_for_wide and work == FLOAT32 else second - first
    result = counted if (start, step) == (0, 1) else first + counted * stride
    return astype(result, dtype, copy=False)


@keeps_float64
def linspace(
    start: Any,
    stop: Any,
    /,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    device: Any = None,
) -> Array:
    """It is computed in the default float."""
    num, device = integer("linspace", num), offload.label(device)
    if is_narrow() and dtype is not None and checked(dtype).kind in "iu":
        return _whole_points(start, stop, num, endpoint, checked(dtype), device)
    own = result_type(*(x if type(x) in WEAK else asarray(x) for x in (start, stop)), 1.0)
    start, stop = asarray(start), asarray(stop)
    work = narrowed(COMPLEX128 if "c" in (start.dtype.kind, stop.dtype.kind) else FLOAT64)
    dtype = own if dtype is None else checked(dtype)
    start, stop = xp.broadcast_arrays(*(_on_host_as(x, work) for x in (start, stop)))
    places = xp.reshape(positions(num, INT32, device), (num, *[1] * start.ndim))
    step = (stop - start) / max(num - bool(endpoint), 1)
    result = start + astype(places, work) * step
    if endpoint and num > 1:
        result = xp.where(places == num - 1, stop, result)
    return astype(xp.floor(result) if dtype.kind in "iu" else result, dtype, copy=False)


def _whole_points(
    start: Any, stop: Any, num: int, endpoint: bool, dtype: DType, device: str
) -> Array:
    """In float32 some would round to their neighbours. Of numbers, the host can find them all."""
    if not (isinstance(start, Real) and isinstance(stop, Real)) or num < 0:
        return as_numpy(linspace, start, stop, num, endpoint, dtype=dtype, device=device)
    return asarray(
        np.linspace(float(start), float(stop), num, endpoint, dtype=dtype), device=device
    )


def _on_host_as(x: Array, dtype: DType) -> Array:
    """No kernel then sees the dtype that it had."""
    data = x.node.data
    return asarray(np.asarray(x), dtype) if isinstance(data, np.ndarray) else astype(x, dtype)


def _diagonals(rows: Size, columns: Size, k: Size) -> Value:
    return ops.positions(columns, 1, 2) - ops.positions(rows, 0, 2) - k


def _above(name: str, shape: tuple[int, ...], k: Any, device: str) -> Array:
    """How far each element of a matrix lies above diagonal `k`."""
    if len(shape) < 2:
        raise ShapeError(f"{name}: an array of shape {shape} has no triangle")
    rows, columns = shape[-2:]
    k = Offset(min(max(integer(name, k), -rows), columns))
    return record(_diagonals, rows, columns, k, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Array:
    shape = shape_of("eye", (n_rows, n_rows if n_cols is None else n_cols))
    is_one = _above("eye", shape, k, offload.label(device)) == 0
    return astype(is_one, default_float() if dtype is None else dtype)


def identity(n: int, /, dtype: Any = None, *, device: Any = None) -> Array:
    return eye(n, dtype=dtype, device=device)


def tril(x: ArrayLike, /, k: int = 0) -> Array:
    x = asarray(x)
    return xp.where(_above("tril", x.shape, k, x.device) <= 0, x, False)


def triu(x: ArrayLike, /, k: int = 0) -> Array:
    x = asarray(x)
    return xp.where(_above("triu", x.shape, k, x.device) >= 0, x, False)


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise InputError(f"meshgrid: indexing is 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    axes[:2] = axes[:2][::-1] if indexing == "xy" else axes[:2]
    lines = [
        xp.reshape(x, [xp.size(x) if other == axis else 1 for other in range(len(axes))])
        for x, axis in zip(map(asarray, arrays), axes, strict=True)
    ]
    return tuple(map(xp.copy, lines if sparse else xp.broadcast_arrays(*lines)))
