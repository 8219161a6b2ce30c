"""Operators that change the element type."""

from pumice import ops
from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.core.errors import ModelError, ShapeError
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value, arithmetic
from pumice.ops.quant import narrow
from pumice.ops.quant.quantization import widen
from pumice.ops.rounding import as_stored

_ROUNDINGS: dict[str, narrow.Rounding] = {"up": "up", "down": "down", "nearest": "nearest"}


def _cast(x: Value, dtype: DType, saturate: int, round_mode: str) -> Value:
    x = x if dtype in dtypes.FLOATS else as_stored(x)
    if round_mode not in _ROUNDINGS:
        raise ModelError(f"{round_mode!r} is not a mode of rounding")
    if x.dtype == dtype:
        return x
    x = widen(x) if x.dtype in dtypes.NARROW else x
    if dtype in dtypes.NARROW:
        return narrow.encode(x, dtype, saturate=bool(saturate), rounding=_ROUNDINGS[round_mode])
    return ops.cast(x, dtype)


@operator("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(x, dtype_of(to), saturate, round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _cast(x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtype_of(to)
    if dtypes.bits(x.dtype) != dtypes.bits(dtype):
        raise ShapeError(f"cannot read the bits of {x.dtype} as {dtype}")
    return arithmetic.bitcast(x, dtype)
