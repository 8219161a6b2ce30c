"""Convolution and pooling."""

from pumice import ops
from pumice.core import sizes
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import Size, describe
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Sliding, Value


def _sliding(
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
    extents = [int(size) for size in weights.shape[2:]]
    if kernel_shape and list(kernel_shape) != extents:
        raise ShapeError(
            f"weights of {describe(weights.shape)} are no window of {list(kernel_shape)}"
        )
    result = ops.conv(x, weights, _sliding(x, extents, strides, dilations, pads, auto_pad), group)
    if bias is None:
        return result
    return result + ops.reshape(bias, (weights.shape[0], *[1] * len(extents)))


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
) -> Value:
    return ops.max_pool(x, _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode))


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
    sliding = _sliding(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return ops.average_pool(x, sliding, count_padding=bool(count_include_pad))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return ops.mean(x, range(2, x.ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return ops.reduce("maximum", x, range(2, x.ndim))
