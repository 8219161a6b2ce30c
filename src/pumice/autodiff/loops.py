"""The gradient of a loop is a loop that runs backwards over the states that the first one kept."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import cast

from pumice import ops
from pumice.core import dtypes
from pumice.graph import primitives as p
from pumice.graph.custom_vjp import Values
from pumice.graph.loops import Pick, Repeat, repeat
from pumice.graph.rewrite import nodes, substitute
from pumice.graph.value import Value, apply, full
from pumice.ops.indexing import scatter
from pumice.ops.shaping import move_axis

Backpropagate = Callable[[Values, Values, Values], tuple[list[Value], list[Value]]]


def keeping_states(wanted: Collection[Value], value: Value, inputs: list[Value]) -> Value | None:
    """A rule for `rewrite`: the `wanted` loops also stack the states that each step starts with."""
    if value not in wanted:
        return None
    loop = cast(Repeat, value.primitive)
    return apply(replace(loop, results=(*loop.results, *loop.parameters[: loop.states])), *inputs)


def _lookups(loop: Repeat, wanted: Collection[Value]) -> list[Value]:
    """The gathers from what no step changes. Their gradients are scattered once, at the end."""
    varying, moving = set(loop.parameters[: loop.states]), set(wanted)
    found = []
    for value in nodes(loop.results):
        if not varying.isdisjoint(value.inputs):
            varying.add(value)
        if isinstance(value.primitive, p.View) and value.inputs[0] in moving:
            is_lookup = isinstance(value.primitive, p.Gather) and value in varying
            if is_lookup and value.inputs[0] not in varying:
                found.append(value)
            elif value not in varying:
                moving.add(value)
    return found


def vjp(
    node: Value,
    loop: Repeat,
    picked: Mapping[int, Value],
    is_active: Sequence[bool],
    backpropagate: Backpropagate,
) -> list[Value | None]:
    """The gradients of the inputs of a loop that keeps its states. `picked` has its results'."""
    states, fixed = loop.parameters[: loop.states], loop.parameters[loop.states :]
    first_kept = len(loop.results) - loop.states
    kept = [
        apply(Pick(i, (loop.count, *x.shape), x.dtype), node)
        for i, x in enumerate(states, first_kept)
    ]
    floats = [i for i, x in enumerate(states) if dtypes.is_float(x.dtype)]
    stacks = [i for i in picked if i >= loop.states]
    wanted = [x for x, flag in zip(fixed, is_active[loop.states :], strict=True) if flag]
    lookups = _lookups(loop, wanted)

    # One step's gradients, from placeholders for those of its results.
    results = [loop.results[i] for i in (*floats, *stacks)]
    seeds = [apply(p.Input(-1, x.shape, x.dtype)) for x in results]
    found = backpropagate(results, seeds, [*(states[i] for i in floats), *wanted, *lookups])[1]
    shares = dict(zip(wanted, found[len(floats) :], strict=False))
    summed = [x for x in wanted if shares[x].footprint is None]
    looked_up = found[len(found) - len(lookups) :]
    parts = [x for g, look in zip(looked_up, lookups, strict=True) for x in (g, *look.inputs[1:])]
    backward = [*found[: len(floats)], *(shares[x] for x in summed), *parts]
    around = dict(zip(fixed, node.inputs[loop.states :], strict=True))

    def step(number: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        time, split = (loop.count - 1) - number, len(floats)
        given = [*carried[:split], *(ops.take(picked[i], time, 0) for i in stacks)]
        known = {state: ops.take(stack, time, 0) for state, stack in zip(states, kept, strict=True)}
        now = substitute(backward, around | known | dict(zip(seeds, given, strict=True)))
        pairs = zip(carried[split:], now[split:], strict=False)
        return [*now[:split], *(a + ops.convert(b, a.dtype) for a, b in pairs)], now[len(carried) :]

    last = [picked.get(i) or full(states[i].shape, 0, states[i].dtype) for i in floats]
    zeros = [full(x.shape, 0, dtypes.working(x.dtype)) for x in summed]
    finals, stacked = repeat(loop.count, [*last, *zeros], step)
    totals = dict(zip([*(states[i] for i in floats), *summed], finals, strict=True))
    totals = {x: ops.convert(total, x.dtype) for x, total in totals.items()}

    if lookups:
        remaining, tables = iter(stacked), [look.inputs[0] for look in lookups]
        scattered = [_scattered(look, [next(remaining) for _ in look.inputs]) for look in lookups]
        placeholders = [apply(p.Input(-1, x.shape, x.dtype)) for x in tables]
        known = around | dict(zip(placeholders, scattered, strict=True))
        more = substitute(backpropagate(tables, placeholders, wanted)[1], known)
        for x, g in zip(wanted, more, strict=True):
            totals[x] = totals[x] + g if x in totals else g
    return [totals.get(x) for x in loop.parameters]


def _scattered(lookup: Value, stacks: Values) -> Value:
    table, axis, (g, *indices) = lookup.inputs[0], cast(p.Gather, lookup.primitive).axis, stacks
    zeros = full(table.shape, 0, table.dtype)
    return scatter(zeros, indices, move_axis(g, 0, axis), axis, function="add")
