"""Llama, Mistral and SmolLM. Qwen2 only adds biases to the queries, keys and values."""

from pumice.graph.value import Value
from pumice.llm.models.layers import Layer


def mix(layer: Layer, x: Value) -> Value:
    attended = layer.attend(*layer.project(layer.norm(x, "attn_norm")))
    return layer.linear(attended, "attn_output")


def feed_forward(layer: Layer, x: Value) -> Value:
    return layer.feed_forward(layer.norm(x, "ffn_norm"))
