"""A whole model: its embedding, the layers of its architecture, and its logits."""

from collections.abc import Callable
from typing import NamedTuple

from pumice import ops
from pumice.compiler.options import Precision
from pumice.graph.value import Value, originating
from pumice.llm.checkpoint import Checkpoint
from pumice.llm.models import gemma3, llama, qwen3, qwen35
from pumice.llm.models.caches import Cache
from pumice.llm.models.layers import Layer
from pumice.llm.models.weights import Weights


class Architecture(NamedTuple):
    block: Callable[[Layer, Value], Value]
    scales_embeddings: bool = False
    precision: Precision = "half"
    """The default."""


ARCHITECTURES = {
    "llama": Architecture(llama.block),
    "qwen2": Architecture(llama.block),
    "qwen3": Architecture(qwen3.block),
    "qwen3moe": Architecture(qwen3.block),
    "qwen35": Architecture(qwen35.block),
    "gemma3": Architecture(gemma3.block, True, "high"),  # its activations outgrow float16
}


class Decoder:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config, self.weights = checkpoint.config, Weights(checkpoint.weights)
        self.architecture = ARCHITECTURES[self.config.architecture]
        self.head = "output" if "output.weight" in self.weights else "token_embd"

    def embed(self, tokens: Value) -> Value:
        with originating("token_embd"):
            x = ops.gather(self.weights.matrix("token_embd.weight"), [tokens])
            return x * self.config.width**0.5 if self.architecture.scales_embeddings else x

    def layer(self, number: int, x: Value, cache: Cache) -> Value:
        with originating(f"blk.{number}"):
            return self.architecture.block(Layer(self.config, number, self.weights, cache), x)

    def logits(self, x: Value) -> Value:
        with originating("output"):
            x = ops.rms_norm(x, [-1], self.config.epsilon) * self.weights.vector(
                "output_norm.weight"
            )
            (logits,), cap = self.weights.linear(x, [self.head]), self.config.logit_cap
            return cap * ops.elementwise("tanh", logits / cap) if cap else logits
