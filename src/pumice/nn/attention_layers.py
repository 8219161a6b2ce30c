"""Attention, and rotary position embeddings."""

from typing import Any

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.elementwise import choose_between
from pumice.core import dtypes
from pumice.core.errors import InputError, ShapeError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.linear import Linear
from pumice.nn.modules import Module
from pumice.ops.nn import attention as steps


def _with_fixed_heads(x: Value) -> Value:
    batch, heads, length, head_size = x.shape
    return ops.reshape(x, (batch, int(heads), length, int(head_size)))


def _attention(*operands: Any, causal: bool, scale: float | None) -> Value:
    queries, keys, values = map(_with_fixed_heads, operands[:3])
    rows, columns = queries.shape[2], keys.shape[2]
    masks = [operands[3]]
    if causal:
        masks.append(ops.positions(columns, 1, 2) <= ops.positions(rows, 0, 2) + (columns - rows))
    return steps.attention(queries, keys, values, masks, scale=scale, narrows=True).result


def attention(
    queries: Any,
    keys: Any,
    values: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
) -> Array:
    """Of [batch, heads, length, head_size]. Keys and values may have fewer heads, which are shared.

    `mask` broadcasts to [batch, heads, queries, keys]: bools are true where a key takes part, and
    floats are added. With `causal`, the last query sees all keys, and each before it one fewer.
    """
    queries = checks.floats("attention", queries)
    keys, values = (checks.floats("attention", x, queries) for x in (keys, values))
    checks.require_shape("attention", queries, "batch", "heads", "length", "head_size")
    batch, _, _, head_size = queries.shape
    checks.require_shape("attention's keys", keys, batch, "heads", "length", head_size)
    checks.require_shape("attention's values", values, *keys.shape[:3], "head_size")
    if not head_size or not keys.shape[1]:
        raise ShapeError(f"attention: keys of shape {list(keys.shape)} have no features")
    if mask is not None:
        require_kind("attention's mask", (mask := xp.asarray(mask)).dtype, "bf")
    factor = None if scale is None else float(scale)
    return record(_attention, queries, keys, values, mask, causal=bool(causal), scale=factor)


def _rotary(x: Value, places: Value, *, base: float, interleaved: bool) -> Value:
    dtype, pairs = dtypes.working(x.dtype), int(x.shape[-1]) // 2
    speeds = ops.constant(base ** (-np.arange(pairs) / pairs), dtype)
    angles = ops.expand_dims(ops.convert(places, dtype), [-1]) * speeds
    cos, sin = (ops.convert(ops.elementwise(name, angles), x.dtype) for name in ("cos", "sin"))
    x = ops.reshape(x, (*x.shape[:-1], 2 * pairs))
    return ops.rotary_embedding(x, cos, sin, interleaved=interleaved)


def rotary(
    x: Any, /, positions: Any = None, *, base: float = 10_000.0, interleaved: bool = False
) -> Array:
    """Rotates pairs of features of [..., length, head_size] by angles that grow with position.

    `positions` broadcast to [..., length], and count from 0 unless given. A pair has a feature
    from each half or, if `interleaved`, two neighbours.
    """
    checks.require_shape("rotary", x := checks.floats("rotary", x), "...", "length", "head_size")
    if x.shape[-1] % 2 or not x.shape[-1]:
        raise ShapeError(f"rotary: {x.shape[-1]} features do not make pairs")
    places = xp.arange(x.shape[-2], dtype=xp.int32) if positions is None else xp.asarray(positions)
    require_kind("rotary's positions", places.dtype, "iuf")
    base = checks.real("rotary", "base", base, 1)
    return record(_rotary, x, places, base=base, interleaved=bool(interleaved))


def _split(x: Value, *, heads: int) -> Value:
    return steps.split_heads(x, heads)


def _with_key_mask(mask: Array | None, key_mask: Array, shape: tuple[int, ...]) -> Array:
    require_kind("MultiHeadAttention's key_mask", key_mask.dtype, "b")
    checks.require_shape("MultiHeadAttention's key_mask", key_mask, *shape)
    kept = key_mask[:, None, None]
    if mask is None:
        return kept
    return choose_between(kept, mask, False if mask.dtype == dtypes.BOOL else -np.inf)


class MultiHeadAttention(Module):
    """Over [batch, length, width]. With `key_heads`, that many keys and values are shared."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        key_heads: int | None = None,
        context_width: int | None = None,
        causal: bool = False,
        rotary: bool = False,
        rotary_base: float = 10_000.0,
        bias: bool = True,
    ) -> None:
        self.heads = checks.count(self, "heads", heads)
        self.key_heads = heads if key_heads is None else checks.count(self, "key_heads", key_heads)
        if checks.count(self, "width", width) % heads or heads % self.key_heads:
            raise InputError(
                f"MultiHeadAttention: {heads} heads must divide the width, {width}, and be a "
                f"multiple of the {self.key_heads} key heads"
            )
        self.causal, self.rotary, self.rotary_base = bool(causal), bool(rotary), rotary_base
        source, shared = context_width or width, width // heads * self.key_heads
        self.query = Linear(width, width, bias=bias)
        self.key, self.value = Linear(source, shared, bias=bias), Linear(source, shared, bias=bias)
        self.output = Linear(width, width, bias=bias)

    def forward(
        self, x: Any, context: Any = None, *, key_mask: Any = None, mask: Any = None
    ) -> Array:
        """Keys and values come from `context`, or else from `x`.

        `key_mask` is [batch, keys], and false for padding. `mask` is that of `attention`, with all
        four axes, since fewer could be read in two ways.
        """
        x = xp.asarray(x)
        context = x if context is None else xp.asarray(context)
        checks.require_shape(self, x, "batch", "length", self.query.weight.shape[1])
        checks.require_shape(self, context, x.shape[0], "length", self.key.weight.shape[1])
        if mask is not None:
            mask = xp.asarray(mask)
            checks.require_shape(
                "MultiHeadAttention's mask", mask, "batch", "heads", "queries", "keys"
            )
        if key_mask is not None:
            mask = _with_key_mask(mask, xp.asarray(key_mask), context.shape[:2])
        queries = record(_split, self.query(x), heads=self.heads)
        keys, values = (
            record(_split, f(context), heads=self.key_heads) for f in (self.key, self.value)
        )
        if self.rotary:
            count = context.shape[1]
            places = xp.arange(count - x.shape[1], count, dtype=xp.int32)
            queries = rotary(queries, places, base=self.rotary_base)
            keys = rotary(keys, base=self.rotary_base)
        attended = attention(queries, keys, values, mask=mask, causal=self.causal)
        return xp.asarray(self.output(record(steps.join_heads, attended)))
