"""Element types. They are NumPy's own, with ml_dtypes' bfloat16 and narrow types."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]
NDArray = np.ndarray[Any, Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (BFLOAT16, FLOAT16, FLOAT32, FLOAT64)
ALL = (BOOL, *INTEGERS, *FLOATS)
NARROW: tuple[DType, ...] = tuple(
    np.dtype(getattr(ml_dtypes, name))
    for name in (
        *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
        *("float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
    )
)
"""For storage only, one to a byte: they can be moved and bitcast, but not computed with."""
BY_NAME = {dtype.name: dtype for dtype in (*ALL, *NARROW)}


def is_float(dtype: DType) -> bool:
    return dtype in FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu"


def is_16_bit_float(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def working(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: 16-bit floats are for storage only."""
    return FLOAT32 if is_16_bit_float(dtype) else dtype


def carrier(dtype: DType) -> DType:
    """The type of the registers that hold `dtype` in a kernel."""
    return UINT8 if dtype in NARROW else working(dtype)


def bits(dtype: DType) -> int:
    """What one element takes when packed."""
    return {"float4_e2m1fn": 4, "int4": 4, "uint4": 4, "int2": 2, "uint2": 2}.get(
        dtype.name, 8 * dtype.itemsize
    )


def limits(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value, which for floats are the infinities."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
