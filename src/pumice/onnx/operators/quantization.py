"""Quantising, dequantising, and integer matmuls and convolutions."""

from typing import Any

from pumice import ops
from pumice.core import dtypes, sizes
from pumice.core.blocks import FORMATS
from pumice.core.dtypes import FLOAT32, INT8, UINT8, DType
from pumice.core.errors import ModelError, ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.graph.value import check_rank
from pumice.onnx.operators.nn import conv_pool
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value
from pumice.ops.quant import gguf, narrow
from pumice.ops.quant.quantization import (
    centered,
    dequantize,
    dynamic_quantize,
    over_blocks,
    to_codes,
    widen,
)


def spread(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """Line a scale or a zero point up with `x`. There is one in all, or along `axis`."""
    parameter = widen(parameter)
    if sizes.product(parameter.shape) == 1:
        return ops.reshape(parameter, ())
    axis = ops.normalize_axis(axis, x.ndim)
    if block and parameter.ndim == x.ndim:
        return over_blocks(parameter, axis, block, x.shape[axis])
    if block or parameter.shape != (x.shape[axis],):
        raise ShapeError(
            f"scales or zero points of {describe(parameter.shape)} do not fit "
            f"axis {axis} of {describe(x.shape)}"
        )
    return ops.reshape(parameter, (x.shape[axis], *[1] * (x.ndim - 1 - axis)))


def _require_dtype(zero: Value | None, dtype: DType) -> None:
    if zero is not None and zero.dtype != dtype:
        raise ShapeError(f"a zero point of {zero.dtype} does not fit codes of {dtype}")


def _float_dtype(dtype: DType) -> DType:
    if not dtypes.is_float(dtype):
        raise ModelError(f"cannot dequantise to {dtype}")
    return dtype


@operator("QuantizeLinear")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_of(output_dtype) if output_dtype else zero.dtype if zero else UINT8
    _require_dtype(zero, dtype)
    if dtype not in dtypes.NARROW and not (dtypes.is_integer(dtype) and dtype.itemsize <= 2):
        raise ModelError(f"{dtype} is not a quantised type")
    division = dtype_of(precision) if precision else scale.dtype
    division = division if dtypes.is_float(division) else FLOAT32
    dividend, divisor = (
        ops.convert(ops.cast(operand, division), dtypes.working(division))
        for operand in (x, spread(scale, x, axis, block_size))
    )
    steps = ops.cast(dividend / ops.broadcast_to(divisor, x.shape), division)
    zero = zero and spread(zero, x, axis, block_size)
    return to_codes(ops.convert(steps, dividend.dtype), zero, dtype, saturate=bool(saturate))


@operator("DequantizeLinear")
def dequantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    _require_dtype(zero, x.dtype)
    scale = spread(scale, x, axis, block_size)
    dtype = _float_dtype(dtype_of(output_dtype) if output_dtype else scale.dtype)
    return dequantize(x, ops.convert(scale, dtype), zero and spread(zero, x, axis, block_size))


@operator("DequantizePacked")
def dequantize_packed(x: Value, *, format: str, shape: Ints, output_dtype: int = 1) -> Value:
    family, _, name = format.partition(":")
    if family != "gguf" or name not in FORMATS:
        raise UnsupportedError(f"the format {format!r} is not supported")
    check_rank(len(shape))
    return ops.cast(gguf.decode([x], name, tuple(shape)), _float_dtype(dtype_of(output_dtype)))


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    return list(dynamic_quantize(x))


def _per_row_or_column(parameter: Value, x: Value, axis: int) -> Value:
    """A scale or a zero point for each row of `x`, at `axis` -2, or for each column, at -1."""
    if parameter.ndim < 2 or sizes.product(parameter.shape) == 1:
        return spread(parameter, x, axis)
    if parameter.shape[-3 - axis] != 1:
        raise ShapeError(f"{describe(parameter.shape)} varies along the matmul's K axis")
    return parameter


def _centered_bytes(x: Value, zero: Value | None) -> Value:
    if x.dtype not in (INT8, UINT8):
        raise ShapeError(f"the operands must be int8 or uint8, got {x.dtype}")
    return centered(x, zero)


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    a_zero, b_zero = (
        a_zero and _per_row_or_column(a_zero, a, -2),
        b_zero and _per_row_or_column(b_zero, b, -1),
    )
    return ops.matmul(_centered_bytes(a, a_zero), _centered_bytes(b, b_zero))


def product_scale(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """What one step of the integer matmul of `a` and `b` is worth, in float32."""
    rows = ops.convert(_per_row_or_column(a_scale, a, -2), FLOAT32)
    columns = ops.convert(_per_row_or_column(b_scale, b, -1), FLOAT32)
    if min(a.ndim, b.ndim) == 1 and rows.ndim + columns.ndim > 1:
        return ops.squeeze(rows * columns, [-1 if b.ndim == 1 else -2])
    return rows * columns


def requantize(total: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    factor = scale / ops.convert(ops.reshape(y_scale, ()), FLOAT32)
    steps = ops.convert(total, FLOAT32) * ops.broadcast_to(factor, total.shape)
    return to_codes(steps, ops.reshape(y_zero, ()), y_zero.dtype)


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    if narrow.is_integer(a.dtype) and narrow.is_integer(b.dtype):
        total = matmul_integer(a, b, a_zero, b_zero)
    else:
        total = ops.matmul(
            centered(a, _per_row_or_column(a_zero, a, -2), FLOAT32),
            centered(b, _per_row_or_column(b_zero, b, -1), FLOAT32),
        )
    return requantize(total, product_scale(a, a_scale, b, b_scale), y_scale, y_zero)


@operator("ConvInteger")
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attributes: Any,
) -> Value:
    """The padding is the zero point, since that is taken off first."""
    x = _centered_bytes(x, x_zero and ops.reshape(x_zero, ()))
    weights = _centered_bytes(weights, w_zero and spread(w_zero, weights, 0))
    return conv_pool.conv(x, weights, **attributes)


@operator("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    total = conv_integer(x, weights, x_zero, w_zero, **attributes)
    total = total if bias is None else total + spread(bias, total, 1)
    return requantize(total, ops.reshape(x_scale, ()) * spread(w_scale, total, 1), y_scale, y_zero)
