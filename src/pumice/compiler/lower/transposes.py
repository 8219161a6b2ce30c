"""Finds the permutation that an elementwise kernel reads through, so that it can go by squares."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pumice.compiler.lower.fusion import Group
from pumice.compiler.lower.nodes import base
from pumice.core import algebra
from pumice.core.algebra import Term, ravel, unravel
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.value import Value

_LEAST_TRANSPOSED = 16  # with shorter lines, neighbouring threads share cache lines anyway


class Crossing(NamedTuple):
    """A result's axes in three groups: the outer ones, the lines, and those along a line."""

    shape: tuple[Term, ...]
    groups: tuple[list[int], list[int], list[int]]
    """The lines are in the order of the tensor that is read."""

    @property
    def extents(self) -> list[Term]:
        return [algebra.product(self.shape[axis] for axis in axes) for axes in self.groups]

    def offset(self, position: Sequence[Term]) -> Term:
        places: dict[int, Term] = {}
        for at, axes in zip(position, self.groups, strict=True):
            places.update(zip(axes, unravel(at, tuple(self.shape[i] for i in axes)), strict=True))
        return ravel([places[axis] for axis in sorted(places)], self.shape)


def transposed(source: Value, group: Group, home: Mapping[Value, Group]) -> Crossing | None:
    """If `group` reads a tensor whose neighbours lie across the lines."""
    pending = [source, *(operand for member in group.members for operand in member.inputs)]
    for value in map(base, pending):
        if value.folds or home.get(value, group) is not group:
            continue
        if isinstance(value.primitive, p.Elementwise | p.Cast):
            pending += () if value in home else value.inputs
        elif isinstance(value.primitive, p.Permute):
            extents = (crossing := _across(value.primitive.axes, terms(value.shape))).extents
            is_long = not any(algebra.is_below(n, _LEAST_TRANSPOSED) for n in extents[1:])
            if is_long and algebra.product(extents) == algebra.product(terms(source.shape)):
                return crossing
    return None


def _across(axes: Sequence[int], shape: Sequence[Term]) -> Crossing:
    """For a permutation to `shape`. Axes that stay neighbours count as one."""
    order = sorted(axis for axis, size in zip(axes, shape, strict=True) if size != 1)
    ranks, sizes = list[int](), list[Term]()
    for rank, size in ((order.index(x), n) for x, n in zip(axes, shape, strict=True) if n != 1):
        if ranks[-1:] == [rank - 1]:
            ranks[-1], sizes[-1] = rank, sizes[-1] * size
        else:
            ranks, sizes = [*ranks, rank], [*sizes, size]
    lines: list[int] = []
    for axis in sorted(range(len(ranks)), key=ranks.__getitem__, reverse=True):
        if algebra.is_below(algebra.product(sizes[i] for i in lines), _LEAST_TRANSPOSED):
            lines.insert(0, axis)
    outer = [axis for axis in range(max(lines)) if axis not in lines]
    return Crossing(tuple(sizes), (outer, lines, [*range(max(lines) + 1, len(sizes))]))
