"""Makes arrays of other things, and of one another."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from pumice import ops
from pumice.array.core import orders
from pumice.array.core.defaults import (
    as_numpy,
    default_float,
    holds_wide,
    is_narrow,
    keeps_float64,
    narrowed,
)
from pumice.array.core.dtypes import NUMBERS, checked, numpy_result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.rearranging import concatenated, require_stackable, reshaped
from pumice.array.core.recording import array_of, record
from pumice.array.lazy import execution, offload, running, tracing
from pumice.array.lazy.floats import FloatTracer
from pumice.array.lazy.sizes import SizeTracer
from pumice.array.lazy.tape import AUTO, Node, as_stored, leaf
from pumice.core.dtypes import INT64, DType, NDArray
from pumice.core.errors import ArgumentError, InputError, NumberError
from pumice.core.sizes import Shape
from pumice.ops.complex.tensor import AnyValue, as_dtype, by_parts
from pumice.runtime import discovery
from pumice.runtime.arrays import DeviceArray, unshared

P = ParamSpec("P")

_FEW_NUMBERS = 16


class Coded:
    """The base of `Quantized`."""

    __array_ufunc__ = None  # so that NumPy does not take one for an object

    def decoded(self) -> Array:
        raise NotImplementedError


ArrayLike: TypeAlias = Coded | Array | DeviceArray | NDArray | np.generic | complex | Sequence[Any]
WEAK: dict[type, Any] = {**{kind: kind() for kind in NUMBERS}, FloatTracer: 0.0, SizeTracer: 0}
"""The types that have no dtype of their own, each with its zero."""
OPERANDS = (
    Array,
    Coded,
    *NUMBERS,
    FloatTracer,
    np.ndarray,
    np.generic,
    list,
    tuple,
    range,
    DeviceArray,
)


def to_array(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    """Unlike `pumice.array.asarray`, it leaves a scalar a scalar, and makes one of a number."""
    if type(obj) is Array:
        if dtype is None and device is None and not copy:
            return obj
        result = astype(obj, obj.dtype if dtype is None else dtype, copy=bool(copy), device=device)
        if copy is False and result is not obj:
            raise InputError("asarray: another dtype or device needs a copy, but copy=False")
        return result
    if isinstance(obj, Coded):
        return to_array(obj.decoded(), dtype, device=device)
    if isinstance(obj, DeviceArray):
        adopted = Array(Node(obj.shape, checked(obj.dtype), obj.device).settle(obj))._as_array()
        return to_array(adopted, dtype, device=device, copy=copy)
    if copy is False:
        raise InputError("asarray: data from the host is always copied, but copy=False")
    dtype, device = None if dtype is None else checked(dtype, obj), offload.label(device)
    if isinstance(obj, FloatTracer):
        own = dtype if is_narrow() and dtype is not None else default_float()
        return to_array(Array(obj.node(own)), dtype, device=device)
    if type(obj) is SizeTracer:
        return to_array(Array(number(obj, INT64 if dtype is None else dtype)), device=device)
    if isinstance(obj, list | tuple) and _holds_arrays(obj):
        return _stacked(obj, dtype, device)
    array = _on_host(obj, dtype)
    trace = tracing.outermost() if isinstance(obj, np.ndarray) else None
    if trace and id(obj) not in trace.compared:
        trace.guards.append(_unchanged(obj))
    is_small = array.nbytes <= running.MOST_ON_HOST
    home = discovery.CPU if is_small else offload.first_home(device, array.nbytes)
    if home.kind == "cpu":
        result = Array(leaf(array.copy(), device))
    else:
        stored = running.move(as_stored(array), home)
        result = Array(Node(array.shape, array.dtype, device).settle(stored))
    if not isinstance(obj, np.ndarray):
        return result
    return result._as_array()._in_order(orders.of_strides(obj.shape, obj.strides))


@keeps_float64
def _stacked(parts: Sequence[Any], dtype: DType | None, device: str) -> Array:
    moved = None if device == AUTO and tracing.active.get() else device  # a tracer cannot move
    require_stackable(arrays := [to_array(part, dtype, device=moved) for part in parts])
    return concatenated(promoted(*(reshaped(x, (1, *x.shape)) for x in arrays)), 0)


def array_beside(x: Any, other: Any) -> Array:
    """Numbers and lists are not rounded to the default float if `other` is float64."""
    if type(x) is Array:
        return x
    return as_numpy(to_array, x) if is_narrow() and holds_wide(other) else to_array(x)


def _unchanged(array: NDArray) -> Callable[[], bool]:
    """One that has died, and was no view of another, cannot have changed."""
    find, contents = weakref.ref(array) if array.base is None else lambda: array, array.tobytes()
    return lambda: (found := find()) is None or found.tobytes() == contents


def _holds_arrays(items: Sequence[Any], copies: int = 1) -> bool:
    """A traced size counts as one among few numbers. Among many it is better fixed."""
    kinds, count = set(map(type, items)), copies * len(items)
    if Array in kinds or FloatTracer in kinds or (SizeTracer in kinds and count <= _FEW_NUMBERS):
        return True
    is_nested = list in kinds or tuple in kinds
    return is_nested and any(isinstance(x, list | tuple) and _holds_arrays(x, count) for x in items)


def _on_host(obj: Any, dtype: DType | None) -> NDArray:
    if isinstance(obj, np.ma.MaskedArray):
        raise ArgumentError("asarray: a masked array would lose its mask; pass `x.filled(value)`")
    try:
        array = np.asarray(obj, dtype, order="C")
    except OverflowError as error:
        raise NumberError(f"asarray: {error}") from None
    except TypeError as error:
        raise ArgumentError(f"asarray: {error}") from None
    except ValueError as error:
        raise InputError(f"asarray: {error}") from None
    own = checked(array.dtype)
    return array.astype(narrowed(own, obj) if dtype is None else own, copy=False)


def from_host_work(array: NDArray, device: str, reason: str) -> Array:
    """The result of a library on the host. `explain` gives `reason` for it."""
    result = to_array(array, device=device)
    result._is_scalar = not result.shape
    result.node.ran = execution.Run(offload.DeviceChoice(discovery.CPU, reason))
    return result


def number(value: Any, dtype: DType) -> Node:
    """A Python number as `dtype`. It is data, so another one compiles nothing."""
    try:
        if type(value) is FloatTracer or type(value) is SizeTracer:
            return value.node(dtype)
        return leaf(np.array(value, dtype))
    except OverflowError as error:
        raise NumberError(str(error)) from None


def ordered_by(result: Array, *operands: Any) -> Array:
    """`result` is new, and each of its elements comes from those of `operands` in its place."""
    arrays = [(x.shape, x._order) for x in operands if type(x) is Array]
    if any(order for _, order in arrays):
        result._order = orders.of_elementwise(*arrays)
    return result


def scalar(x: Array) -> Array:
    """For a result that NumPy gives as a scalar if it has no axes."""
    return x if x._is_scalar or x.shape else x[()]


def gives_scalar(function: Callable[P, Array]) -> Callable[P, Array]:
    """For a function whose last step, such as a reshape, would give an array with no axes."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Array:
        return scalar(function(*args, **kwargs))

    return wrapper


def promoted(*operands: Any) -> list[Array]:
    """As arrays of one dtype. Python's numbers follow the arrays among them."""
    given = [x if type(x) in WEAK else array_beside(x, operands) for x in operands]
    dtype = common_dtype(*[x._node.dtype if type(x) is Array else type(x).__name__ for x in given])
    dtype = narrowed(dtype, *given)
    return [converted(x, dtype) if type(x) is Array else Array(number(x, dtype)) for x in given]


@lru_cache(maxsize=1024)
def common_dtype(*given: DType | str) -> DType:
    """NumPy's. A Python number is given by the name of its type."""
    zeros = {kind.__name__: zero for kind, zero in WEAK.items()}
    return numpy_result_type(*(zeros[x] if isinstance(x, str) else x for x in given))


def _astype(x: AnyValue, *, dtype: DType) -> AnyValue:
    return as_dtype(x, dtype)


def spread(x: AnyValue, shape: Shape) -> AnyValue:
    """For `record`: `x` broadcast."""
    return by_parts(lambda part: ops.broadcast_to(part, shape), x)


def _copy(x: AnyValue) -> AnyValue:
    return x


def duplicate(x: Any, /) -> Array:
    """Unlike `pumice.array.copy`, it leaves a scalar a scalar."""
    node = (x := to_array(x)).node
    if node.data is not None and tracing.active.get() is None:
        result = Array(Node(node.shape, node.dtype, node.device).settle(unshared(node.data)))
    else:
        result = record(_copy, x)
    return result._like(x)._in_order(x._order)


def converted(x: Array, dtype: DType) -> Array:
    """`x` itself if it has `dtype`."""
    if (own := x._node.dtype) == dtype:
        return x
    if own.kind == "c" and dtype.kind not in "bc":
        message = "Casting complex values to real discards the imaginary part"
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=3)
    return record(_astype, x, dtype=dtype)._in_order(x._order)


def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    x = array_beside(x, dtype)
    result = converted(x, checked(dtype, x))
    if device is not None and (device := offload.label(device)) != x.device:
        result = _moved(result, device)._in_order(x._order)
    return duplicate(x) if copy and result is x else result._like(x)


def _moved(x: Array, device: str) -> Array:
    node = x.node
    if node.device == AUTO and (node.data is None or tracing.active.get()):
        return record(_copy, x, device=device)
    data = execution.value_of(node)
    if device != AUTO:
        data = running.move(data, offload.first_home(device, x.nbytes))
    return array_of(Node(x.shape, x.dtype, device).settle(data))
