"""Answers NumPy's functions when they meet an `Array`. One that is not here raises."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from pumice import array as xp
from pumice.array import views
from pumice.array.conversion import OPERANDS, asarray
from pumice.array.functions.reductions import running
from pumice.array.ndarray import Array
from pumice.core.errors import MissingFunctionError, ShapeError

_ADVICE = "To run NumPy's on the host, pass it `numpy.asarray(x)`"
_REDUCTIONS = {
    "add": "sum",
    "multiply": "prod",
    "maximum": "max",
    "minimum": "min",
    "logical_and": "all",
    "logical_or": "any",
}


def _missing(name: str) -> MissingFunctionError:
    return MissingFunctionError(f"pumice.array has nothing for {name}. {_ADVICE}")


def call(
    name: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """With NumPy's `out`, and a clear error for its other arguments."""
    kwargs = {key: x for key, x in kwargs.items() if x is not np._NoValue}
    out = kwargs.pop("out", None)
    try:
        result = function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise MissingFunctionError(f"pumice.array's {name}: {error}. {_ADVICE}") from None
        raise
    if isinstance(out, tuple) and isinstance(result, tuple):
        return tuple(_stored(name, *pair) for pair in zip(out, result, strict=True))
    return _stored(name, out[0] if isinstance(out, tuple) else out, result)


def _stored(name: str, out: Any, result: Any) -> Any:
    if out is None:
        return result
    if xp.broadcast_shapes(out.shape, result.shape) != out.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} does not fit into {out.shape}")
    if isinstance(out, Array):
        return views.store(name, out, xp.copy(xp.broadcast_to(result, out.shape)))
    np.copyto(out, np.asarray(result))
    return out


@cache
def _lookup(namespace: Any, name: str, label: str) -> Callable[..., Any]:
    if name not in namespace.__all__:
        raise _missing(label)
    return getattr(namespace, name)  # type: ignore[no-any-return]


def call_function(
    function: Any, types: Iterable[type], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if not all(kind in (Array, np.ndarray) for kind in types):
        return NotImplemented
    name, label = function.__name__, f"{function.__module__}.{function.__name__}"
    if function.__module__ not in ("numpy", "numpy.linalg", "numpy.fft"):
        raise _missing(label)
    extension = function.__module__.partition(".")[2]
    namespace = getattr(xp, extension) if extension else xp
    return call(name, _lookup(namespace, name, label), args, kwargs)


def call_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not all(isinstance(x, OPERANDS) for x in inputs):
        return NotImplemented
    name = ufunc.__name__
    if method in ("reduce", "accumulate"):
        kwargs.setdefault("axis", 0)
    if method == "reduce" and name in _REDUCTIONS:
        return call(f"{name}.reduce", getattr(xp, _REDUCTIONS[name]), inputs, kwargs)
    if method == "accumulate" and name in ("add", "multiply"):
        return call(f"{name}.accumulate", getattr(xp, f"cum{_REDUCTIONS[name]}"), inputs, kwargs)
    if method == "accumulate" and name in ("maximum", "minimum"):
        return call(
            f"{name}.accumulate", lambda x, axis: running(name, name, x, axis), inputs, kwargs
        )
    if method == "outer":
        a, b = map(asarray, inputs)
        inputs = xp.reshape(a, a.shape + (1,) * b.ndim), b
    elif method != "__call__":
        raise _missing(f"{name}.{method}")
    if (dtype := kwargs.pop("dtype", None)) is not None and np.dtype(dtype).kind != "b":
        inputs = [xp.astype(x, dtype, copy=False) for x in inputs]
    elif dtype is not None:
        kwargs["dtype"] = dtype
    return call(name, _lookup(xp, name, name), inputs, kwargs)
