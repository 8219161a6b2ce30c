"""Attention, and the rotary embedding of its positions."""

import math
from typing import Any

from pumice import ops
from pumice.core.dtypes import BOOL, INT32
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import describe
from pumice.onnx.registry import operator
from pumice.ops import Value


def _split_heads(x: Value, heads: int) -> Value:
    """[batch, heads, sequence, features], from that or from [batch, sequence, all features]."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or heads < 1 or x.shape[2] % heads != 0:
        raise ShapeError(f"cannot split {describe(x.shape)} into {heads} heads")
    return ops.permute(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _join_heads(x: Value) -> Value:
    batch, heads, length, features = x.shape
    return ops.reshape(ops.permute(x, (0, 2, 1, 3)), (batch, length, heads * features))


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = _split_heads(x, num_heads)
    if 2 * cos.shape[-1] != (rotary_embedding_dim or heads.shape[-1]):
        raise ShapeError(f"{describe(cos.shape)} needs one angle for two rotated features")
    if position_ids is not None:
        cos, sin = ops.take(cos, position_ids, 0), ops.take(sin, position_ids, 0)
    cos, sin = ops.expand_dims(cos, [-3]), ops.expand_dims(sin, [-3])
    result = ops.rotary_embedding(heads, cos, sin, interleaved=bool(interleaved))
    return result if x.ndim == 4 else _join_heads(result)


@operator("Attention", since=24)
def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    key_counts: Value | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    softmax_precision: int = 1,
) -> list[Value]:
    """Whatever `softmax_precision` says, softmax is in float32, or in float64 for such inputs."""
    queries = _split_heads(q, q_num_heads)
    keys, values = _split_heads(k, kv_num_heads), _split_heads(v, kv_num_heads)
    query_at = ops.positions(queries.shape[2], 2, 4)
    if (past_key is None) != (past_value is None):
        raise ModelError("past keys and past values must be given together")
    if key_counts is not None:
        key_counts = ops.expand_dims(ops.convert(key_counts, INT32), [1, 2, 3])
    if past_key is not None and past_value is not None:
        keys, values = ops.concat([past_key, keys], 2), ops.concat([past_value, values], 2)
        query_at = query_at + past_key.shape[2]
    elif key_counts is not None:
        query_at = query_at + (key_counts - queries.shape[2])
    key_at = ops.positions(keys.shape[2], 3, 4)

    scores = ops.attention_scores(queries, keys, scale)
    masked = capped = softcap * ops.elementwise("tanh", scores / softcap) if softcap else scores
    if mask is not None:
        masked = ops.mask_scores(masked, _pad_mask(mask, scores))
    if key_counts is not None:
        masked = ops.mask_scores(masked, key_at < key_counts)
    ahead = 0 if is_causal else right_window_size
    for distance, most in ((key_at - query_at, ahead), (query_at - key_at, left_window_size)):
        if 0 <= most < 2**31:
            masked = ops.mask_scores(masked, distance <= most)
    result, weights = ops.attend(masked, values)
    result = ops.convert(result if q.ndim == 4 else _join_heads(result), q.dtype)
    shown = (scores, capped, masked, weights)[qk_matmul_output_mode]
    return [result, keys, values, ops.convert(shown, q.dtype)]


@operator("Attention", until=23)
def attention_with_broadcast_mask(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    """Before opset 24, a mask of one column is repeated for all keys, and not padded."""
    if mask is not None:
        length = k.shape[-2] + (0 if past_key is None else past_key.shape[-2])
        mask = ops.broadcast_to(mask, (*mask.shape[:-1], length))
    return attention(q, k, v, mask, past_key, past_value, **attributes)


def _pad_mask(mask: Value, scores: Value) -> Value:
    """Keys past the end of a mask take no part."""
    if not mask.ndim or mask.shape[-1] >= scores.shape[-1]:
        return mask
    widths = [(0, 0)] * (mask.ndim - 1)
    fill = False if mask.dtype == BOOL else -math.inf
    return ops.pad(mask, [*widths, (0, scores.shape[-1] - mask.shape[-1])], fill)
