"""Finds the permutation that an elementwise kernel reads through, so that it can go by squares."""

from collections.abc import Mapping, Sequence

from pumice.compiler.lower.fusion import Group, base
from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.value import Value

_LEAST_TRANSPOSED = 16  # with shorter lines, neighbouring threads share cache lines anyway


def transposed(source: Value, group: Group, home: Mapping[Value, Group]) -> Sequence[Term] | None:
    """(outer, lines, length), if `group` reads a tensor whose neighbours lie across the lines."""
    pending = [source, *(operand for member in group.members for operand in member.inputs)]
    for value in map(base, pending):
        if value.folds or home.get(value, group) is not group:
            continue
        if isinstance(value.primitive, p.Elementwise | p.Cast):
            pending += () if value in home else value.inputs
        elif isinstance(value.primitive, p.Permute):
            extents = _across(value.primitive.axes, terms(value.shape))
            is_long = not any(algebra.is_below(n, _LEAST_TRANSPOSED) for n in extents[1:])
            if is_long and algebra.product(extents) == algebra.product(terms(source.shape)):
                return extents
    return None


def _across(axes: Sequence[int], shape: Sequence[Term]) -> tuple[Term, ...]:
    """The sizes before, of and after the axes that were last before a permutation to `shape`."""
    moved = [(axis, size) for axis, size in zip(axes, shape, strict=True) if size != 1]
    order = sorted(axis for axis, _ in moved)
    ranks, extents = [order.index(axis) for axis, _ in moved], [size for _, size in moved]
    start = stop = ranks.index(len(ranks) - 1)
    while start and ranks[start - 1] == ranks[start] - 1:
        start -= 1
    parts = (extents[:start], extents[start : stop + 1], extents[stop + 1 :])
    return tuple(map(algebra.product, parts))
