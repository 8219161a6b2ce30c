"""A graph as a row of nodes, with what any partition of that row takes in work and in memory.

Views and all that needs no input are no part of the row: each node that uses them has its own.
Sizes are those of the call being traced, unless `size_of` gives others.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np

from pumice.core import dtypes, sizes
from pumice.core.dtypes import NDArray
from pumice.core.sizes import Size
from pumice.graph import primitives as p
from pumice.graph.loops import Pick, Repeat
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value, in_order, is_plain_view

_BYTE = 20  # moving one takes a device about as long as this many multiply-adds


class LinearOrder:
    def __init__(
        self, outputs: Sequence[Value], size_of: Callable[[Size], int] = sizes.current
    ) -> None:
        self._size_of = size_of
        self._sources: dict[Value, Value] = {}
        """For each node that depends on an input, the member or the input that it is a view of."""
        families: dict[Value, list[Value]] = {}
        for value in nodes(outputs):
            varying = [self._sources[x] for x in value.inputs if x in self._sources]
            if is_plain_view(value) and len(varying) == 1:
                self._sources[value] = varying[0]
            elif varying or isinstance(value.primitive, p.Input):
                self._sources[value] = value
                if varying:
                    head = value.inputs[0] if isinstance(value.primitive, Pick) else value
                    families.setdefault(head, []).append(value)
        self.members = [value for family in families.values() for value in family]
        self.places = {value: place for place, value in enumerate(self.members)}
        self.work = np.array([*map(self._work, self.members)], float)
        """In multiply-adds."""

        count = len(self.members)
        self.earliest, last_use = np.arange(count), np.arange(count)
        """For each member, the first that it depends on."""
        for place, value in enumerate(self.members):
            for operand in self.operands(value):
                last_use[self.places[operand]] = place
                self.earliest[place] = min(self.earliest[[place, self.places[operand]]])
        own = np.array([*map(self.nbytes, self.members)], float)
        self.crossing = _alive(own, last_use)
        """The bytes that a cut before each member, or after the last, would part from a reader."""
        last_use[[self.places[x] for x in map(self.source, outputs) if x in self.places]] = (
            count - 1
        )
        self.working = _alive(own, last_use)[:-1] + own
        """The bytes that are alive while each member is computed, if nothing is fused."""

    def source(self, value: Value) -> Value:
        return self._sources.get(value, value)

    def operands(self, member: Value) -> list[Value]:
        """The members that it reads."""
        return [x for x in map(self.source, member.inputs) if x in self.places]

    def constants(self, values: Iterable[Value]) -> dict[Value, int]:
        """The stored constants that they use by themselves, with their bytes."""
        roots = [x for value in values for x in (*value.inputs, *_body(value))]
        found = in_order(roots, self.places.__contains__)
        return {x: self.nbytes(x) for x in found if isinstance(x.primitive, p.Constant)}

    def nbytes(self, value: Value) -> int:
        return self._count(value) * dtypes.bits(value.dtype) // 8

    def _count(self, value: Value) -> int:
        return math.prod(map(self._size_of, value.shape))

    def _work(self, value: Value) -> float:
        match value.primitive:
            case p.Matmul():
                depth = self._size_of(value.inputs[0].shape[-1])
            case p.Convolution():
                depth = self._count(value.inputs[1]) // self._size_of(value.shape[-1])
            case Repeat(count, _, results):
                return self._size_of(count) * float(LinearOrder(results, self._size_of).work.sum())
            case p.Gather():
                return _BYTE * self.nbytes(value)
            case _:  # most of these fuse, and so cost a fraction of what they would move
                return max(map(self._count, (value, *value.inputs))) * _BYTE / 4
        return self._count(value) * depth + _BYTE * self.nbytes(value.inputs[1])


def _body(value: Value) -> Sequence[Value]:
    if not isinstance(value.primitive, Repeat):
        return ()
    inner = nodes(value.primitive.results)
    return [*inner, *(x for node in inner for x in _body(node))]


def _alive(own: NDArray, last_use: NDArray) -> NDArray:
    changes = np.concatenate([[0], own])
    np.subtract.at(changes, last_use + 1, own)
    return cast(NDArray, np.cumsum(changes))
