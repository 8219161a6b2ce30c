"""Llama, Mistral and SmolLM. Qwen2 only adds biases to the queries, keys and values."""

from pumice.graph.value import Value
from pumice.llm.models.layers import Layer


def block(layer: Layer, x: Value) -> Value:
    attended = layer.attend(*layer.project(layer.norm(x, "attn_norm")))
    x += layer.linear(attended, "attn_output")
    return x + layer.feed_forward(layer.norm(x, "ffn_norm"))
