"""The feed-forward blocks, and a transformer's block."""

from collections.abc import Callable
from typing import Any, TypeAlias

from pumice import array as xp
from pumice.array.core.ndarray import Array
from pumice.nn.activations import gelu, silu
from pumice.nn.attention_layers import MultiHeadAttention
from pumice.nn.linear import Dropout, Linear
from pumice.nn.modules import Module
from pumice.nn.normalization import LayerNorm

Activation: TypeAlias = Callable[[Array], Array]


class FeedForward(Module):
    """`down(activation(up(x)))`."""

    def __init__(
        self, width: int, hidden: int, *, activation: Activation = gelu, bias: bool = True
    ) -> None:
        self.up, self.down = Linear(width, hidden, bias=bias), Linear(hidden, width, bias=bias)
        self.activation = activation

    def forward(self, x: Any) -> Any:
        return self.down(self.activation(self.up(x)))


class GatedFeedForward(Module):
    """`down(activation(gate(x)) * up(x))`, which is SwiGLU by default."""

    def __init__(
        self, width: int, hidden: int, *, activation: Activation = silu, bias: bool = False
    ) -> None:
        self.gate, self.up = Linear(width, hidden, bias=bias), Linear(width, hidden, bias=bias)
        self.down, self.activation = Linear(hidden, width, bias=bias), activation

    def forward(self, x: Any) -> Any:
        x = xp.asarray(x)
        return self.down(self.activation(self.gate(x)) * self.up(x))


class TransformerBlock(Module):
    """Attention and then `feed_forward`, each after a norm, and each added to its input.

    `feed_forward` is a `FeedForward` of four times the width unless it is given. Further options
    go to `MultiHeadAttention`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        feed_forward: Callable[[Array], Array] | None = None,
        norm: Callable[[int], Module] = LayerNorm,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        self.attention_norm = norm(width)
        self.attention = MultiHeadAttention(width, heads, **options)
        self.feed_forward_norm = norm(width)
        self.feed_forward = FeedForward(width, 4 * width) if feed_forward is None else feed_forward
        self.dropout = Dropout(dropout)

    def forward(self, x: Any, *, key_mask: Any = None, mask: Any = None) -> Any:
        x = xp.asarray(x)
        x = x + self.dropout(self.attention(self.attention_norm(x), key_mask=key_mask, mask=mask))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))
