"""The dtypes that arrays hold, which are NumPy's own, and the functions that ask about them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pumice.array.core.defaults import default_float, narrowed
from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.core.errors import ArgumentError, InputError

COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
ALL = frozenset({*dtypes.ALL, COMPLEX64, COMPLEX128})
NUMBERS = (bool, int, float, complex)
"""Python's own. They have no dtype, and take that of the array beside them."""

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


_CANONICAL: dict[Any, DType] = {dtype: dtype for dtype in ALL}  # NumPy has two types of int64


def checked(spec: Any, beside: Any = None) -> DType:
    """The dtype that `spec` names, in native byte order.

    Python's `float` and `complex` name the default, unless that would round the data `beside`.
    """
    if spec is float or spec is complex:
        return narrowed(np.dtype(spec), beside)
    try:
        dtype: DType = np.dtype(spec)
    except TypeError as error:
        raise ArgumentError(str(error)) from None
    if (known := _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder("="))) is None:
        raise ArgumentError(f"an array on a device cannot hold {dtype}")
    return known


def kind(dtype: DType) -> str:
    """NumPy's letter, with bfloat16 among the floats."""
    return "f" if dtype.kind == "V" else dtype.kind


_kind = kind  # the standard gives `isdtype` an argument of that name


def inexact(dtype: DType) -> DType:
    """That of a mean."""
    return dtype if kind(dtype) in "fc" else default_float()


def _dtype_of(x: Any) -> DType:
    return checked(x if isinstance(x, type) else getattr(x, "dtype", x))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that these promote to, by NumPy's rules and the default float."""
    given = [checked(x) if isinstance(x, str) else x for x in arrays_and_dtypes]
    return narrowed(numpy_result_type(*given), *given)


def numpy_result_type(*arrays_and_dtypes: Any) -> DType:
    """For what is cached or builds a graph, and so must not depend on the default float."""
    given = [x.__class__() if x.__class__ in NUMBERS else _dtype_of(x) for x in arrays_and_dtypes]
    if any(x == dtypes.BFLOAT16 for x in given):  # before ml_dtypes 0.7, a float would widen it
        given = [0 if type(x) is float else COMPLEX64 if type(x) is complex else x for x in given]
    try:
        return checked(np.result_type(*given))
    except TypeError:
        raise ArgumentError(f"{' and '.join(map(str, given))} have no common dtype") from None


def can_cast(from_: Any, to: Any, /, casting: Any = "safe") -> bool:
    return bool(np.can_cast(_dtype_of(from_), checked(to), casting))


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return bool(checked(dtype) == checked(kind))
    if kind not in _KINDS:
        raise InputError(f"isdtype: {kind!r} is not one of {', '.join(map(repr, _KINDS))}")
    return _kind(checked(dtype)) in _KINDS[kind]


@dataclass(frozen=True)
class FloatInfo:
    """NumPy's has NumPy's scalars, which would promote an array where Python's do not."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    tiny: float
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    dtype = _dtype_of(type)
    if kind(dtype) not in "fc":
        raise InputError(f"finfo: {dtype} is not a float")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    numbers = (info.eps, info.max, info.min, info.smallest_normal, info.smallest_normal)
    eps, most, least, normal, tiny = map(float, numbers)
    return FloatInfo(info.bits, eps, most, least, normal, tiny, info.dtype)


def iinfo(type: Any, /) -> np.iinfo[Any]:
    dtype = _dtype_of(type)
    if not dtypes.is_integer(dtype):
        raise InputError(f"iinfo: {dtype} is not an integer")
    return np.iinfo(dtype)
