"""Convolution and pooling."""

from dataclasses import replace

import numpy as np

from pumice import ops
from pumice.core import sizes
from pumice.core.dtypes import INT64
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.value import in_order
from pumice.onnx.operators.shaping import Ints, along_channels
from pumice.onnx.registry import operator
from pumice.ops import Sliding, Value
from pumice.ops.nn.conv_transpose import conv_transpose_by_windows


def sliding_of(
    x: Value,
    extents: Ints,
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str,
    ceil_mode: int = 0,
) -> Sliding:
    rank = len(extents)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    padding: list[tuple[Size, Size]] = [(0, 0)] * rank
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        padding = []
        for size, extent, stride, dilation in zip(
            x.shape[2:], extents, strides, dilations, strict=False
        ):
            last = (sizes.ceil_divide(size, stride) - 1) * stride
            total = max(last + (extent - 1) * dilation + 1 - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            padding.append((before, total - before))
    elif auto_pad not in ("NOTSET", "VALID", ""):
        raise ModelError(f"{auto_pad!r} is not a kind of padding")
    elif pads and auto_pad != "VALID":
        padding = list(zip(pads[:rank], pads[rank:], strict=True))
    overhang = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    return Sliding(tuple(extents), tuple(strides), tuple(dilations), tuple(padding), overhang)


@operator("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sliding = sliding_of(
        x, window_extents(weights, kernel_shape), strides, dilations, pads, auto_pad
    )
    return with_bias(ops.conv(x, weights, sliding, group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    """Odd padding is split as opset 11 says. The text before it contradicts itself."""
    is_same = auto_pad in ("SAME_UPPER", "SAME_LOWER")
    extents = window_extents(weights, kernel_shape)
    sliding = sliding_of(x, extents, strides, dilations, pads, "VALID" if is_same else auto_pad)
    spans, rank = sliding.window(x, first_axis=2).spans, len(extents)
    if len(output_padding) not in (0, rank) or len(output_shape) not in (0, rank, rank + 2):
        raise ShapeError(f"the output's padding or shape does not match {describe(x.shape)}")
    padding = []
    for i, (size, stride) in enumerate(zip(x.shape[2:], sliding.strides, strict=True)):
        (before, after), extra = sliding.padding[i], output_padding[i] if output_padding else 0
        if output_shape or is_same:
            length = output_shape[i - rank] if output_shape else size * stride
            total = (size - 1) * stride + spans[i] + extra - length
            cut = max(total, 0)  # a result that is too short grows only at its end
            before = cut // 2 if auto_pad == "SAME_UPPER" else cut - cut // 2
            after = total - before
        padding.append((before, after - extra))
    sliding = replace(sliding, padding=tuple(padding))
    convolve = ops.conv_transpose if _is_finite_constant(weights) else conv_transpose_by_windows
    return with_bias(convolve(x, weights, sliding, group), bias)


def _is_finite_constant(x: Value) -> bool:
    """Quantised weights count too, although a barrier keeps them from folding."""
    for node in in_order([x], lambda node: node.footprint is not None):
        is_derived = node.primitive.foldable or isinstance(node.primitive, p.OptimizationBarrier)
        if node.footprint is None and not (node.inputs and is_derived):
            return False
    return sizes.fixed_count(x.shape) is not None and bool(np.isfinite(evaluate([x], {})[0]).all())


def window_extents(weights: Value, kernel_shape: Ints) -> Ints:
    extents = [int(size) for size in weights.shape[2:]]
    if kernel_shape and list(kernel_shape) != extents:
        raise ShapeError(
            f"weights of {describe(weights.shape)} are no window of {list(kernel_shape)}"
        )
    return extents


def with_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + along_channels(bias, x)


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    outputs: int,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> list[Value]:
    sliding = sliding_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if outputs < 2:
        return [ops.max_pool(x, sliding)]
    indices, space = ops.max_pool_indices(x, sliding), x.shape[2:]
    if storage_order:
        indices = _column_major(indices, space)
    planes = ops.arange(x.shape[0] * x.shape[1], INT64) * sizes.product(space)
    starts = ops.reshape(planes, (*x.shape[:2], *[1] * len(space)))
    return [ops.max_pool(x, sliding), starts + indices]


def _column_major(indices: Value, shape: Shape) -> Value:
    result = ops.constant(0, indices.dtype)
    for size in reversed(shape):
        outer = indices / size
        result, indices = result * size + (indices - outer * size), outer
    return result


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sliding = sliding_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return ops.average_pool(x, sliding, count_padding=bool(count_include_pad))


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    sliding = sliding_of(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return ops.lp_pool(x, sliding, p)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    return ops.vector_norm(x, range(2, x.ndim), p)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce("maximum", x, range(2, x.ndim))
