"""Recurrent linear attention."""

import math

from pumice import ops
from pumice.core import dtypes
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import describe
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn.linear_attention import linear_attention

_RULES = {  # whether each takes a decay, and a beta
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}


@operator("LinearAttention")
def linear_attention_(
    q: Value,
    k: Value,
    v: Value,
    past: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    outputs: int,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
) -> list[Value]:
    if _RULES.get(update_rule) != (decay is not None, beta is not None):
        raise ModelError(f"{update_rule!r} is not the update rule for these inputs")
    heads, dtype = v_num_heads or kv_num_heads, dtypes.working(q.dtype)
    is_grouped = q_num_heads != kv_num_heads
    if min(q_num_heads, kv_num_heads, heads) < 1 or (v_num_heads and is_grouped):
        raise ModelError(f"cannot group {q_num_heads}, {kv_num_heads} and {heads} heads")
    batch, length, _ = q.shape

    def by_head(x: Value, count: int, rows: int = 1) -> Value:
        """[time, batch, heads, rows, features], from `count` heads, which are repeated to fit."""
        if x.ndim != 3 or x.shape[:2] != (batch, length) or x.shape[2] % (count * rows) != 0:
            raise ShapeError(f"{describe(x.shape)} is not {count * rows} heads for each query")
        if heads % count:
            raise ModelError(f"cannot share {count} heads among {heads}")
        tail = rows, x.shape[2] // (count * rows)
        x = ops.reshape(ops.permute(x, (1, 0, 2)), (length, batch, count, 1, *tail))
        x = ops.broadcast_to(x, (length, batch, count, heads // count, *tail))
        return ops.convert(ops.reshape(x, (length, batch, heads, *tail)), dtype)

    if q_num_heads % kv_num_heads:
        raise ModelError(f"cannot share {kv_num_heads} heads among {q_num_heads}")
    queries = by_head(q, kv_num_heads, q_num_heads // kv_num_heads)
    keys, values = by_head(k, kv_num_heads), by_head(v, heads)
    shape = batch, heads, keys.shape[-1], values.shape[-1]
    past = past or ops.full(shape, 0, q.dtype)
    if past.shape != shape:
        raise ShapeError(f"the state must be {describe(shape)}, not {describe(past.shape)}")
    decay = decay and by_head(decay, heads)
    if decay is not None and decay.shape[-1] != 1 and decay.shape[-1] != keys.shape[-1]:
        raise ShapeError("it takes one decay for each head, or one for each feature of its keys")
    if beta is not None:
        beta = by_head(ops.broadcast_to(beta, (batch, length, heads)), heads)
    last, read, *history = linear_attention(
        queries,
        keys,
        values,
        ops.convert(past, dtype),
        decay,
        beta,
        history=outputs > 2,
    )
    read = read * (scale or 1 / math.sqrt(int(keys.shape[-1])))
    read, *history = (ops.permute(x, (1, 0, 2, 3, 4)) for x in (read, *history))
    result = ops.reshape(read, (batch, length, heads * read.shape[3] * read.shape[4]))
    return [ops.convert(result, q.dtype), *(ops.convert(x, past.dtype) for x in (last, *history))]
