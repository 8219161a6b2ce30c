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
        where = " (queued at {}:{})".format(*self.line)
        errors = {
            x: error_of(x, int(flag[0]), self.bound, where) for x, flag in self.flags if flag[0]
        }
        if not inputs and not errors:
            return {}
        found = self._spread(errors, inputs)
        spoiled = {i: found[x] for i, x in enumerate(self.plan.outputs) if x in found}
        if (cause := next((spoiled[i] for i in self.kept if i in spoiled), None)) is None:
            return spoiled
        # The other results of a step that did nothing were computed from its arrays' old contents.
        positions = range(len(self.plan.outputs))
        return {i: Spoiled(cause.fault, lacks_step=i in self.kept) for i in positions}

    def _spread(
        self, errors: Mapping[Value, Error], inputs: Mapping[int, Spoiled]
    ) -> dict[Value, Spoiled]:
        """An error counts as one of its own unless it may only follow from an earlier one."""
        order, found, faults = nodes(self.plan.outputs), dict[Value, Spoiled](), dict[str, Fault]()
        in_loops = next((errors[x] for x in errors.keys() - set(order)), None)
        for value in order:
            causes = [found.get(x) for x in value.inputs]
            if isinstance(value.primitive, p.Input):
                causes.append(inputs.get(value.primitive.position))
            cause = min(filter(None, causes), key=lambda x: x.lacks_step, default=None)
            error = in_loops if isinstance(value.primitive, Repeat) else errors.get(value)
            if error and (cause is None or cause.lacks_step):
                if (key := "" if self.kept else str(error)) not in faults:  # a step fails once
                    faults[key] = outcomes.add(Fault(error, self.thread))
                cause = Spoiled(faults[key])
            if cause:
                found[value] = cause
        return found
