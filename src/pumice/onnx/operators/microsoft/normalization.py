"""The norms, with the additions and embeddings that come before them."""

from typing import Any

from pumice import ops
from pumice.core.dtypes import FLOAT32, INT32
from pumice.core.errors import ModelError
from pumice.onnx.operators.microsoft import fused_matmul
from pumice.onnx.operators.microsoft.activation import plus
from pumice.onnx.operators.nn.attention import require_together
from pumice.onnx.operators.nn.normalization import group_normalization, layer_normalization
from pumice.onnx.operators.shaping import along_channels, trailing_axes
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value
from pumice.ops.nn.activation import swish
from pumice.ops.nn.attention import look_up
from pumice.ops.quant.quantization import dequantize


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """onnxruntime puts it in the default domain, where ONNX calls it RMSNormalization."""
    squares = ops.mean(x * x, trailing_axes(x, axis))
    factor = 1 / ops.elementwise("sqrt", squares + epsilon)
    result = ops.convert(x * factor, scale.dtype) * ops.broadcast_to(scale, x.shape)
    return [result, ops.convert(factor, dtype_of(stash_type))]


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    total = plus(x, skip, bias)
    return [*layer_normalization(total, gamma, beta, epsilon=epsilon), total]


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    total = plus(x, skip, bias)
    result, factor = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return [result, ops.full(factor.shape, 0, FLOAT32), factor, total]


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    rows = _embeddings(ids, position_ids, segment_ids, words, positions, segments)
    total = plus(*rows)
    return [layer_normalization(total, gamma, beta, epsilon=epsilon)[0], _ones(mask, ids), total]


@operator("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    *parameters: Value,
    epsilon: float = 1e-12,
) -> list[Value]:
    """`parameters` are the scales of the five tensors from `words` on, then their zero points."""
    rows = _embeddings(ids, None, segment_ids, words, positions, segments)
    word, *others, gamma, beta = (
        dequantize(codes, ops.reshape(scale, ()), ops.reshape(zero, ()))
        for codes, scale, zero in zip(
            (*rows, gamma, beta), parameters[:5], parameters[5:], strict=True
        )
        if codes is not None
    )
    result = layer_normalization(plus(word, *others), gamma, beta, epsilon=epsilon)[0]
    return [result, _ones(mask, ids)]


def _embeddings(
    ids: Value,
    position_ids: Value | None,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
) -> tuple[Value, Value, Value | None]:
    require_together(segment_ids=segment_ids, segment_embedding=segments)
    _, length = ids.shape
    return (
        look_up(words, ids),
        look_up(positions, position_ids or ops.arange(length)),
        segments and segment_ids and look_up(segments, segment_ids),
    )


def _ones(mask: Value | None, ids: Value) -> Value:
    """How many each row of `mask` has. Without a mask there are none, as in onnxruntime."""
    mask = ops.broadcast_to(mask or ops.constant(0, INT32), ids.shape)
    ones = ops.convert(ops.elementwise("equal", mask, 1), INT32)
    return ops.reduce("add", ones, [1], keepdims=False)


@operator("com.microsoft.GroupNorm")
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    if activation not in (0, 1):
        raise ModelError(f"activation must be 0 for none or 1 for SiLU, not {activation}")
    planar = ops.convert(fused_matmul.channels_first(x) if channels_last else x, gamma.dtype)
    result = group_normalization(planar, gamma, beta, num_groups=groups, epsilon=epsilon)
    result = ops.convert(swish(result) if activation else result, x.dtype)
    return fused_matmul.channels_last(result) if channels_last else result


@operator("com.microsoft.SkipGroupNorm")
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> list[Value]:
    if skip.ndim == 2:
        skip = ops.expand_dims(skip, [1, 2] if channels_last else [2, 3])
    total = plus(x, skip, bias if channels_last else bias and along_channels(bias, x))
    return [group_norm(total, gamma, beta, channels_last=channels_last, **attributes), total]
