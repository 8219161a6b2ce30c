"""Gemma 3, which also normalises what each part of a layer adds."""

from functools import partial

from pumice import ops
from pumice.graph.value import Value
from pumice.llm.models.layers import Layer


def block(layer: Layer, x: Value) -> Value:
    queries, keys, values = layer.project(layer.norm(x, "attn_norm"))
    queries, keys = layer.norm(queries, "attn_q_norm"), layer.norm(keys, "attn_k_norm")
    attended = layer.linear(layer.attend(queries, keys, values), "attn_output")
    x += layer.norm(attended, "post_attention_norm")
    fed = layer.feed_forward(layer.norm(x, "ffn_norm"), partial(ops.gelu, approximate=True))
    return x + layer.norm(fed, "post_ffw_norm")
