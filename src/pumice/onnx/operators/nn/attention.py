"""Attention, its cache, and the rotary embedding of its positions."""

import math
from typing import Any

from pumice import ops
from pumice.core.dtypes import BOOL, INT32
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import Size, describe
from pumice.onnx.containers import Subgraph
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value
from pumice.ops.nn.attention import attention, join_heads, split_heads, weigh, write_cache


def require_together(**inputs: Value | None) -> None:
    if len({value is None for value in inputs.values()}) > 1:
        raise ModelError(f"{' and '.join(inputs)} must be given together")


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
    heads = split_heads(x, num_heads)
    if 2 * cos.shape[-1] != (rotary_embedding_dim or heads.shape[-1]):
        raise ShapeError(f"{describe(cos.shape)} needs one angle for two rotated features")
    if position_ids is not None:
        cos, sin = ops.take(cos, position_ids, 0), ops.take(sin, position_ids, 0)
    cos, sin = ops.expand_dims(cos, [-3]), ops.expand_dims(sin, [-3])
    result = ops.rotary_embedding(heads, cos, sin, interleaved=bool(interleaved))
    return result if x.ndim == 4 else join_heads(result)


@operator("Attention", since=24)
def attention_(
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
    queries = split_heads(q, q_num_heads)
    keys, values = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    query_at = ops.positions(queries.shape[2], 2, 4)
    require_together(past_key=past_key, past_value=past_value)
    if key_counts is not None:
        key_counts = ops.expand_dims(ops.convert(key_counts, INT32), [1, 2, 3])
    if past_key is not None and past_value is not None:
        keys, values = ops.concat([past_key, keys], 2), ops.concat([past_value, values], 2)
        query_at = query_at + past_key.shape[2]
    elif key_counts is not None:
        query_at = query_at + (key_counts - queries.shape[2])
    key_at = ops.positions(keys.shape[2], 3, 4)

    masks = [mask and _pad_mask(mask, keys.shape[2]), key_counts and key_at < key_counts]
    ahead = 0 if is_causal else right_window_size
    for distance, most in ((key_at - query_at, ahead), (query_at - key_at, left_window_size)):
        if 0 <= most < 2**31:
            masks.append(distance <= most)
    result, *stages = attention(queries, keys, values, masks, scale=scale, softcap=softcap)
    result = ops.convert(result if q.ndim == 4 else join_heads(result), q.dtype)
    return [result, keys, values, ops.convert(stages[qk_matmul_output_mode], q.dtype)]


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
    return attention_(q, k, v, mask, past_key, past_value, **attributes)


def _pad_mask(mask: Value, length: Size) -> Value:
    """Keys past the end of a mask take no part."""
    if not mask.ndim or mask.shape[-1] >= length:
        return mask
    widths = [(0, 0)] * (mask.ndim - 1)
    fill = False if mask.dtype == BOOL else -math.inf
    return ops.pad(mask, [*widths, (0, length - mask.shape[-1])], fill)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    if mode not in ("linear", "circular"):
        raise ModelError(f"mode must be linear or circular, not {mode!r}")
    axis = ops.normalize_axis(axis, cache.ndim)
    if axis == 0:
        raise ModelError("the axis of the sequence cannot be that of the batch")
    starts = starts or ops.constant(0, INT32)
    return write_cache(cache, update, starts, axis, wrap=mode == "circular")


@operator("ai.onnx.preview.FlexAttention")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    prob_mod: Subgraph | None = None,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    """Unlike in Attention, a wholly masked row gives NaN."""
    scores = ops.attention_scores(q, k, scale)
    if softmax_precision is not None:
        scores = ops.convert(scores, dtype_of(softmax_precision))
    weights = ops.softmax(_modified(scores, score_mod), [-1])
    return weigh(_modified(weights, prob_mod), v)


def _modified(x: Value, modifier: Subgraph | None) -> Value:
    match [x] if modifier is None else modifier(x):
        case [Value() as result] if result.dtype == x.dtype and result.shape == x.shape:
            return result
    raise ModelError(f"a modifier must give one tensor of {x.dtype} {describe(x.shape)}")
