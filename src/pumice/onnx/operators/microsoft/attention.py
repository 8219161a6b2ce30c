"""The attention of encoders and of older decoders, where padding is masked by a large number."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pumice import ops
from pumice.core.dtypes import FLOAT32, INT32
from pumice.core.errors import ModelError, ShapeError, UnsupportedError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_sizes
from pumice.onnx.operators.microsoft.activation import plus
from pumice.onnx.operators.nn.attention import require_together
from pumice.onnx.operators.quantization import matmul_integer, product_scale
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn.attention import attention, join_heads, split_heads, write_cache
from pumice.ops.shaping import part_count

_LOWEST = float(np.finfo(np.float32).min)
_ROTARY_BASE = 10_000


def split_features(x: Value, widths: Sequence[Size]) -> list[Value]:
    if sum(widths) != x.shape[-1] or any(width < 0 for width in widths):
        raise ShapeError(f"cannot split the last axis of {describe(x.shape)} as {describe(widths)}")
    return [ops.slice_axis(x, x.ndim - 1, *ends) for ends in pairwise([0, *accumulate(widths)])]


def _unstacked(x: Value, axis: int) -> list[Value]:
    return [ops.take(x, ops.constant(i), axis) for i in range(part_count(x.shape[axis]))]


@operator("com.microsoft.Attention")
def attention_(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    **attributes: Any,
) -> list[Value | None]:
    packed = plus(ops.matmul(x, weights), bias)
    return _self_attention(packed, mask, past, attention_bias, past_length, **attributes)


@operator("com.microsoft.QAttention")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value | None]:
    steps = ops.convert(matmul_integer(x, weights, x_zero, weight_zero), FLOAT32)
    product = ops.convert(steps * product_scale(x, x_scale, weights, weight_scale), bias.dtype)
    return _self_attention(plus(product, bias), mask, past, **attributes)


def _self_attention(
    packed: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Ints = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Value | None]:
    """Attention after its projection. `past`, and the second result, stack keys and values."""
    parts = split_features(packed, qkv_hidden_sizes or [packed.shape[-1] // 3] * 3)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    past_key, past_value = _unstacked(past, 0) if past else (None, None)
    if not past_present_share_buffer:
        past_length = None
    elif past and past_length is None:
        raise ModelError("a shared buffer needs past_sequence_length")
    if do_rotary:
        start = _past_length(past_key, past_length)
        q, k = (_rotated(x, start, rotary_embedding_dim) for x in (q, k))
    result, keys, values, _ = _attend(
        q, k, v, mask, attention_bias, past_key, past_value, past_length, **attributes
    )
    if keys.shape != values.shape:
        return [result, None]
    return [result, ops.concat([ops.expand_dims(x, [0]) for x in (keys, values)], 0)]


def _rotated(x: Value, start: Size, width: int) -> Value:
    """With the angles of GPT-NeoX."""
    width = width or int(x.shape[-1])
    if width > x.shape[-1]:
        raise ShapeError(f"cannot rotate {width} elements of each head of {describe(x.shape)}")
    speeds = ops.constant(_ROTARY_BASE ** (-np.arange(0, width, 2) / width), FLOAT32)
    angles = ops.convert(ops.positions(x.shape[2], 0, 2) + start, FLOAT32) * speeds
    cos, sin = (ops.convert(ops.elementwise(f, angles), x.dtype) for f in ("cos", "sin"))
    return ops.rotary_embedding(x, cos, sin)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Value]:
    if cache_indirection is not None:
        raise UnsupportedError("cache_indirection is not supported")
    parts = [part for x in filter(None, (q, k, v)) for part in _unpacked(x)]
    if len(parts) != 3:
        raise ModelError(f"the inputs hold {len(parts)} tensors, not queries, keys and values")
    heads = [split_heads(part, num_heads) for part in parts]
    if bias is not None:
        biases = split_features(bias, [num_heads * x.shape[3] for x in heads])
        for i, (x, own) in enumerate(zip(heads, biases, strict=True)):
            if parts[i].ndim == 3:  # what is already in heads comes from a cache, with its bias
                heads[i] = x + ops.reshape(own, (num_heads, 1, x.shape[3]))
    q, k, v = heads
    return _attend(q, k, v, mask, attention_bias, past_key, past_value, past_length, **attributes)


def _unpacked(x: Value) -> list[Value]:
    """Five axes are [batch, sequence, heads, tensors, features]."""
    if x.ndim != 5:
        return [x]
    shape = (*x.shape[:2], x.shape[2] * x.shape[4])
    return [ops.reshape(part, shape) for part in _unstacked(x, 3)]


def _past_length(past: Value | None, given: Value | None) -> Size:
    if past is None:
        return 0
    (length,) = past.shape[2:3] if given is None else host_sizes(given)
    if not 0 <= length <= past.shape[2]:
        raise ShapeError(f"past_sequence_length is outside the cache of {describe(past.shape)}")
    return length


def _attend(
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    past_length: Value | None,
    *,
    mask_filter_value: float = -10_000,
    scale: float = 0,
    unidirectional: int = 0,
) -> list[Value]:
    """The result, the two caches and the scores. With `past_length`, caches keep their size."""
    require_together(past_key=past_key, past_value=past_value)
    start = _past_length(past_key, past_length)
    total = start + keys.shape[2]

    def appended(past: Value | None, new: Value) -> Value:
        if past is None:
            return new
        if past_length is None:
            return ops.concat([past, new], 2)
        if total > past.shape[2]:
            raise ShapeError(f"the cache of {describe(past.shape)} is full")
        return write_cache(past, new, ops.constant(start, INT32))

    caches = appended(past_key, keys), appended(past_value, values)
    penalty = ops.constant(0, FLOAT32)
    if mask is not None:
        penalty = ops.where(_is_kept(mask, queries, start, total), penalty, mask_filter_value)
    if unidirectional:
        # The last query sees every key, even where there are more new keys than queries.
        row, last = ops.positions(queries.shape[2], 2, 4), queries.shape[2] - 1
        is_ahead = (ops.positions(total, 3, 4) > row + start) & (row < last)
        penalty = ops.where(is_ahead, _LOWEST, penalty)
    keys, values = (ops.slice_axis(cache, 2, 0, total) for cache in caches)
    masks = bias, penalty if mask or unidirectional else None
    attended = attention(queries, keys, values, masks, scale=scale or None)
    return [join_heads(attended.result), *caches, ops.convert(attended.masked, queries.dtype)]


def _is_kept(mask: Value, queries: Value, start: Size, total: Size) -> Value:
    """Which keys each query sees, from any of the forms of a mask."""
    batch, _, length, _ = queries.shape
    if mask.ndim in (2, 3):
        return ops.expand_dims(mask > 0, [1] if mask.ndim == 3 else [1, 2])
    if mask.ndim == 4 and min(mask.shape[2:]) >= max(total, start + length):
        return ops.slice_axis(ops.slice_axis(mask, 2, start, start + length), 3, 0, total) > 0
    if mask.ndim != 1 or mask.shape[0] not in (batch, 2 * batch, 3 * batch + 2):
        raise ShapeError(f"{describe(mask.shape)} is not a mask for {describe(queries.shape)}")

    def bounds(first: Size) -> Value:
        part = ops.slice_axis(ops.convert(mask, INT32), 0, first, first + batch)
        return ops.expand_dims(part, [1, 2, 3])

    key_at = ops.positions(total, 3, 4)
    is_kept = key_at < bounds(0)
    return is_kept & (key_at >= bounds(batch)) if mask.shape[0] == 2 * batch else is_kept
