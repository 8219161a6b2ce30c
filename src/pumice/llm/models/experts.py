"""A mixture of experts: each token goes through a few of many feed-forward networks."""

from typing import cast

from pumice import ops
from pumice.core.dtypes import INT32
from pumice.graph.value import Value
from pumice.llm.checkpoint import Experts
from pumice.llm.models.layers import Layer
from pumice.ops.arithmetic import equal
from pumice.ops.indexing import arange, flatten, scatter
from pumice.ops.nn.activation import swish
from pumice.ops.scan import scan
from pumice.ops.sorting import top_k

_TILE = 32
_LEAST_GROUPED = 4  # tokens for each expert, on average


def mixture(layer: Layer, x: Value) -> Value:
    experts = cast(Experts, layer.config.experts)
    rows = ops.reshape(x, (x.shape[0] * x.shape[1], x.shape[2]))
    shares, chosen = top_k(ops.softmax(layer.linear(rows, "ffn_gate_inp"), [1]), experts.used, 1)
    if experts.normalizes:
        shares = shares / ops.reduce("add", shares, [1])
    owners = flatten(ops.convert(chosen, INT32))
    tokens = arange(owners.shape[0]) / experts.used
    if owners.shape[0] < _LEAST_GROUPED * experts.count:
        results = _networks(layer, ops.expand_dims(ops.gather(rows, [tokens]), [1]), owners)
    else:
        results = _grouped(layer, rows, tokens, owners, experts.count)
    results = ops.reshape(results, (*shares.shape, x.shape[2])) * ops.expand_dims(shares, [2])
    return ops.reshape(ops.reduce("add", results, [1]), x.shape)


def _networks(layer: Layer, tiles: Value, owners: Value) -> Value:
    """Each tile of rows through the expert that owns it."""

    def through(x: Value, part: str) -> Value:
        matrices = ops.gather(layer.weights.matrix(layer.name(f"{part}_exps.weight")), [owners])
        return ops.matmul(x, ops.transpose(matrices))

    return through(swish(through(tiles, "ffn_gate")) * through(tiles, "ffn_up"), "ffn_down")


def _grouped(layer: Layer, rows: Value, tokens: Value, owners: Value, count: int) -> Value:
    """An expert's tokens are put together in tiles, which each read its weights once."""
    is_own = ops.convert(equal(ops.expand_dims(owners, [1]), arange(count)), INT32)
    sizes = (ops.reduce("add", is_own, [0]) + (_TILE - 1)) / _TILE
    ends = scan("add", sizes, 1)
    places = scan("add", is_own, 0) - 1 + (ends - sizes) * _TILE
    places = ops.reduce("add", places * is_own, [1], keepdims=False)

    most = owners.shape[0] // _TILE + count
    is_past = ops.convert(ends <= ops.positions(most, 0, 2), INT32)
    tile_owners = ops.minimum(ops.reduce("add", is_past, [1], keepdims=False), count - 1)
    sources = scatter(ops.full((most * _TILE,), 0, INT32), [places], tokens)
    results = _networks(layer, ops.gather(rows, [ops.reshape(sources, (most, _TILE))]), tile_owners)
    return ops.gather(ops.reshape(results, (most * _TILE, rows.shape[1])), [places])
