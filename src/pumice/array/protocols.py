"""Answers NumPy's functions when they meet an `Array`. One that is not here raises."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from types import ModuleType
from typing import Any

import numpy as np

from pumice.array.core import views
from pumice.array.core.arguments import require_kind, shape_of
from pumice.array.core.conversion import OPERANDS, array_beside, astype, to_array
from pumice.array.core.defaults import as_numpy, holds_wide, is_narrow
from pumice.array.core.dtypes import checked, result_type
from pumice.array.core.ndarray import Array
from pumice.array.functions import creation, reductions, searching
from pumice.array.functions.idioms import array
from pumice.array.functions.indexing import add_at
from pumice.array.functions.manipulation import broadcast_shapes, broadcast_to, reshape
from pumice.array.functions.reductions import running
from pumice.array.functions.ufuncs import COMPARISONS
from pumice.array.lazy.floats import NumberTracer
from pumice.core.dtypes import INT64, DType
from pumice.core.errors import ArgumentError, InputError, MissingFunctionError, ShapeError

_ADVICE = "To run NumPy's on the host, pass it `numpy.asarray(x)`"
_ORDERED, _ACCUMULATING = ("ravel", "reshape"), ("sum", "prod", "mean", "cumsum", "cumprod")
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
    if (order := kwargs.get("order")) == "C" or (order == "K" and name not in _ORDERED):
        del kwargs["order"]
    if name in _ACCUMULATING and out is not None and len(args) < 3:
        kwargs.setdefault("dtype", result_type(args[0], out))
    try:
        is_wide = out is not None and holds_wide(out)
        result = as_numpy(function, *args, **kwargs) if is_wide else function(*args, **kwargs)
    except TypeError:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError as error:
            raise MissingFunctionError(f"pumice.array's {name}: {error}. {_ADVICE}") from None
        raise
    if order == "C" and name not in _ORDERED and type(result) is Array and result._order:
        result = creation.copy(result)._in_order(None)
    if isinstance(out, tuple) and isinstance(result, tuple):
        return tuple(_stored(name, *pair) for pair in zip(out, result, strict=True))
    return _stored(name, out[0] if isinstance(out, tuple) else out, result)


def _stored(name: str, out: Any, result: Any) -> Any:
    if out is None:
        return result
    if out.shape != result.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} does not fit into {out.shape}")
    if isinstance(out, Array):
        return views.store(name, out, creation.copy(result))
    np.copyto(out, np.asarray(result))
    return out


def _array(obj: Any, dtype: Any = None, *, ndmin: int = 0, copy: bool | None = True) -> Array:
    x = array(obj, dtype, copy=copy)
    return x if x.ndim >= ndmin else reshape(x, (1,) * (ndmin - x.ndim) + x.shape)


def _asanyarray(a: Any, dtype: Any = None, order: Any = None) -> Array:
    """An order in memory changes no element, and Dask assigns through no reshape."""
    return to_array(a, dtype=dtype)


def _ravel_multi_index(multi_index: Any, dims: Any) -> Array:
    name, flat = "ravel_multi_index", to_array(0)
    sizes = shape_of(name, dims)
    if len(multi_index) != len(sizes):
        raise ShapeError(f"{name}: shape {sizes} needs {len(sizes)} indices")
    for index, size in zip(map(to_array, multi_index), sizes, strict=True):
        require_kind(name, index.dtype, "iu")
        index = astype(index, INT64)
        if reductions.any((index < 0) | (index >= size)):
            raise InputError(f"{name}: an index is out of bounds for shape {sizes}")
        flat = flat * size + index
    return flat


_FOR_DASK: dict[str, Callable[..., Array]] = {
    "numpy.array": _array,
    "numpy.asanyarray": _asanyarray,
    "numpy.ravel_multi_index": _ravel_multi_index,
}
"""Its assignment, `min`, `max`, `argmin` and `argmax` call these."""


@cache
def _lookup(namespace: Any, name: str, label: str) -> Callable[..., Any]:
    if label in _FOR_DASK:
        return _FOR_DASK[label]
    if name not in namespace.__all__:
        raise _missing(label)
    return getattr(namespace, name)  # type: ignore[no-any-return]


def call_function(
    root: ModuleType,
    function: Any,
    types: Iterable[type],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    if not all(kind in (Array, np.ndarray) or issubclass(kind, NumberTracer) for kind in types):
        return NotImplemented
    name, label = function.__name__, f"{function.__module__}.{function.__name__}"
    if function.__module__ not in ("numpy", "numpy.linalg", "numpy.fft"):
        raise _missing(label)
    extension = function.__module__.partition(".")[2]
    namespace = getattr(root, extension) if extension else root
    ours = _lookup(namespace, name, label)
    args, kwargs = list(args), dict(kwargs)
    for key in _by_position(function, ours)[len(args) :] if kwargs else ():
        if key not in kwargs:
            break
        args.append(kwargs.pop(key))
    return call(name, ours, args, kwargs)


@cache
def _by_position(theirs: Callable[..., Any], ours: Callable[..., Any]) -> list[str]:
    """NumPy's names for our leading parameters. The standard gives some of them others."""
    own = [x for x in inspect.signature(ours).parameters.values() if x.kind < x.VAR_POSITIONAL]
    with suppress(ValueError):  # a function in C may have no signature
        names = list(inspect.signature(theirs).parameters)
        pairs = zip(names, own, strict=False)
        return [name for name, _ in takewhile(lambda x: x[0] != "out", pairs)]
    return []


def call_ufunc(
    root: ModuleType, ufunc: np.ufunc, method: str, inputs: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    name = ufunc.__name__
    if (name, method) == ("add", "at") and isinstance(inputs[0], Array):
        return add_at(*inputs)
    if not all(isinstance(x, OPERANDS) for x in inputs):
        return NotImplemented
    if method in ("reduce", "accumulate"):
        kwargs.setdefault("axis", 0)
    if method == "reduce" and name in _REDUCTIONS:
        return call(f"{name}.reduce", getattr(root, _REDUCTIONS[name]), inputs, kwargs)
    if method == "accumulate" and name in ("add", "multiply"):
        return call(f"{name}.accumulate", getattr(root, f"cum{_REDUCTIONS[name]}"), inputs, kwargs)
    if method == "accumulate" and name in ("maximum", "minimum"):
        return call(
            f"{name}.accumulate", lambda x, axis: running(name, name, x, axis), inputs, kwargs
        )
    if ufunc in COMPARISONS and type(inputs[0]) is np.ndarray and is_narrow():
        # In `np.sqrt(2) < x`, NumPy has made an array of its scalar by now.
        inputs = [inputs[0][()], *inputs[1:]]
    if method == "outer":
        a, b = (array_beside(x, inputs) for x in inputs)
        inputs = reshape(a, a.shape + (1,) * b.ndim), b
    elif method != "__call__":
        raise _missing(f"{name}.{method}")
    function, out, where = _lookup(root, name, name), kwargs.get("out"), kwargs.pop("where", True)
    if (dtype := kwargs.pop("dtype", None)) is not None:
        inputs = _for_dtype(ufunc, inputs, checked(dtype, inputs))
    if where is not True and (out is None or ufunc.nout > 1):
        raise _missing(f"{name} with `where` but no `out`")

    def applied(*operands: Any) -> Any:
        result = function(*operands)
        if out is None or ufunc.nout > 1 or ufunc.signature:
            return result
        result = broadcast_to(result, broadcast_shapes(result.shape, out[0].shape))
        return result if where is True else searching.where(where, result, out[0])

    return call(name, function if ufunc.signature else applied, inputs, kwargs)


def _for_dtype(ufunc: np.ufunc, inputs: Sequence[Any], dtype: DType) -> list[Array]:
    """In the dtypes of NumPy's loop that gives `dtype`."""
    given = [
        x.__class__ if x.__class__ in (int, float, complex) else array_beside(x, dtype).dtype
        for x in inputs
    ]
    signature: Any = (*[None] * ufunc.nin, *[dtype] * ufunc.nout)
    try:
        wanted = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)
    except TypeError as error:
        raise ArgumentError(str(error)) from None
    return [to_array(x, own) for x, own in zip(inputs, wanted, strict=False)]
