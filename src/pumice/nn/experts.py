"""A mixture of experts, with shapes that do not depend on data, and no token dropped.

Each expert's tokens fill blocks of the average load. That makes under twice as many blocks as there
are experts, however the tokens are spread, and one batched matmul serves them all.
"""

from typing import Any

from pumice import array as xp
from pumice import ops
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record, record_many
from pumice.core import sizes
from pumice.core.dtypes import INT32
from pumice.core.errors import InputError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.activations import silu, softmax
from pumice.nn.checks import fixed
from pumice.nn.init import around_zero, parameter
from pumice.nn.linear import Linear
from pumice.nn.modules import Module
from pumice.nn.transformer import Activation
from pumice.ops.arithmetic import equal
from pumice.ops.indexing import flatten, scatter
from pumice.ops.scan import scan
from pumice.ops.sorting import argsort


def _choose(scores: Value, *, top: int) -> tuple[Value, Value]:
    """For each token, its experts and their shares."""
    chosen = ops.slice_axis(argsort(scores, 1, descending=True), 1, 0, top)
    is_chosen = equal(ops.expand_dims(chosen, [-1]), ops.arange(int(scores.shape[1])))
    picked = ops.where(is_chosen, ops.expand_dims(scores, [1]), 0)
    return chosen, ops.reduce("add", picked, [-1], keepdims=False)


def _dispatch(tokens: Value, chosen: Value, *, experts: int) -> tuple[Value, Value, Value]:
    """The blocks of tokens, each block's expert, and the row that each choice has among them."""
    count, top = sizes.product(chosen.shape), int(chosen.shape[1])
    length, blocks = sizes.ceil_divide(count, experts), min(count, 2 * experts - 1)
    is_its = equal(ops.reshape(chosen, (count, 1)), ops.arange(experts))
    taken = ops.convert(is_its, INT32)
    needed = (ops.reduce("add", taken, [0]) + (length - 1)) / length
    ends = scan("add", needed, 1)
    places = (ends - needed) * length + scan("add", taken, 0, exclusive=True)
    rows = ops.reduce("add", ops.where(is_its, places, 0), [1], keepdims=False)
    passed = ops.convert(ends <= ops.positions(blocks, 0, 2), INT32)
    owners = ops.minimum(ops.reduce("add", passed, [1], keepdims=False), experts - 1)
    empty = ops.full((blocks * length, tokens.shape[1]), 0, tokens.dtype)
    filled = scatter(
        empty, [ops.reshape(rows, (chosen.shape[0], top))], ops.expand_dims(tokens, [1])
    )
    return ops.reshape(filled, (blocks, length, tokens.shape[1])), owners, rows


def _by_expert(blocks: Value, weights: Value, owners: Value) -> Value:
    return ops.matmul(blocks, ops.transpose(ops.take(fixed(weights), owners, 0)))


def _combine(blocks: Value, rows: Value, shares: Value) -> Value:
    width = blocks.shape[2]
    flat = ops.reshape(blocks, (blocks.shape[0] * blocks.shape[1], width))
    answers = ops.reshape(ops.take(flat, flatten(rows), 0), (*shares.shape, width))
    return ops.reduce("add", answers * ops.expand_dims(shares, [-1]), [1], keepdims=False)


class MixtureOfExperts(Module):
    """Each token goes to the `top` of `experts` gated feed-forward blocks, as `router` ranks them.

    Their results are weighted by the router's softmax, which `normalize` scales to a sum of 1.
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        experts: int,
        *,
        top: int = 2,
        normalize: bool = True,
        activation: Activation = silu,
    ) -> None:
        if checks.count(self, "top", top) > checks.count(self, "experts", experts):
            raise InputError(f"MixtureOfExperts: there are no {top} among {experts} experts")
        self.top, self.normalize, self.activation = int(top), bool(normalize), activation
        self.router, hidden = (
            Linear(width, experts, bias=False),
            checks.count(self, "hidden", hidden),
        )
        self.gate = parameter(around_zero(width), experts, hidden, width)
        self.up = parameter(around_zero(width), experts, hidden, width)
        self.down = parameter(around_zero(hidden), experts, width, hidden)

    def _route(self, x: Array) -> tuple[Array, Array, Array, Array]:
        width = self.gate.shape[2]
        checks.require_shape(self, checks.floats(self, x, self.gate), "...", width)
        tokens = xp.reshape(x, (x.size // width, width))
        odds = softmax(self.router(tokens))
        chosen, shares = record_many(_choose, odds, top=self.top)
        return tokens, odds, chosen, shares

    def forward(self, x: Any) -> Array:
        tokens, _, chosen, shares = self._route(x := xp.asarray(x))
        if not x.size:
            return xp.copy(x)
        if self.normalize:
            shares = shares / xp.sum(shares, axis=1, keepdims=True)
        blocks, owners, rows = record_many(_dispatch, tokens, chosen, experts=len(self.gate))
        gates, ups = (record(_by_expert, blocks, w, owners) for w in (self.gate, self.up))
        answers = record(_by_expert, self.activation(gates) * ups, self.down, owners)
        return xp.reshape(record(_combine, answers, rows, shares), x.shape)

    def balance_loss(self, x: Any) -> Array:
        """1 where the tokens of `x` are spread evenly, and more otherwise. Add a little of it."""
        _, odds, chosen, _ = self._route(xp.asarray(x))
        experts = xp.arange(len(self.gate), dtype=INT32)
        loads = xp.mean(chosen[..., None] == experts, axis=(0, 1), dtype=odds.dtype)
        return len(experts) * xp.sum(loads * xp.mean(odds, axis=0))
