"""The parts that architectures share. Activations are float32 [sequences, tokens, features]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from pumice import ops
from pumice.core.dtypes import FLOAT32
from pumice.graph.value import Value
from pumice.kernels.matmul.matvec import MOST_ROWS
from pumice.llm.checkpoint import Attention, Config
from pumice.llm.models.caches import Cache
from pumice.llm.models.weights import Weights
from pumice.ops.nn.activation import swish


@dataclass(frozen=True)
class Layer:
    """Names are those of GGUF files, without the layer's prefix."""

    config: Config
    number: int
    weights: Weights
    cache: Cache

    def name(self, part: str) -> str:
        return f"blk.{self.number}.{part}"

    def vector(self, part: str) -> Value:
        return self.weights.vector(self.name(part))

    def norm(self, x: Value, part: str) -> Value:
        return ops.rms_norm(x, [-1], self.config.epsilon) * self.vector(f"{part}.weight")

    def norm_heads(self, queries: Value, keys: Value) -> tuple[Value, Value]:
        """Side by side, so that one kernel takes both."""
        parts = {"attn_q_norm.weight": queries, "attn_k_norm.weight": keys}
        scales = [ops.broadcast_to(self.vector(name), x.shape[2:]) for name, x in parts.items()]
        both, count = ops.concat([queries, keys], 2), queries.shape[2]
        both = ops.rms_norm(both, [-1], self.config.epsilon) * ops.concat(scales, 0)
        return ops.slice_axis(both, 2, 0, count), ops.slice_axis(both, 2, count, both.shape[2])

    def linears(self, x: Value, *parts: str) -> list[Value]:
        return self.weights.linear(x, [*map(self.name, parts)])

    def linear(self, x: Value, part: str) -> Value:
        return self.linears(x, part)[0]

    def project(self, x: Value) -> list[Value]:
        """Queries, keys and values, each as [sequences, tokens, heads, features]."""
        counts = (self.config.heads, self.config.kv_heads, self.config.kv_heads)
        return list(map(split, self.linears(x, "attn_q", "attn_k", "attn_v"), counts))

    def attend(self, queries: Value, keys: Value, values: Value) -> Value:
        own = cast(Attention, self.config.layers[self.number])
        if rotary := own.rotary:
            positions = ops.expand_dims(ops.convert(self.cache.places.positions, FLOAT32), [2, 3])
            angles = positions * ops.constant(rotary.frequencies, FLOAT32)
            cos, sin = (ops.elementwise(x, angles) * rotary.magnitude for x in ("cos", "sin"))
            queries, keys = (
                ops.rotary_embedding(x, cos, sin, interleaved=rotary.is_interleaved)
                for x in (queries, keys)
            )
        return self.cache.attend(queries, keys, values, self.config.score_scale, own.window)

    def feed_forward(self, x: Value, activation: Callable[[Value], Value] = swish) -> Value:
        names, rows = [self.name("ffn_gate"), self.name("ffn_up")], x.shape[0] * x.shape[1]
        gate, up = self.weights.linear(x, names, apart=rows > MOST_ROWS)
        return self.linear(activation(gate) * up, "ffn_down")


def split(x: Value, heads: int) -> Value:
    return ops.reshape(x, (*x.shape[:-1], heads, x.shape[-1] // heads))
