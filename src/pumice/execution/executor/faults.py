"""Turns the flags that a run has set into errors, and finds the outputs that depend on them."""

import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from pumice.compiler.plan.plan import Plan
from pumice.core.dtypes import NDArray
from pumice.core.errors import Error, OutOfRangeError
from pumice.execution.executor.segments import BoundSegment
from pumice.graph import primitives as p
from pumice.graph.loops import Repeat
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.ops.assertions import Assertion
from pumice.runtime import outcomes
from pumice.runtime.outcomes import Fault, Outcome, Spoiled

Checks: TypeAlias = dict[int, tuple[Outcome, int]]
"""For the inputs whose checks are still in flight, their run and their position in its outputs."""


def error_of(check: Value, flag: int, bound: BoundSegment, suffix: str = "") -> Error:
    shape = check.inputs[0].shape if check.inputs else ()
    match check.primitive:
        case p.Launch(kernel):
            return OutOfRangeError(f"{check.origin}: {kernel.fault(flag)}")
        case Assertion(_, error, message, indexed):
            if indexed is None:
                return error(message + suffix)
            shape = indexed
    error_ = p.out_of_range(tuple(map(bound.resolve, shape)))
    return OutOfRangeError(f"{check.origin}: {error_}{suffix}")


class QueuedRun(NamedTuple):
    plan: Plan
    bound: BoundSegment
    flags: Sequence[tuple[Value, NDArray]]
    inputs: Checks
    kept: Sequence[int]
    """The outputs that a failed step leaves as they were."""
    thread: threading.Thread
    line: tuple[str, int]
    memory: object
    """That of the flags."""

    def spoiled(self) -> dict[int, Spoiled]:
        """By the positions of its outputs, once it has ended."""
        inputs = {i: x for i, (outcome, n) in self.inputs.items() if (x := outcome.spoiled(n))}
        own = {}
        for check, flag in self.flags:
            if flag[0]:
                where = " (queued at {}:{})".format(*self.line)
                own[check] = Spoiled(
                    Fault(error_of(check, int(flag[0]), self.bound, where), self.thread)
                )
        if own and not inputs:  # otherwise they may only follow from those
            first = outcomes.add(next(iter(own.values())).fault)
            own = dict.fromkeys(own, Spoiled(first)) if self.kept else own
        return _spread(self.plan, own, inputs, self.kept) if own or inputs else {}


def _spread(
    plan: Plan, checks: Mapping[Value, Spoiled], inputs: Mapping[int, Spoiled], kept: Sequence[int]
) -> dict[int, Spoiled]:
    order = nodes(plan.outputs)
    in_loops = [checks[x] for x in checks.keys() - set(order)]
    found: dict[Value, Spoiled] = {}
    for value in order:
        causes = [found.get(x) for x in value.inputs] + [checks.get(value)]
        if isinstance(value.primitive, p.Input):
            causes.append(inputs.get(value.primitive.position))
        elif isinstance(value.primitive, Repeat):
            causes += in_loops
        if cause := min(filter(None, causes), key=lambda x: x.is_valid, default=None):
            found[value] = cause
    spoiled = {i: found[x] for i, x in enumerate(plan.outputs) if x in found}
    cause = next((spoiled[i] for i in kept if i in spoiled), None)
    return spoiled | dict.fromkeys(kept, cause._replace(is_valid=True)) if cause else spoiled
