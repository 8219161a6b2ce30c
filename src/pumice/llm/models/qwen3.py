"""Qwen3, which normalises each head's queries and keys, and its mixture of experts."""

from pumice.graph.value import Value
from pumice.llm.models.experts import mixture
from pumice.llm.models.layers import Layer


def mix(layer: Layer, x: Value) -> Value:
    queries, keys, values = layer.project(layer.norm(x, "attn_norm"))
    return layer.linear(layer.attend(*layer.norm_heads(queries, keys), values), "attn_output")


def feed_forward(layer: Layer, x: Value) -> Value:
    normed = layer.norm(x, "ffn_norm")
    has_experts = layer.name("ffn_gate_inp.weight") in layer.weights
    return mixture(layer, normed) if has_experts else layer.feed_forward(normed)
