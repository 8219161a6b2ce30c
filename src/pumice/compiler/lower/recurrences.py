"""Recognises a loop in which no element needs another, and which so fits into one kernel."""

from pumice.core import sizes
from pumice.graph import primitives as p
from pumice.graph.loops import Repeat
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value, keeps_order

MOST_STEPS = 256
"""In one kernel. A driver ends one that runs for seconds."""
_MOST_NODES, _MOST_SMALLER = 1000, 40
_POINTWISE = p.Elementwise | p.Cast | p.Bitcast
_LOADED = p.Broadcast | p.Reshape | p.Permute | p.Slice | p.Gather | p.Iota | p.Sizes | p.Random


def is_uniform(value: Value) -> bool:
    return sizes.fixed_count(value.shape) == 1


def elements(loop: Repeat) -> sizes.Size:
    """How many its states have, apart from those that are one number."""
    shapes = (x.shape for x in loop.parameters[: loop.states] if not is_uniform(x))
    return sizes.product(next(shapes, ()))


def is_pointwise(value: Value, loop: Repeat) -> bool:
    """Whether a thread computes just its own element of `value`."""
    count = sizes.term(sizes.product(value.shape))
    return isinstance(value.primitive, _POINTWISE) and count in (1, sizes.term(elements(loop)))


def own_buffers(loop: Repeat) -> int | None:
    """Those that its kernel needs beside its inputs, or None if it cannot be one kernel."""
    own = {x for x in loop.parameters[: loop.states] if not is_uniform(x)}
    counts = {sizes.term(sizes.product(x.shape)) for x in own}
    order = [x for x in nodes(loop.results) if not isinstance(x.primitive, p.Input)]
    if len(loop.results) > loop.states or len(counts) > 1 or len(order) > _MOST_NODES:
        return None
    computed = [value for value in order if not value.folds]
    for value in computed:
        if not isinstance(value.primitive, _POINTWISE | _LOADED):
            return None
        if not own.isdisjoint(value.inputs):
            if not _stays_in_place(value, own):
                return None
            own.add(value)
    smaller = [
        x for x in computed if isinstance(x.primitive, _POINTWISE) and not is_pointwise(x, loop)
    ]
    if len(smaller) > _MOST_SMALLER or loop.count > MOST_STEPS:
        return None
    tables = sum(value.folds and not is_uniform(value) for value in order)
    return tables + sum(isinstance(x.primitive, p.Gather) for x in computed) + loop.states - 1


def _stays_in_place(value: Value, own: set[Value]) -> bool:
    if isinstance(value.primitive, p.Gather):
        table, *indices = value.inputs
        return table not in own and len(indices) == table.ndim
    return isinstance(value.primitive, _POINTWISE) or keeps_order(value)
