"""Matmuls and convolutions, with the steps that onnxruntime fuses into them."""

from collections.abc import Callable, Sequence
from typing import Any

from pumice import ops
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.onnx.operators.microsoft.activation import fast_gelu, plus
from pumice.onnx.operators.nn import activation, conv_pool, matmul
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn.activation import elu, leaky_relu, softplus

_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "": lambda x: x,
    "Clip": ops.clip,
    "Elu": elu,
    "HardSigmoid": lambda x, alpha, beta: activation.hard_sigmoid(x, alpha=alpha, beta=beta),
    "HardSwish": activation.hard_swish,
    "LeakyRelu": leaky_relu,
    "ParametricSoftplus": lambda x, alpha, beta: alpha * softplus(beta * x),
    "Relu": ops.relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * ops.elementwise("tanh", beta * x),
    "Selu": lambda x, alpha, gamma: gamma * elu(x, alpha),
    "Sigmoid": ops.sigmoid,
    "Softplus": softplus,
    "Softsign": lambda x: x / (1 + ops.elementwise("absolute", x)),
    "Tanh": lambda x: ops.elementwise("tanh", x),
    "ThresholdedRelu": lambda x, alpha: activation.thresholded_relu(x, alpha=alpha),
}


def _activated(x: Value, name: str, parameters: Sequence[float]) -> Value:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the fused activation {name!r} is not supported")
    return _ACTIVATIONS[name](x, *parameters)


@operator("com.microsoft.FusedMatMul")
@operator("com.microsoft.TransposeMatMul")
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    product = ops.matmul(_arranged(a, transBatchA, transA), _arranged(b, transBatchB, transB))
    return product if alpha == 1 else product * alpha


def _arranged(x: Value, rows_first: int, transposed: int) -> Value:
    if rows_first:
        if x.ndim < 3:
            raise ShapeError(f"{describe(x.shape)} has no batch to transpose")
        x = ops.permute(x, (*range(1, x.ndim - 1), 0, x.ndim - 1))
    return ops.transpose(x) if transposed and x.ndim > 1 else x


@operator("com.microsoft.FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Value:
    given = [x for x in (activation_alpha, activation_beta, activation_gamma) if x is not None]
    return _activated(matmul.gemm(a, b, c, **attributes), activation, given)


@operator("com.microsoft.GemmFastGelu")
def gemm_fast_gelu(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return fast_gelu(ops.matmul(x, weights), bias)


@operator("com.microsoft.FusedConv")
def fused_conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    result = plus(conv_pool.conv(x, weights, bias, **attributes), residual)
    return _activated(result, activation, activation_params)


@operator("com.microsoft.NhwcConv")
def nhwc_conv(x: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    """The weights have their channels last too."""
    return channels_last(
        conv_pool.conv(channels_first(x), channels_first(weights), bias, **attributes)
    )


def channels_first(x: Value) -> Value:
    return ops.permute(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def channels_last(x: Value) -> Value:
    return ops.permute(x, (0, *range(2, x.ndim), 1))
