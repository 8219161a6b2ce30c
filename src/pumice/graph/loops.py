"""Loops: `repeat` is recorded whole, and `iterate` is driven by the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, INT32, DType, NDArray
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.host import VariesError, tracer
from pumice.graph.rewrite import nodes, substitute
from pumice.graph.value import Value, apply, constant, full, is_plain_view, reshape

Step = Callable[[Value, list[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""From the number of a step, as int32, and the states: the next states, and what to stack."""
Turn = Callable[[Value, list[Value], list[Value]], tuple[Value, Sequence[Value], Sequence[Value]]]
"""From the number of a turn, as int64, the states and the context: whether to go on, and then as
for a `Step`."""


@dataclass(frozen=True, eq=False)
class Repeat(p.Primitive):
    """Runs a graph `count` times. Its results are reached through `Pick`.

    Its inputs are those of the first step. The first `states` results of a step become the first
    parameters of the next. The other results are stacked along a new first axis.
    """

    foldable = False
    count: Size
    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    states: int

    def infer(self, inputs: Sequence[p.Typed]) -> p.Inferred:
        return (), BOOL

    def evaluate(self, inputs: Sequence[NDArray], resolve: p.Resolve) -> Any:
        folded = [value for value in nodes(self.results) if value.folds]
        known = dict(zip(folded, evaluate(folded, {}), strict=True))
        known.update(zip(self.parameters, inputs, strict=True))
        steps = []
        for _ in range(resolve(self.count)):
            results = evaluate(self.results, known, resolve)
            for state, result in zip(self.parameters[: self.states], results, strict=False):
                known[state] = p.Cast(state.dtype).evaluate([result], resolve)
            steps.append(results[self.states :])
        finals = [known[state] for state in self.parameters[: self.states]]
        stacks = [np.stack(parts) for parts in zip(*steps, strict=True)]
        return np.fromiter([*finals, *stacks], object)


@dataclass(frozen=True)
class Pick(p.Primitive):
    position: int
    shape: Shape
    dtype: DType

    def infer(self, inputs: Sequence[p.Typed]) -> p.Inferred:
        return self.shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: p.Resolve) -> Any:
        return inputs[0][self.position].astype(dtypes.working(self.dtype), copy=False)


def turns(value: Value) -> Size:
    """The steps that computing `value` from its inputs takes, with those of nested loops."""
    if not isinstance(loop := value.primitive, Repeat):
        return 0
    return loop.count * (1 + sum(map(turns, nodes(loop.results))))


def repeat(count: Size, states: Sequence[Value], step: Step) -> tuple[list[Value], list[Value]]:
    """The states after `count` steps, and the stacks. `step` is traced once.

    It may use any value from around it, which is then computed once. It raises `VariesError` if
    a state changes its shape, or if a shape depends on a state or on the number of the step.
    """
    if count == 1:
        after, parts = step(constant(0, INT32), list(states))
        return list(after), [reshape(part, (1, *part.shape)) for part in parts]
    first = [constant(0, INT32), *(state for state in states if not state.is_empty)]
    carried = [apply(p.Input(i, x.shape, x.dtype)) for i, x in enumerate(first)]
    remaining = iter(carried[1:])
    after, parts = step(carried[0], [x if x.is_empty else next(remaining) for x in states])
    for old, new in zip(states, after, strict=True):
        if old.dtype != new.dtype or old.shape != new.shape:
            raise VariesError
    if count == 0:
        return list(states), [full((0, *x.shape), 0, x.dtype) for x in parts]

    following = [reshape(b, a.shape) for a, b in zip(states, after, strict=True) if not a.is_empty]
    results = [carried[0] + 1, *following, *(part for part in parts if not part.is_empty)]
    outer = _invariants(results, carried)
    inner = [apply(p.Input(i, x.shape, x.dtype)) for i, x in enumerate(outer, len(carried))]
    results = substitute(results, dict(zip(outer, inner, strict=True)))
    loop = apply(Repeat(count, (*carried, *inner), tuple(results), len(carried)), *first, *outer)

    positions = iter(range(1, len(results)))

    def pick(shape: Shape, like: Value) -> Value:
        if like.is_empty:
            return full(shape, 0, like.dtype)
        return apply(Pick(next(positions), shape, like.dtype), loop)

    return [pick(x.shape, x) for x in states], [pick((count, *x.shape), x) for x in parts]


def iterate(
    states: Sequence[Value], context: Sequence[Value], turn: Turn
) -> tuple[list[Value], list[Value]]:
    """The states and the stacks after the first turn that says not to go on.

    The states may change their shapes. `turn` is a function of its own, traced when it first runs:
    what it needs from around it, sizes too, it must take from `context`.
    """
    count, given = len(states), [value for value in context if value.footprint is None]
    constants = [None if value.footprint is None else value for value in context]

    def flat(number: Value, *inputs: Value) -> list[Value]:
        remaining = iter(inputs[count:])
        around = [value or next(remaining) for value in constants]
        go_on, after, parts = turn(number, list(inputs[:count]), around)
        for old, new in zip(inputs[:count], after, strict=True):
            if old.dtype != new.dtype:
                raise ShapeError(f"a state of a loop changes from {old.dtype} to {new.dtype}")
        return [reshape(go_on, ()), *after, *parts]

    results = tracer.get().iterate(flat, states, given)
    return results[:count], results[count:]


def _invariants(results: Sequence[Value], carried: Sequence[Value]) -> list[Value]:
    """What a step uses that is the same in all of them. Constants and views stay in the step."""
    order, varying = nodes(results), set(carried)
    for value in order:
        if not varying.isdisjoint(value.inputs):
            varying.add(value)
    used, found = set(results), []
    for value in reversed(order):
        if value not in used or value.folds:
            continue
        if (
            value in varying
            or is_plain_view(value)
            or isinstance(value.primitive, p.Iota | p.Sizes)
        ):
            used.update(value.inputs)
        else:
            found.append(value)
    return found
