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
    """Each half of a layer gives what it adds to the activations."""

    mix: Callable[[Layer, Value], Value]
    feed_forward: Callable[[Layer, Value], Value]
    """It takes each token by itself."""
    scales_embeddings: bool = False
    precision: Precision = "half"
    """The default."""


ARCHITECTURES = {
    "llama": Architecture(llama.mix, llama.feed_forward),
    "qwen2": Architecture(llama.mix, llama.feed_forward),
    "qwen3": Architecture(qwen3.mix, qwen3.feed_forward),
    "qwen3moe": Architecture(qwen3.mix, qwen3.feed_forward),
    "qwen35": Architecture(qwen35.mix, qwen35.feed_forward),
    # Its activations outgrow float16.
    "gemma3": Architecture(gemma3.mix, gemma3.feed_forward, True, "high"),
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

    def layer(self, number: int, x: Value, cache: Cache, *, only_last: bool = False) -> Value:
        """With `only_last`, the result has the last token of each sequence alone."""
        layer = Layer(self.config, number, self.weights, cache)
        with originating(f"blk.{number}"):
            x += self.architecture.mix(layer, x)
            x = ops.slice_axis(x, 1, x.shape[1] - 1, x.shape[1]) if only_last else x
            return x + self.architecture.feed_forward(layer, x)

    def logits(self, x: Value) -> Value:
        with originating("output"):
            x = ops.rms_norm(x, [-1], self.config.epsilon) * self.weights.vector(
                "output_norm.weight"
            )
            (logits,), cap = self.weights.linear(x, [self.head]), self.config.logit_cap
            return cap * ops.elementwise("tanh", logits / cap) if cap else logits
