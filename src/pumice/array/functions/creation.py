"""Arrays from a shape or a range. They are formulas, and take no memory unless they are stored."""

import math
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core import conversion
from pumice.array.core.arguments import shape_of
from pumice.array.core.conversion import ArrayLike, astype, spread
from pumice.array.core.defaults import default_float, is_narrow
from pumice.array.core.dtypes import checked, kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.lazy import offload
from pumice.array.lazy.tape import AUTO
from pumice.core.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from pumice.core.errors import ArgumentError, InputError
from pumice.core.sizes import Size
from pumice.graph.value import Value


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    """Data from the host is copied at once, so a later change to it does not show."""
    result = conversion.to_array(obj, dtype, device=device, copy=copy)
    if not result._is_scalar or copy is False:
        return result
    return (conversion.duplicate(result) if result is obj else result)._as_array()


def copy(x: Any, /) -> Array:
    """It costs nothing: the two share their memory until one is assigned to."""
    return conversion.duplicate(x)._as_array()


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    fill = conversion.to_array(fill_value, dtype, device=device)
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


def is_filled(x: Array) -> bool:
    """Whether it only repeats one number, as a new array of zeros does, and is not yet computed."""
    node = x.node
    is_spread = node.op is not None and node.op.name in ("spread", "empty")
    return is_spread and x._view is None and not node.inputs[0].shape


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
