"""The operators and methods of `Array`. Most are functions of `pumice.array` under other names."""

import operator
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from pumice.array import protocols
from pumice.array.core import conversion, interchange, views
from pumice.array.core.conversion import OPERANDS
from pumice.array.core.ndarray import Array
from pumice.array.functions import (
    creation,
    elementwise,
    indexing,
    manipulation,
    reductions,
    sorting,
)
from pumice.core.errors import ArgumentError, InputError

_Function = Callable[..., Any]

_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
_UNARY = {"neg": "negative", "pos": "positive", "abs": "abs", "invert": "bitwise_invert"}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_UNRELATED = (type(None), str, bytes, dict, set, frozenset, slice)
_ARITHMETIC = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "divmod": "divmod",
    "pow": "pow",
    "matmul": "matmul",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
}
_FUNCTIONS = (
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "conj", "conjugate"),
    *("cumprod", "cumsum", "diagonal", "dot", "max", "mean", "min", "nonzero", "prod", "ravel"),
    *("repeat", "round", "squeeze", "std", "sum", "swapaxes", "take", "trace", "var"),
)
"""Those that are methods too, with the same name and arguments."""


def _unary(function: _Function) -> _Function:
    return lambda self: function(self)


def _binary(function: _Function) -> _Function:
    def method(self: Array, other: Any, /) -> Any:
        return function(self, other) if isinstance(other, OPERANDS) else NotImplemented

    return method


def _equality(function: _Function, *, if_unrelated: bool) -> _Function:
    """As in NumPy, no element equals None, a string, or an object that defines no `==`."""

    def method(self: Array, other: Any, /) -> Any:
        if isinstance(other, OPERANDS):
            return function(self, other)
        compare: object = type(other).__eq__
        if isinstance(other, _UNRELATED) or compare is object.__eq__:
            return conversion.scalar(creation.full_like(self, if_unrelated, dtype=bool))
        return NotImplemented

    return method


def _reflected(function: _Function) -> _Function:
    def method(self: Array, other: Any, /) -> Any:
        return function(other, self) if isinstance(other, OPERANDS) else NotImplemented

    return method


def _in_place(name: str, function: _Function) -> _Function:
    def method(self: Array, other: Any, /) -> Any:
        if not isinstance(other, OPERANDS):
            return NotImplemented
        result = function(self, other)
        return result if self._is_scalar else views.store(name, self, result)

    return method


def _method(name: str, function: _Function) -> _Function:
    def method(self: Array, /, *args: Any, **kwargs: Any) -> Any:
        return protocols.call(name, function, (self, *args), kwargs)

    method.__doc__ = f"As `pumice.array.{name}`."
    return method


def _set_real(self: Array, value: Any) -> None:
    elementwise.real(self)[...] = value


def _set_imag(self: Array, value: Any) -> None:
    if self.dtype.kind != "c":
        raise ArgumentError(f"an array of {self.dtype} has no imaginary part to assign to")
    elementwise.imag(self)[...] = value


def _to_device(self: Array, device: Any, /, *, stream: None = None) -> Array:
    if stream is not None:
        raise InputError("to_device: there are no streams")
    return conversion.to_array(self, device="auto" if device is None else device)


def _reshape(self: Array, *shape: Any, **kwargs: Any) -> Any:
    arguments = self, shape[0] if len(shape) == 1 else shape
    return protocols.call("reshape", manipulation.reshape, arguments, kwargs)


def _transpose(self: Array, *axes: Any) -> Array:
    return manipulation.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)


def _copy(self: Array, order: str = "C") -> Any:
    return protocols.call("copy", conversion.duplicate, [self], {"order": order})


def _sort(self: Array, axis: int = -1) -> None:
    self[...] = sorting.sort(self, axis)


def _reduce(self: Array) -> tuple[Any, ...]:
    if self._is_scalar:
        return operator.getitem, (creation.copy(self), ())
    return creation.asarray, (np.asarray(self),)


_OTHERS: Mapping[str, Any] = {
    "T": property(manipulation.permute_dims),
    "mT": property(manipulation.matrix_transpose),
    "real": property(elementwise.real, _set_real),
    "imag": property(elementwise.imag, _set_imag),
    "copy": _copy,
    "flatten": lambda self: manipulation.reshape(self, -1, copy=True),
    "reshape": _reshape,
    "sort": _sort,
    "to_device": _to_device,
    "transpose": _transpose,
    "_follow": views.follow,
    "__contains__": lambda self, value: bool(reductions.any(self == value)),
    "__copy__": conversion.duplicate,
    "__deepcopy__": lambda self, memo: conversion.duplicate(self),
    "__dlpack__": interchange.to_dlpack,
    "__dlpack_device__": interchange.dlpack_device,
    "__getitem__": indexing.get,
    "__reduce__": _reduce,
    "__setitem__": indexing.put,
}


def attach(namespace: ModuleType) -> None:
    """`namespace` is `pumice.array`, which calls this once it has all its functions."""

    def array_namespace(self: Array, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise InputError(f"the array API has no version {api_version!r} that Pumice follows")
        return namespace

    def array_ufunc(self: Array, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return protocols.call_ufunc(namespace, ufunc, method, inputs, kwargs)

    def array_function(self: Array, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return protocols.call_function(namespace, function, types, args, kwargs)

    functions = vars(namespace)
    methods = {
        **_OTHERS,
        **{name: _method(name, functions[name]) for name in _FUNCTIONS},
        **{f"__{key}__": _unary(functions[name]) for key, name in _UNARY.items()},
        **{f"__{key}__": _binary(functions[name]) for key, name in _COMPARISONS.items()},
        "__eq__": _equality(functions["equal"], if_unrelated=False),
        "__ne__": _equality(functions["not_equal"], if_unrelated=True),
        "__array_namespace__": array_namespace,
        "__array_ufunc__": array_ufunc,
        "__array_function__": array_function,
    }
    for key, name in _ARITHMETIC.items():
        methods[f"__{key}__"] = _binary(functions[name])
        methods[f"__r{key}__"] = _reflected(functions[name])
        if key != "divmod":
            methods[f"__i{key}__"] = _in_place(name, functions[name])
    for name, method in methods.items():
        setattr(Array, name, method)
