"""Reverse-mode differentiation: passes each node's gradient back to its operands."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from pumice import ops
from pumice.autodiff import loops, rules
from pumice.core import dtypes
from pumice.core.errors import UnsupportedError
from pumice.graph import primitives as p
from pumice.graph.custom_vjp import CustomVJP, Values, differentiating, with_vjp
from pumice.graph.loops import Pick, Repeat
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, full, in_order, originating

_SEVERAL = CustomVJP | Repeat | p.Launch  # whose results are reached through `Pick`


def gradients(
    function: Callable[[list[Value]], Values], sources: Values
) -> tuple[list[Value], list[Value]]:
    """The results of `function(sources)`, and the gradient of the first by each source."""
    token = differentiating.set(True)
    try:
        # Equal nodes are one object, and this sets each source apart from its like.
        marked = [with_vjp([x], [x], lambda g, *_: g)[0] for x in sources]
        results = list(function(marked))
        one = full(results[0].shape, 1, results[0].dtype)
        results, found = backpropagate(results, [one], marked)
    finally:
        differentiating.reset(token)
    both = [*results, *found] if differentiating.get() else _unmarked([*results, *found])
    return both[: len(results)], both[len(results) :]


def backpropagate(
    results: Values, seeds: Values, sources: Values
) -> tuple[list[Value], list[Value]]:
    """`seeds` are the gradients of the first results. The results come back with equal elements."""
    leaves = set(sources)
    order, active = _active(results[: len(seeds)], leaves)
    if repeats := {x for x in active if isinstance(x.primitive, Repeat)}:
        keep = functools.partial(loops.keeping_states, repeats)
        results = rewrite(results, keep, dict(zip(sources, sources, strict=True)))
        order, active = _active(results[: len(seeds)], leaves)

    terms: dict[Value, list[Value]] = defaultdict(list)
    picked: dict[Value, dict[int, Value]] = defaultdict(dict)
    for result, seed in zip(results, seeds, strict=False):
        terms[result].append(seed)
    for y in reversed(order):
        if y in leaves or y not in active or not (y in terms or y in picked):
            continue
        with originating(y.origin and f"gradient of {y.origin}"):
            if isinstance(y.primitive, Pick):
                picked[y.inputs[0]][y.primitive.position] = _total(terms.pop(y), y)
            elif isinstance(y.primitive, _SEVERAL):
                for x, g in _of_several(y, picked.pop(y), active):
                    terms[x].append(g)
            else:
                g = _total(terms.pop(y), y)
                for position, operand in enumerate(rules.operands(y)):
                    if operand is not None and operand in active:
                        terms[operand].append(rules.vjp(y, g, position))
    return list(results), [_total(terms[x], x) for x in sources]


def _total(terms: Values, like: Value) -> Value:
    total = functools.reduce(operator.add, terms) if terms else full((), 0, like.dtype)
    return ops.broadcast_to(total, like.shape)


def _active(results: Values, sources: Collection[Value]) -> tuple[list[Value], set[Value]]:
    """The graph in order, and those of its nodes that depend differentiably on a source."""
    order, active = in_order(results, lambda x: x.folds or x in sources), set(sources)
    for y in order:
        operands: Sequence[Value | None] = ()
        if isinstance(y.primitive, _SEVERAL):
            operands = y.inputs[y.primitive.count if isinstance(y.primitive, CustomVJP) else 0 :]
        elif dtypes.is_float(y.dtype):
            operands = rules.operands(y)
        if y not in sources and not active.isdisjoint(operands):
            active.add(y)
    return order, active


def _of_several(
    y: Value, picked: Mapping[int, Value], active: Collection[Value]
) -> Iterator[tuple[Value, Value]]:
    match y.primitive:
        case CustomVJP(rule, count):
            results = [apply(Pick(i, x.shape, x.dtype), y) for i, x in enumerate(y.inputs[:count])]
            given = [picked.get(i) or _total([], x) for i, x in enumerate(results)]
            pairs = zip(y.inputs[count:], rule(given, results, y.inputs[count:]), strict=False)
        case Repeat() as loop:
            found = loops.vjp(y, loop, picked, [x in active for x in y.inputs], backpropagate)
            pairs = zip(y.inputs, found, strict=True)
        case kernel:
            raise UnsupportedError(
                f"the kernel {kernel.name} has no gradient: give it one with `custom_gradient`"
            )
    return ((x, g) for x, g in pairs if g is not None and x in active)


def _unmarked(outputs: Values) -> list[Value]:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        match value.primitive:
            case Pick(position) if isinstance(inputs[0].primitive, CustomVJP):
                return inputs[0].inputs[position]
            case Repeat() as loop if _is_marked(loop):
                return apply(replace(loop, results=tuple(_unmarked(loop.results))), *inputs)
        return None

    return rewrite(outputs, rule)


def _is_marked(primitive: p.Primitive) -> bool:
    if isinstance(primitive, Repeat):
        return any(_is_marked(x.primitive) for x in nodes(primitive.results))
    return isinstance(primitive, CustomVJP)
