"""Results that have a gradient of their own, in the place of that of the nodes that make them.

Such a node exists only while a gradient is being built. No compiler sees one.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from pumice.core.dtypes import BOOL
from pumice.core.errors import UnsupportedError
from pumice.graph import primitives as p
from pumice.graph.loops import Pick
from pumice.graph.value import Value, apply

Values: TypeAlias = Sequence[Value]
Rule: TypeAlias = Callable[[Values, Values, Values], Sequence[Value | None]]
"""From the results' gradients, the results and the operands: the gradients of the first operands.

It uses no other value, since a loop rebuilds its body.
"""

differentiating: ContextVar[bool] = ContextVar("differentiating", default=False)


@dataclass(frozen=True, eq=False)
class CustomVJP(p.Primitive):
    """Its inputs are `count` results, which `Pick` reaches as they are, and then the operands."""

    foldable = False
    rule: Rule
    count: int

    def infer(self, inputs: Sequence[p.Typed]) -> p.Inferred:
        return (), BOOL


def with_vjp(results: Values, operands: Values, rule: Rule) -> list[Value]:
    if not differentiating.get():
        return list(results)
    node = apply(CustomVJP(rule, len(results)), *results, *operands)
    return [apply(Pick(i, x.shape, x.dtype), node) for i, x in enumerate(results)]


def with_gradient(result: Value, vjp: Callable[..., Value], x: Value, *others: Value) -> Value:
    """`vjp(gradient, result, x, *others)` is the whole gradient of `x`."""
    if result.footprint is not None:
        return result
    return with_vjp([result], [x, *others], lambda g, y, operands: [vjp(*g, *y, *operands)])[0]


def stop_gradient(x: Value) -> Value:
    return x if x.footprint is not None else with_vjp([x], [], lambda *_: [])[0]


def without_gradient(x: Value, reason: str) -> Value:
    """`x`. It is an error if a gradient has to pass through it."""

    def refuse(*_: Values) -> Values:
        raise UnsupportedError(reason)

    return with_vjp([x], [x], refuse)[0]
