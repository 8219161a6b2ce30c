"""Arrays that are stored in a few bits an element, and that kernels decode as they read."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from pumice import ops
from pumice.array.core.arguments import integer, require_kind
from pumice.array.core.conversion import ArrayLike, Coded, astype
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.contractions import matmul
from pumice.array.functions.creation import asarray
from pumice.array.functions.elementwise import clip, maximum, minimum, rint
from pumice.array.functions.manipulation import reshape
from pumice.array.functions.padding import pad
from pumice.array.functions.searching import where
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, INT32, UINT8, UINT32, DType
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.value import Value
from pumice.ops.arithmetic import bitcast, coded
from pumice.ops.quant import narrow, quantization
from pumice.ops.quant.packing import pack

_FORMATS: dict[str, DType] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("int8", "uint8", "int4", "uint4", "int2", "uint2"),
        *("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"),
    )
}


def _format(name: str) -> DType:
    if name not in _FORMATS:
        raise InputError(f"{name!r} is not one of the formats {', '.join(_FORMATS)}")
    return _FORMATS[name]


def _block(block: Any) -> int | None:
    if block is not None and (block := integer("quantize", block)) < 1:
        raise InputError(f"a block cannot have {block} elements")
    return block  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Quantized(Coded):
    """Stands for `(code - zero) * scale`. Every function and kernel takes it as that array.

    `codes` is uint32, with the first of a word in its lowest bits, and each row begins a word.
    `scales` and `zeros` have no axes, or an element for each `block` along the last axis.
    """

    codes: Array
    scales: Array
    zeros: Array | None
    format: str
    shape: tuple[int, ...]
    block: int | None = None

    def __post_init__(self) -> None:
        if not self.shape:
            raise ShapeError("a quantised array has at least one axis")
        *rows, length = self.shape
        words = (*rows, -(-length * dtypes.bits(_format(self.format)) // 32))
        if self.codes.dtype != UINT32 or not dtypes.is_float(self.scales.dtype):
            raise ArgumentError("codes are uint32, and scales are floats")
        blocks = () if _block(self.block) is None else (*rows, -(-length // (self.block or 1)))
        for name, wanted in (("codes", words), ("scales", blocks), ("zeros", blocks)):
            if (x := getattr(self, name)) is not None and x.shape != wanted:
                raise ShapeError(f"{name} must have shape {wanted}, not {x.shape}")

    @property
    def dtype(self) -> DType:
        return self.scales.dtype

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.codes, self.scales, self.zeros) if x is not None)

    @property
    def T(self) -> Array:
        return self.decoded().T

    def __matmul__(self, other: Any) -> Array:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return matmul(other, self)

    def decoded(self) -> Array:
        parts = self.codes, self.scales, self.zeros, self.shape[-1]
        return record(_dequantize, *parts, dtype=_FORMATS[self.format], block=self.block)


def _spread(x: Value | None, block: int | None, length: Size) -> Any:
    return (
        x if x is None or block is None else quantization.over_blocks(x, x.ndim - 1, block, length)
    )


def _dequantize(
    codes: Value,
    scales: Value,
    zeros: Value | None,
    length: Size,
    *,
    dtype: DType,
    block: int | None,
) -> Value:
    codes, scales, zeros = coded(codes), coded(scales), zeros and coded(zeros)
    words = bitcast(codes, INT32 if narrow.is_signed(dtype) else UINT32)
    numbers = quantization.decode_words(words, dtype, length)
    return quantization.dequantize(numbers, *(_spread(x, block, length) for x in (scales, zeros)))


def _quantize(
    x: Value, scales: Value, zeros: Value | None, *, dtype: DType, block: int | None
) -> Value:
    scales, zeros = (_spread(y, block, x.shape[-1]) for y in (scales, zeros))
    steps = ops.convert(x, FLOAT32) / ops.convert(scales, FLOAT32)
    return pack(bitcast(quantization.to_codes(steps, zeros, dtype), UINT8), dtypes.bits(dtype))


def _greatest(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]


def quantize(x: ArrayLike, /, format: str, *, block: int | None = None) -> Quantized:
    """With a scale for each `block` elements along the last axis, or one for all.

    Unsigned formats get zero points too, and span a block's range and 0. The others are symmetric.
    """
    x, dtype, block = asarray(x), _format(format), _block(block)
    require_kind("quantize", x.dtype, "f")
    if not x.ndim or not x.size:
        raise ShapeError(f"quantize: an array of shape {x.shape} has no rows")
    blocks, axis = astype(x, FLOAT32), None if block is None else -1
    if block is not None:
        padded = pad(blocks, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)])
        blocks = reshape(padded, (*x.shape[:-1], -1, block))
    low, high = minimum(blocks.min(axis), 0), maximum(blocks.max(axis), 0)
    is_unsigned, is_whole = format.startswith("u"), narrow.is_integer(dtype)
    greatest = narrow.integer_limits(dtype)[1] if is_whole else _greatest(dtype)
    step = high / greatest - low / greatest if is_unsigned else maximum(high, -low) / greatest
    scales = astype(step, x.dtype)
    scales = where(scales == 0, 1, scales)
    zeros = astype(clip(rint(-low / scales), 0, greatest), UINT8) if is_unsigned else None
    codes = record(_quantize, x, scales, zeros, dtype=dtype, block=block).compute()
    return Quantized(
        codes, scales.compute(), None if zeros is None else zeros.compute(), format, x.shape, block
    )


def dequantize(x: Quantized, /) -> Array:
    """It is lazy: a matmul or a kernel that reads it dequantises it on the way."""
    if not isinstance(x, Quantized):
        raise ArgumentError(f"dequantize takes what `quantize` gives, not a {type(x).__name__}")
    return x.decoded()
