"""Chooses layouts across the graph, by moving permutations down until they cancel.

Every stored tensor is row-major in its own shape, and convolution is channels-last. So once the
permutation that ends one convolution meets the one that starts the next, all between them is
channels-last too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

from pumice.compiler.lower.nodes import are_alike
from pumice.core import algebra
from pumice.core.sizes import Shape, term, terms
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, broadcast_to, permute, reshape

_POINTWISE = p.Elementwise | p.Cast | p.Bitcast
_MOST_PIECES = 8


class _Merged(NamedTuple):
    """A permutation that lies under a reshape, which merges axes that are apart in memory."""

    permuted: Value
    owners: tuple[int, ...]
    """For each of its axes, the one that it is merged into."""


def sink_permutations(outputs: Sequence[Value]) -> list[Value]:
    depths: dict[Value, int] = {}
    for value in (order := nodes(outputs)):
        step = not isinstance(value.primitive, p.View)
        depths[value] = step + max((depths.get(operand, 0) for operand in value.inputs), default=0)
    caches, reduced = set(filter(_extends_an_input, outputs)), _reduced(order)
    merged: dict[Value, _Merged] = {}

    def reshaped(value: Value, x: Value) -> Value | None:
        """A group norm's reshape splits and merges axes. Its steps are done on the pieces."""
        axes = cast(p.Permute, x.primitive).axes
        if are_alike(x, value):
            return permute(
                reshape(x.inputs[0], tuple(value.shape[i] for i in _inverse(axes))), axes
            )
        result = _merged_beneath(x.inputs[0], axes, value.shape)
        if result or not (pieces := _in_pieces(x, value.shape)):
            return result
        if pieces.owners == tuple(range(value.ndim)):  # it only splits
            return pieces.permuted
        if value not in reduced:
            return None
        merged[result := reshape(pieces.permuted, value.shape)] = pieces
        return result

    def sink(value: Value, inputs: list[Value]) -> Value | None:
        # The operand that is computed last sets the layout, since this node will fuse with it.
        ranks = [
            (depths[old], isinstance(new.primitive, p.Permute) or new in merged, -position)
            for position, (old, new) in enumerate(zip(value.inputs, inputs, strict=True))
            if new.footprint is None and not isinstance(new.primitive, p.Broadcast)
        ]
        if not ranks or value in caches:
            return None
        lead, primitive = inputs[-max(ranks)[2]], value.primitive
        lead, owners = merged.get(lead) or (lead, ())
        if not isinstance(lead.primitive, p.Permute):
            return None
        if isinstance(primitive, p.Reshape):
            return reshaped(value, lead)
        if not owners:
            return _sunk(primitive, inputs, lead.primitive.axes)
        if isinstance(primitive, p.Reduce):
            axes = tuple(i for i, owner in enumerate(owners) if owner in primitive.axes)
            primitive = replace(primitive, axes=axes)
        elif not isinstance(primitive, _POINTWISE):
            return None
        operands = [_split(x, lead.shape, owners) for x in inputs]
        permuted = cast(Value, _sunk(primitive, operands, lead.primitive.axes))
        result = reshape(permuted, value.shape)
        if not isinstance(primitive, p.Reduce):
            merged[result] = _Merged(permuted, owners)
        return result

    return rewrite(outputs, sink)


def _sunk(primitive: p.Primitive, inputs: Sequence[Value], axes: Sequence[int]) -> Value | None:
    if (moved := _beneath(primitive, axes)) is None:
        return None
    inverse = _inverse(axes)
    result = apply(moved, *(permute(x, inverse) if x.ndim else x for x in inputs))
    return permute(result, (*axes, *range(len(inverse), result.ndim)))


def _reduced(order: Sequence[Value]) -> set[Value]:
    """The nodes that lead to a reduction through pointwise steps alone."""
    found: set[Value] = set()
    for value in reversed(order):
        is_step = value in found and isinstance(value.primitive, _POINTWISE)
        found.update(value.inputs if is_step or isinstance(value.primitive, p.Reduce) else ())
    return found


def _in_pieces(x: Value, shape: Shape) -> _Merged | None:
    """The permutation `x`, with its axes split until each lies within one axis of `shape`."""
    axes = cast(p.Permute, x.primitive).axes
    olds, news, pieces = list(zip(axes, x.shape, strict=True)), list(enumerate(shape)), []
    while olds and news:
        (axis, old), (owner, new) = olds.pop(0), news.pop(0)
        size = old if algebra.is_multiple(term(new), term(old)) else new
        if not algebra.is_multiple(term(old), term(size)):
            return None
        pieces.append((axis, owner, size))
        olds[:0] = [(axis, old // size)] * (term(old) != term(size))
        news[:0] = [(owner, new // size)] * (term(new) != term(size))
    if len(pieces) > _MOST_PIECES or any(term(size) != 1 for _, size in (*olds, *news)):
        return None
    order = sorted(range(len(pieces)), key=lambda i: pieces[i][0])
    beneath = reshape(x.inputs[0], tuple(pieces[i][2] for i in order))
    return _Merged(permute(beneath, _inverse(order)), tuple(owner for _, owner, _ in pieces))


def _split(x: Value, shape: Shape, owners: Sequence[int]) -> Value:
    """`x` reshaped to the pieces in `shape`. A broadcast stays one."""
    if not isinstance(x.primitive, p.Broadcast):
        return reshape(x, shape)
    own = terms(x.inputs[0].shape)
    kept = tuple(1 if own[owner] == 1 else size for owner, size in zip(owners, shape, strict=True))
    return broadcast_to(reshape(x.inputs[0], kept), shape)


def _extends_an_input(output: Value) -> bool:
    """As a decoder's cache does. It comes and goes in one layout, and is best left in it."""
    is_given = (isinstance(part.primitive, p.Input) for part in output.inputs)
    return isinstance(output.primitive, p.Concat) and any(is_given)


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _merged_beneath(x: Value, axes: Sequence[int], shape: Shape) -> Value | None:
    """`x` permuted and reshaped, where that only merges axes that are neighbours in `x`."""
    pending, firsts = list(axes), []
    for wanted in terms(shape):
        if not pending:
            return None
        firsts.append(last := pending.pop(0))
        size = term(x.shape[last])
        while size != wanted and pending[:1] == [last + 1]:
            size *= term(x.shape[last := pending.pop(0)])
        if size != wanted:
            return None
    order = _inverse(firsts)
    if any(term(x.shape[axis]) != 1 for axis in pending):
        return None
    return permute(reshape(x, tuple(shape[i] for i in order)), _inverse(order))


def _beneath(primitive: p.Primitive, axes: Sequence[int]) -> p.Primitive | None:
    """What does the same to a tensor before it is permuted by `axes`."""
    match primitive:
        case p.Elementwise() | p.Cast() | p.Bitcast():
            return primitive
        case p.Slice() | p.Stretch() | p.Concat() | p.Scan():
            return replace(primitive, axis=axes[primitive.axis])
        case p.Pad(widths):
            return p.Pad(tuple(widths[axis] for axis in _inverse(axes)))
        case p.Window():
            return replace(primitive, axes=tuple(axes[axis] for axis in primitive.axes))
        case p.Reduce():
            return replace(primitive, axes=tuple(sorted(axes[axis] for axis in primitive.axes)))
    return None
