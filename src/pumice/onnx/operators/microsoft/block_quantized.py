"""Operators whose weights are quantised in blocks."""

import numpy as np

from pumice import ops
from pumice.core import sizes
from pumice.core.dtypes import FLOAT32, UINT8
from pumice.core.errors import ModelError, ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.quant.gguf import from_nibbles
from pumice.ops.quant.packing import shift_left, shift_right
from pumice.ops.quant.quantization import (
    dequantize,
    dequantize_blocks,
    over_blocks,
    pick_rows,
    widen,
    widen_packed,
)

_INT8_LEVEL = 4
_FLOAT4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_BNB_LEVELS = {
    0: np.concatenate([_FLOAT4, -_FLOAT4]),
    1: np.array(  # NormalFloat: quantiles of the normal distribution
        [
            *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
            *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
        ]
    ),
}


def _require_packed(data: Value, bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported")
    if data.dtype != UINT8:
        raise ShapeError(f"packed weights must be uint8, got {data.dtype}")
    if block_size < 1 or block_size * bits % 8:
        raise ModelError(f"{block_size} is not a size of blocks")


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Value,
    b: Value,
    scale: Value,
    zero: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` allows `a` to be rounded, and does not ask for it."""
    if weight_prepacked:
        raise UnsupportedError("weights that are prepacked for CUDA are not supported")
    _require_packed(b, bits, block_size)
    if a.shape[-1:] != (K,):
        raise ShapeError(f"cannot multiply {describe(a.shape)} by weights with K = {K}")
    a, blocks = ops.reshape(a, (*a.shape[:-1], K)), sizes.ceil_divide(K, block_size)

    def k_major(parameter: Value) -> Value:
        parameter = ops.reshape(parameter, (N, blocks))
        if groups is None:
            return over_blocks(parameter, 1, block_size, K)
        return ops.take(parameter, ops.reshape(groups, (K,)), 1)

    if b.is_empty:  # it stands for a projection that is left out
        y = ops.full((*a.shape[:-1], N), 0, a.dtype)
    else:
        b, weights = ops.reshape(b, (N, blocks, block_size * bits // 8)), None
        if is_whole := zero is None or zero.dtype == UINT8:
            zero = zero and ops.reshape(zero, (N, sizes.ceil_divide(blocks * bits, 8)))
            if bits == 4 and groups is None:
                weights = from_nibbles(b, scale, zero, is_coarse=accuracy_level == _INT8_LEVEL)
            zero = zero and widen_packed(zero, bits, blocks)
        if weights is None and is_whole and groups is None:
            weights = dequantize_blocks(b, bits, scale, zero)
        if weights is None:
            zero = ops.constant(1 << bits - 1, a.dtype) if zero is None else k_major(zero)
            codes = widen_packed(ops.reshape(b, (N, blocks * b.shape[2])), bits, K)
            weights = dequantize(codes, k_major(scale), zero)
        y = ops.matmul(a, ops.transpose(ops.slice_axis(weights, 1, 0, K)))
    return y if bias is None else y + ops.broadcast_to(bias, y.shape)


@operator("com.microsoft.MatMulBnb4")
def matmul_bnb4(
    a: Value,
    b: Value,
    scale: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    _require_packed(b, 4, block_size)
    if quant_type not in _BNB_LEVELS:
        raise ModelError(f"{quant_type} is not a type of quantisation")
    b, scale = (
        ops.reshape(b, ((N * K + 1) // 2,)),
        ops.reshape(scale, (sizes.product(scale.shape),)),
    )
    codes = widen_packed(shift_left(b, 4) | shift_right(b, 4), 4, N * K)  # the high half is first
    levels = ops.gather(ops.constant(_BNB_LEVELS[quant_type], FLOAT32), [codes])
    weights = ops.reshape(dequantize(levels, over_blocks(scale, 0, block_size, N * K)), (N, K))
    return ops.matmul(a, ops.transpose(weights) if transB else weights)


@operator("com.microsoft.GatherBlockQuantized")
def gather_block_quantized(
    data: Value,
    indices: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    gather_axis, axis = (ops.normalize_axis(n, data.ndim) for n in (gather_axis, quantize_axis))
    if scale.ndim != data.ndim or (zero is not None and zero.ndim != data.ndim):
        raise ShapeError(f"the scales and zero points must have rank {data.ndim}, as the data has")
    # Rows are picked before they are decoded, or `cpu` would decode the whole table at each call.
    rows = indices if gather_axis == 0 and axis != 0 and scale.shape[0] == data.shape[0] else None
    if data.dtype == UINT8:
        _require_packed(data, bits, block_size)
        if zero is not None and zero.shape[-1] != sizes.ceil_divide(scale.shape[-1] * bits, 8):
            raise ShapeError("the zero points do not match the scales")
        codes = widen_packed(data, bits, data.shape[-1] * 8 // bits, rows)
        zero = zero and widen_packed(zero, bits, scale.shape[-1], rows)
    else:
        codes, zero = widen(data, rows), zero and widen(zero, rows)
    axis += codes.ndim - data.ndim
    length = codes.shape[axis]
    scale = over_blocks(pick_rows(scale, rows), axis, block_size or int(length), length)
    zero = zero and over_blocks(zero, axis, block_size, length)
    if zero is None and data.dtype == UINT8:
        zero = ops.constant(1 << bits - 1, scale.dtype)
    result = dequantize(codes, scale, zero)
    return result if rows is not None else ops.take(result, indices, gather_axis)
