"""Operators on quantised activations."""

from collections.abc import Callable
from typing import Any

from pumice import ops
from pumice.core.dtypes import FLOAT32, DType
from pumice.core.errors import ModelError
from pumice.onnx.operators import quantization
from pumice.onnx.operators.nn import activation, conv_pool
from pumice.onnx.operators.nn.softmax import flat_softmax, softmax
from pumice.onnx.operators.quantization import matmul_integer, product_scale, requantize
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.quant.quantization import dequantize, dynamic_quantize, quantize

operator("com.microsoft.QuantizeLinear")(quantization.quantize_linear)
operator("com.microsoft.DequantizeLinear")(quantization.dequantize_linear)


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, ops.reshape(scale, ()), zero and ops.reshape(zero, ()))


def _codes(x: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return quantize(x, ops.reshape(scale, ()), ops.reshape(zero or ops.constant(0, dtype), ()))


def _unary(function: Callable[..., Value]) -> Callable[..., Value]:
    def handler(
        x: Value,
        scale: Value,
        zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
        **attributes: Any,
    ) -> Value:
        return _codes(function(_real(x, scale, zero), **attributes), y_scale, y_zero, x.dtype)

    return handler


def _binary(function: str) -> Callable[..., Value]:
    def handler(
        a: Value,
        a_scale: Value,
        a_zero: Value | None,
        b: Value,
        b_scale: Value,
        b_zero: Value | None,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        y = ops.elementwise(function, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
        return _codes(y, y_scale, y_zero, a.dtype)

    return handler


def _in_either_layout(function: Callable[..., Value]) -> Callable[..., Value]:
    def handler(
        x: Value, *others: Value | None, channels_last: int = 0, **attributes: Any
    ) -> Value:
        if not channels_last:
            return function(x, *others, **attributes)
        y = function(ops.permute(x, (0, x.ndim - 1, *range(1, x.ndim - 1))), *others, **attributes)
        return ops.permute(y, (0, *range(2, x.ndim), 1))

    return handler


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    return flat_softmax(x, axis=axis) if opset < 13 else softmax(x, axis=axis)


def _mean(x: Value, *, axes: Ints = (), keepdims: int = 1) -> Value:
    return ops.mean(x, axes or range(x.ndim), keepdims=bool(keepdims))


for _name, _handler in {
    "Add": _binary("add"),
    "Mul": _binary("multiply"),
    "Sigmoid": _unary(ops.sigmoid),
    "LeakyRelu": _unary(activation.leaky_relu),
    "Softmax": _unary(_softmax),
    "ReduceMean": _unary(_mean),
    "AveragePool": _in_either_layout(_unary(conv_pool.average_pool)),
    "GlobalAveragePool": _in_either_layout(_unary(conv_pool.global_average_pool)),
    "Conv": _in_either_layout(quantization.qlinear_conv),
}.items():
    operator(f"com.microsoft.QLinear{_name}")(_handler)


@operator("com.microsoft.NhwcMaxPool")
def nhwc_max_pool(x: Value, **attributes: Any) -> Value:
    pool = _in_either_layout(lambda x: conv_pool.max_pool(x, outputs=1, **attributes)[0])
    return pool(x, channels_last=1)


@operator("com.microsoft.QLinearConcat")
def qlinear_concat(y_scale: Value, y_zero: Value, *operands: Value, axis: int) -> Value:
    if not operands or len(operands) % 3:
        raise ModelError("each tensor to concatenate needs a scale and a zero point")
    parts = [_real(*operands[i : i + 3]) for i in range(0, len(operands), 3)]
    return _codes(ops.concat(parts, axis), y_scale, y_zero, y_zero.dtype)


@operator("com.microsoft.QLinearWhere")
def qlinear_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    y = ops.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _codes(y, y_scale, y_zero, a.dtype)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = ops.convert(matmul_integer(a, b, a_zero, b_zero), FLOAT32)
    y = ops.convert(total * product_scale(a, a_scale, b, b_scale), a_scale.dtype)
    return y if bias is None else y + ops.broadcast_to(bias, y.shape)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("com.microsoft.QGemm")
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    a, b = ops.transpose(a) if transA else a, ops.transpose(b) if transB else b
    total = matmul_integer(a, b, a_zero, b_zero)
    total = total if c is None else total + ops.broadcast_to(c, total.shape)
    scale = product_scale(a, a_scale * alpha, b, b_scale)
    if y_scale is None:
        return ops.convert(total, FLOAT32) * scale
    return requantize(total, scale, y_scale, y_zero or ops.constant(0, a.dtype))
