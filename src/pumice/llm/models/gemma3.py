"""Gemma 3, which also normalises what each part of a layer adds."""

from functools import partial

from pumice import ops
from pumice.graph.value import Value
from pumice.llm.models import qwen3
from pumice.llm.models.layers import Layer


def mix(layer: Layer, x: Value) -> Value:
    return layer.norm(qwen3.mix(layer, x), "post_attention_norm")


def feed_forward(layer: Layer, x: Value) -> Value:
    fed = layer.feed_forward(layer.norm(x, "ffn_norm"), partial(ops.gelu, approximate=True))
    return layer.norm(fed, "post_ffw_norm")
