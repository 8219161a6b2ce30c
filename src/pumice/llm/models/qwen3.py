"""Qwen3, which normalises each head's queries and keys, and its mixture of experts."""

from pumice.graph.value import Value
from pumice.llm.models.experts import mixture
from pumice.llm.models.layers import Layer


def block(layer: Layer, x: Value) -> Value:
    queries, keys, values = layer.project(layer.norm(x, "attn_norm"))
    queries, keys = layer.norm(queries, "attn_q_norm"), layer.norm(keys, "attn_k_norm")
    x += layer.linear(layer.attend(queries, keys, values), "attn_output")
    normed, has_experts = (
        layer.norm(x, "ffn_norm"),
        layer.name("ffn_gate_inp.weight") in layer.weights,
    )
    return x + (mixture(layer, normed) if has_experts else layer.feed_forward(normed))
