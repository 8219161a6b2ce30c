"""Qwen3.5. Most of its layers are gated delta layers, and the others gate their attention."""

import functools
import operator

from pumice import ops
from pumice.graph.value import Value
from pumice.llm.checkpoint import Delta
from pumice.llm.models.layers import Layer, split
from pumice.ops.arithmetic import sqrt
from pumice.ops.indexing import unstack
from pumice.ops.nn.activation import softplus, swish
from pumice.ops.nn.linear_attention import linear_attention

_LEAST_SQUARE = 1e-6


def mix(layer: Layer, x: Value) -> Value:
    own, normed = layer.config.layers[layer.number], layer.norm(x, "attn_norm")
    return _delta(layer, own, normed) if isinstance(own, Delta) else _attention(layer, normed)


def feed_forward(layer: Layer, x: Value) -> Value:
    return layer.feed_forward(layer.norm(x, "post_attention_norm"))


def _attention(layer: Layer, x: Value) -> Value:
    doubled, keys, values = layer.project(x)
    queries, gates = unstack(split(doubled, 2), -2)
    attended = layer.attend(*layer.norm_heads(queries, keys), values)
    return layer.linear(attended * ops.sigmoid(ops.reshape(gates, attended.shape)), "attn_output")


def _delta(layer: Layer, own: Delta, x: Value) -> Value:
    mixed, gates, rates, steps = layer.linears(x, "attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha")
    mixed, width = swish(_convolved(layer, mixed, own.taps)), own.key_heads * own.key_size
    queries, keys = (_unit_heads(ops.slice_axis(mixed, 2, i, i + width), own) for i in (0, width))
    values = split(ops.slice_axis(mixed, 2, 2 * width, mixed.shape[2]), own.value_heads)
    decays = softplus(steps + layer.vector("ssm_dt.bias")) * layer.vector("ssm_a")
    by_head = (ops.expand_dims(x, [3]) for x in (decays, ops.sigmoid(rates)))
    queries, keys, values, decays, rates = (
        ops.expand_dims(ops.permute(x, (1, 0, 2, 3)), [3])
        for x in (queries * own.key_size**-0.5, keys, values, *by_head)
    )
    state, read = linear_attention(queries, keys, values, layer.cache.state(1), decays, rates)
    layer.cache.keep(1, state)
    read = layer.norm(ops.permute(ops.squeeze(read, [3]), (1, 0, 2, 3)), "ssm_norm")
    return layer.linear(ops.reshape(read, gates.shape) * swish(gates), "ssm_out")


def _convolved(layer: Layer, x: Value, taps: int) -> Value:
    """Each channel over its last few tokens."""
    known, length = ops.concat([layer.cache.state(0), x], 1), x.shape[1]
    layer.cache.keep(0, ops.slice_axis(known, 1, length, known.shape[1]))
    weights = unstack(layer.vector("ssm_conv1d.weight"))
    terms = (ops.slice_axis(known, 1, i, i + length) * weights[i] for i in range(taps))
    return functools.reduce(operator.add, terms)


def _unit_heads(x: Value, own: Delta) -> Value:
    """Of length 1, and repeated for the heads of the values."""
    x = split(x, own.key_heads)
    x = x / sqrt(ops.reduce("add", x * x, [-1]) + _LEAST_SQUARE)
    axis, times = 2 if own.is_tiled else 3, own.value_heads // own.key_heads
    x = ops.broadcast_to(ops.expand_dims(x, [axis]), (*x.shape[:axis], times, *x.shape[axis:]))
    return ops.reshape(x, (*x.shape[:2], own.value_heads, own.key_size))
