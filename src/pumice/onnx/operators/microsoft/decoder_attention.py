"""The attention of language models, and the rotary embedding of its positions."""

import math

from pumice import ops
from pumice.core.dtypes import INT32
from pumice.core.errors import ModelError, ShapeError, UnsupportedError
from pumice.core.sizes import Size, describe
from pumice.graph.host import VariesError, host_number, host_sizes
from pumice.onnx.operators.microsoft.attention import split_features
from pumice.onnx.operators.nn import attention as standard
from pumice.onnx.operators.nn.attention import require_together
from pumice.onnx.registry import operator
from pumice.onnx.shared_buffers import is_shared
from pumice.ops import Value
from pumice.ops.nn.attention import attention, join_heads, look_up, split_heads, write_cache


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    """A single position is that of the first token. onnxruntime ignores `scale` too."""
    if position_ids.ndim < 2:
        position_ids = ops.reshape(position_ids, ()) + ops.arange(x.shape[-2], position_ids.dtype)
    if not rotary_embedding_dim:
        num_heads = int(x.shape[-1] // (2 * cos.shape[-1]))
    return standard.rotary_embedding(
        x,
        look_up(cos, position_ids),
        look_up(sin, position_ids),
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_keys: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_counts: Value | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 1e-6,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0,
    v_quant_type: str = "NONE",
) -> list[Value | None]:
    """`total_length` decides shapes, and `last_keys` (seqlens_k) stays on the device.

    A cache grows to `total_length`, or keeps its size if it is larger. Of one that shares its
    buffer with its output, only the new elements are written.
    """
    if k_scale or v_scale or {k_quant_type, v_quant_type} != {"NONE"}:
        raise UnsupportedError("a quantised cache is not supported")
    if sliding_window_cache:
        raise UnsupportedError("sliding_window_cache is not supported")
    require_together(key=k, value=v)
    require_together(past_key=past_key, past_value=past_value)
    heads = num_heads, kv_num_heads, kv_num_heads
    parts = [q, k, v] if k and v else split_features(q, _shares(q.shape[-1], heads))
    queries, keys, values = map(split_heads, parts, heads)
    queries = _normalized(queries, q_norm, q_norm_epsilon or qk_norm_epsilon)
    keys = _normalized(keys, k_norm, k_norm_epsilon or qk_norm_epsilon)

    batch, _, length, _ = queries.shape
    (total,) = host_sizes(total_length)
    if total < length:
        raise ShapeError(f"total_sequence_length is less than that of {describe(q.shape)}")
    counts = look_up(ops.arange(total), ops.reshape(last_keys, (batch, 1))) + 1
    if query_counts is not None:
        query_counts = ops.reshape(ops.convert(query_counts, INT32), (batch, 1))
    # In a first prompt that is padded on the right, there are fewer keys than tokens.
    query_start, key_start = (
        ops.maximum(counts - (query_counts or x.shape[2]), 0) for x in (queries, keys)
    )
    query_at = query_start + ops.arange(length)
    if do_rotary:
        if cos is None or sin is None:
            raise ModelError("do_rotary needs cos_cache and sin_cache")
        if position_ids is not None and query_counts is None and total == length > 0:
            # A first prompt counts on from the first position, and ignores the others.
            first = ops.gather(position_ids, [ops.constant(0)] * position_ids.ndim)
            position_ids = first + ops.convert(query_at, first.dtype)
        angles = [ops.expand_dims(look_up(x, position_ids or query_at), [1]) for x in (cos, sin)]
        queries, keys = (
            x
            if x.is_empty
            else ops.rotary_embedding(x, *angles, interleaved=rotary_interleaved > 0)
            for x in (queries, keys)
        )
    in_place = all(x and is_shared(x) and x.shape[2] >= total for x in (past_key, past_value))
    if past_key and past_value and in_place:
        starts = ops.squeeze(key_start, [1])
        caches = [write_cache(past_key, keys, starts), write_cache(past_value, values, starts)]
    elif past_key and past_value and _only_appends(past_key, keys, last_keys, total):
        caches = [ops.concat([past_key, keys], 2), ops.concat([past_value, values], 2)]
    else:
        pairs = (past_key, keys), (past_value, values)
        caches = [_cache(*pair, key_start, total) for pair in pairs]

    key_at = ops.positions(total, 3, 4)
    behind = ops.expand_dims(query_at, [1, 3]) - key_at
    masks = [bias and _first(bias, 3, total), key_at < ops.expand_dims(counts, [1, 2])]
    if causal:
        masks.append(behind >= 0)
    if 0 <= local_window_size < 2**31:
        masks.append(behind < local_window_size)
    if head_sink is not None:
        head_sink = ops.reshape(head_sink, (num_heads, 1, 1))
    sink = head_sink or (ops.constant(0, q.dtype) if smooth_softmax == 1 else None)
    keys, values = (_first(cache, 2, total) for cache in caches)
    if in_place:  # a NaN that was left in the buffer would survive a weight of 0
        is_filled = ops.positions(total, 2, 4) < ops.expand_dims(counts, [1, 2])
        keys, values = (ops.where(is_filled, x, 0) for x in (keys, values))
    done = attention(queries, keys, values, masks, scale=scale or None, softcap=softcap, sink=sink)
    scores = ops.where(ops.elementwise("equal", done.masked, -math.inf), 0, done.masked)
    shown = (None, scores, done.weights)[qk_output]
    return [join_heads(done.result), *caches, shown and ops.convert(shown, q.dtype)]


def _shares(width: Size, heads: tuple[int, ...]) -> list[Size]:
    return [width // sum(heads) * count for count in heads]


def _normalized(x: Value, weights: Value | None, epsilon: float) -> Value:
    return x if weights is None else ops.rms_norm(x, [-1], epsilon) * weights


def _first(x: Value, axis: int, count: Size) -> Value:
    if x.shape[axis] < count:
        raise ShapeError(f"{describe(x.shape)} is shorter than total_sequence_length")
    return ops.slice_axis(x, axis, 0, count)


def _only_appends(past: Value, new: Value, last_keys: Value, total: Size) -> bool:
    """Whether every sequence fills the cache. It can then grow in place."""
    if past.is_empty or new.is_empty or past.shape[2] + new.shape[2] != total:
        return False
    is_short = ~ops.elementwise("equal", ops.convert(last_keys, INT32), total - 1)
    try:
        return not host_number(
            ops.reduce("add", ops.convert(is_short, INT32), range(is_short.ndim)) > 0
        )
    except VariesError:
        return False


def _cache(past: Value | None, new: Value, starts: Value, total: Size) -> Value:
    """Zeros follow what is new: a NaN that was left in the buffer would survive a weight of 0."""
    past = past or ops.slice_axis(new, 2, 0, 0)
    room = max(total, past.shape[2])
    grown = ops.pad(past, [(0, 0), (0, 0), (0, room - past.shape[2]), (0, 0)])
    kept = ops.where(ops.positions(room, 2, 4) < ops.expand_dims(starts, [1, 2]), grown, 0)
    return write_cache(kept, new, ops.squeeze(starts, [1]))
