"""Rebuilds a graph node by node."""

from collections.abc import Callable, Mapping, Sequence

from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, in_order, originating, permute, reshape

Rule = Callable[[Value, list[Value]], Value | None]
"""From a node and its inputs' replacements, the node's replacement; None for the plain copy."""


def nodes(outputs: Sequence[Value]) -> list[Value]:
    """The graph in order, with each constant that folds as one leaf."""
    return in_order(outputs, lambda value: value.folds)


def substitute(outputs: Sequence[Value], known: Mapping[Value, Value]) -> list[Value]:
    """`outputs`, with each of `known` in the place of its key."""
    return rewrite(outputs, lambda *_: None, known) if known else list(outputs)


def rewrite(
    outputs: Sequence[Value], rule: Rule, known: Mapping[Value, Value] | None = None
) -> list[Value]:
    replaced = dict(known or {})
    for value in in_order(outputs, lambda value: value.folds or value in replaced):
        if value.folds or not value.inputs or value in replaced:
            replaced.setdefault(value, value)
            continue
        inputs = [replaced[operand] for operand in value.inputs]
        with originating(value.origin):
            replaced[value] = rule(value, inputs) or _copy(value, inputs)
    return [replaced[output] for output in outputs]


def _copy(value: Value, inputs: list[Value]) -> Value:
    match value.primitive:
        case p.Permute(axes):
            return permute(inputs[0], axes)
        case p.Reshape(shape):
            return reshape(inputs[0], shape)
    return apply(value.primitive, *inputs)
