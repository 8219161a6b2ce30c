"""Makes a step leave its arrays as they were if one of its checks fails, or an earlier step's did.

A step writes in place and does not wait for its checks. So the device has to decide.
"""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import cast

from pumice import ops
from pumice.core.dtypes import INT32, INT64, UINT32, UINT64
from pumice.core.errors import OutOfRangeError
from pumice.graph import primitives as p
from pumice.graph.loops import Pick, Repeat
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply, at_hand, keeps_order, originating
from pumice.ops.assertions import Assertion, checking
from pumice.ops.indexing import block


def guarded(
    outputs: Sequence[Value], olds: Mapping[int, Value], halted: Value, max_bindings: int = 0
) -> list[Value]:
    """Whether steps are halted after this one, and then `outputs`, of which some replace `olds`.

    The first is `halted` itself if there is nothing to check, or if a check cannot be made ahead.
    """
    order = nodes(outputs)
    if launches := [x for x in order if _hides_checks(x)]:
        written = {
            x for i, old in olds.items() for x in _updates_of(old, outputs[i]) or [outputs[i]]
        }
        if not all(_may_report(x, max_bindings) for x in launches) or written & {*nodes(launches)}:
            return [halted, *outputs]
        order = nodes(outputs := rewrite(outputs, _reporting))
    reports = [_report_of(x) for x in order if _hides_checks(x)]
    verdicts = {x: _fails(x) for x in order if _is_check(x)}
    verdicts = {x: bad for x, bad in verdicts.items() if at_hand(bad) is None or at_hand(bad)}
    if not verdicts and not reports:
        return [halted, *outputs]
    failed = functools.reduce(operator.or_, dict.fromkeys([*verdicts.values(), *reports]), halted)
    chains = {position: _updates_of(old, outputs[position]) for position, old in olds.items()}
    partial = {update for chain in chains.values() for update in chain or ()}

    wholes = {outputs[position]: old for position, old in olds.items() if chains[position] is None}
    made = dict[Value, Value]()

    def kept(old: Value, new: Value) -> Value:
        made[result := ops.where(failed, ops.reshape(old, new.shape), new)] = old
        return result

    def rule(value: Value, inputs: list[Value]) -> Value | None:
        """Later nodes take the guarded values, so that no other version has to be stored."""
        if value in wholes and value not in partial:
            return kept(wholes[value], apply(value.primitive, *inputs))
        if value not in partial:
            return None
        x, new, *rest = inputs
        if isinstance(value.primitive, p.UpdateSlice):
            old = block(x, value.primitive.starts, new.shape)
            return apply(value.primitive, x, ops.where(failed, old, new))
        return apply(value.primitive, x, new, rest[0] & ~failed, *rest[1:])

    results = rewrite(outputs, rule)
    for position, old in olds.items():
        if chains[position] is None and made.get(results[position]) is not old:
            results[position] = kept(old, results[position])
    return [functools.reduce(operator.or_, map(_raising, verdicts.items()), failed), *results]


def _is_check(value: Value) -> bool:
    return isinstance(value.primitive, p.Gather | p.Scatter) and not value.folds


def _hides_checks(value: Value) -> bool:
    if isinstance(value.primitive, Repeat):
        return any(_is_check(x) or _hides_checks(x) for x in nodes(value.primitive.results))
    return isinstance(value.primitive, p.Launch) and value.primitive.kernel.is_checked


def _may_report(value: Value, max_bindings: int) -> bool:
    """Whether it is a user's kernel, with room for its flag and one more buffer."""
    if not isinstance(launch := value.primitive, p.Launch):
        return False
    return len(launch.split(value.inputs)[0]) + len(launch.results) + 2 <= max_bindings


def _reporting(value: Value, inputs: list[Value]) -> Value | None:
    if not (isinstance(launch := value.primitive, p.Launch) and launch.kernel.is_checked):
        return None
    results = (*launch.results, p.LaunchOutput((1,), UINT32, keeps=True))
    return apply(
        p.Launch(launch.kernel, launch.groups, results), *inputs, ops.full((1,), 0, UINT32)
    )


def _report_of(launch: Value) -> Value:
    last = len(cast(p.Launch, launch.primitive).results) - 1
    return ops.reshape(apply(Pick(last, (1,), UINT32), launch), ()) > 0


def _indexing(check: Value) -> tuple[int, Value | None, Sequence[Value]]:
    """Its first axis, its mask and its indices."""
    assert isinstance(check.primitive, p.Gather | p.Scatter)
    if isinstance(check.primitive, p.Scatter):
        return check.primitive.axis, check.inputs[2], check.inputs[3:]
    return check.primitive.axis, None, check.inputs[1:]


def _fails(check: Value) -> Value:
    axis, mask, indices = _indexing(check)
    failed = ops.constant(False)
    with originating(check.origin):
        for index, size in zip(indices, check.inputs[0].shape[axis:], strict=False):
            if mask is None and isinstance(index.primitive, p.Broadcast):
                index = index.inputs[0]
            index = index if index.dtype == UINT64 else ops.convert(index, INT64)
            bad = index >= size if index.dtype == UINT64 else (index >= size) | (index < -size)
            bad = ops.convert(bad if mask is None else bad & mask, INT32)
            failed |= ops.reduce("maximum", bad, range(bad.ndim), keepdims=False) > 0
    return failed


def _raising(verdict: tuple[Value, Value]) -> Value:
    """False. Computing it raises what the check would, which a failed step may never reach."""
    check, bad = verdict
    own = check.primitive
    if not isinstance(own, Assertion):
        own = Assertion(0, OutOfRangeError, "an index is out of range", check.inputs[0].shape)
    with originating(check.origin):
        return checking(own, bad)


def _updates_of(old: Value, new: Value) -> list[Value] | None:
    """The updates of parts that lead from `old` to `new`, if nothing else does."""
    chain = []
    while new is not old:
        if isinstance(new.primitive, p.Scatter | p.UpdateSlice):
            chain.append(new)
        elif not keeps_order(new):
            return None
        new = new.inputs[0]
    return chain
