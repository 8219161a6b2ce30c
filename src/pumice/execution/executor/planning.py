"""What the executors that compile have in common: a plan for each segment, and its weights."""

import os
import threading
from weakref import WeakKeyDictionary, WeakSet

from pumice.compiler.options import Options
from pumice.compiler.pipeline import Lowered, lowered
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence, Schedule, choose
from pumice.execution.executor.report import Report, report_plan
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.executor.weights import Weights
from pumice.runtime.budgets import Need
from pumice.runtime.device import Device


class PlanningExecutor:
    def __init__(self, target: Device, options: Options) -> None:
        self.target, self.info, self.options = target, target.info, options
        self._weights = Weights(target)
        self._plans: WeakKeyDictionary[Segment, Plan] = WeakKeyDictionary()
        self._make_locks()
        _executors.add(self)

    def _make_locks(self) -> None:
        self._lock = threading.Lock()

    def prepare(self, segment: Segment) -> None:
        features = self.target.features
        self.adopt(segment, lowered(segment.outputs, features, self.options, segment.updates))

    def adopt(self, segment: Segment, steps: Lowered) -> None:
        plan = Plan(steps, self.target, self.options)
        with self._lock:
            self._plans[segment] = plan

    def plan(self, segment: Segment) -> Plan:
        return self._plans[segment]

    def schedule(
        self, bound: BoundSegment, device_outputs: frozenset[int] = frozenset()
    ) -> Schedule:
        with self._lock:
            plan, residence = self.plan(bound.segment), Residence(device_outputs=device_outputs)
            return Schedule(plan, bound.bindings, choose(plan, bound.bindings), residence)

    def report(self, bound: BoundSegment) -> Report:
        return report_plan(self.schedule(bound, frozenset(range(bound.segment.kept))), bound.shape)

    def need(self, bound: BoundSegment, device_outputs: frozenset[int]) -> Need:
        return need_of(self.schedule(bound, device_outputs))


def need_of(schedule: Schedule) -> Need:
    working = sum(schedule.arena.blocks.values()) + schedule.output_bytes
    return Need(sum(schedule.plan.weight_bytes.values()), working)


def _unlock_all() -> None:
    """Another thread may have held their locks, and a forked process has no such thread."""
    for executor in _executors:
        executor._make_locks()


_executors = WeakSet[PlanningExecutor]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_all)
