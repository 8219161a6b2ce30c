"""Chooses layouts across the graph, by moving permutations down until they cancel.

Every stored tensor is row-major in its own shape, and convolution is channels-last. So once the
permutation that ends one convolution meets the one that starts the next, all between them is
channels-last too.
"""

from collections.abc import Sequence
from dataclasses import replace

from pumice.core.sizes import Shape, term, terms
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, permute, reshape


def sink_permutations(outputs: Sequence[Value]) -> list[Value]:
    depths: dict[Value, int] = {}
    for value in nodes(outputs):
        step = not isinstance(value.primitive, p.View)
        depths[value] = step + max((depths.get(operand, 0) for operand in value.inputs), default=0)
    caches = set(filter(_extends_an_input, outputs))

    def sink(value: Value, inputs: list[Value]) -> Value | None:
        # The operand that is computed last sets the layout, since this node will fuse with it.
        ranks = [
            (depths[old], isinstance(new.primitive, p.Permute), -position)
            for position, (old, new) in enumerate(zip(value.inputs, inputs, strict=True))
            if new.footprint is None and not isinstance(new.primitive, p.Broadcast)
        ]
        lead = inputs[-max(ranks)[2]].primitive if ranks else None
        if not isinstance(lead, p.Permute) or value in caches:
            return None
        if isinstance(value.primitive, p.Reshape):
            return _merged_beneath(inputs[0].inputs[0], lead.axes, value.shape)
        moved = _beneath(value.primitive, lead.axes)
        if moved is None:
            return None
        inverse = _inverse(lead.axes)
        result = apply(moved, *(permute(x, inverse) if x.ndim else x for x in inputs))
        return permute(result, (*lead.axes, *range(len(inverse), result.ndim)))

    return rewrite(outputs, sink)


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
    return None if pending else permute(reshape(x, tuple(shape[i] for i in order)), _inverse(order))


def _beneath(primitive: p.Primitive, axes: Sequence[int]) -> p.Primitive | None:
    """What does the same to a tensor before it is permuted by `axes`."""
    match primitive:
        case p.Elementwise() | p.Cast() | p.Bitcast():
            return primitive
        case p.Slice() | p.Concat() | p.Scan():
            return replace(primitive, axis=axes[primitive.axis])
        case p.Pad(widths):
            return p.Pad(tuple(widths[axis] for axis in _inverse(axes)))
        case p.Window():
            return replace(primitive, axes=tuple(axes[axis] for axis in primitive.axes))
        case p.Reduce():
            return replace(primitive, axes=tuple(sorted(axes[axis] for axis in primitive.axes)))
    return None
