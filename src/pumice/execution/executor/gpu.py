"""Runs segments on a GPU. It keeps their plans, their weights and their working memory."""

import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial

from pumice.compiler.options import Options
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence, Schedule, choose
from pumice.core import pacing
from pumice.core.errors import Error, OutOfMemoryError, TooLargeError
from pumice.core.gates import Gate
from pumice.core.sizes import Bindings
from pumice.execution.executor.calls import Call, Donation
from pumice.execution.executor.planning import PlanningExecutor, need_of
from pumice.execution.executor.replays import Bucket, Buffers, Replay, Replays
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.executor.workspaces import Workspace
from pumice.runtime import background, submits
from pumice.runtime.arrays import Data
from pumice.runtime.budgets import Budget
from pumice.runtime.device import Device, Place

_LEAST_AHEAD = 8  # the steps from which a bucket is worth preparing before its first call
_MOST_KEPT = 256 << 10  # the bytes of an arena that is not worth releasing after each call


class GpuExecutor(PlanningExecutor):
    def __init__(self, device: Device, options: Options) -> None:
        super().__init__(device, options)
        self.device, self._replays = device, Replays()
        self._idle: list[Workspace] = []

    def _make_locks(self) -> None:
        self._lock, self._gate = threading.Lock(), Gate()

    def capacity(self) -> float:
        with self._lock:
            buffers = {x for plan in self._plans.values() for x in plan.buffers.values()}
        limit = self.device.limit if isinstance(self.device, Budget) else math.inf
        return min(limit, self.device.room() + sum(x.size for x in buffers))

    def close(self) -> None:
        if not self._gate.has_this_thread:
            self._gate.alone(self._give_back)

    def release(self) -> None:
        """Give all working memory back, and keep the weights."""
        self._gate.alone(self._free_workspaces)

    def _free_workspaces(self) -> None:
        with self._lock:
            self._idle.clear()
            self._replays = Replays()

    def _give_back(self, kept: Plan | None = None) -> None:
        """All working memory, and all weights but those of `kept`."""
        self._free_workspaces()
        with self._lock:
            if kept:
                self._weights.adopt(kept)
            for plan in self._plans.values():
                if plan is not kept:
                    plan.buffers.clear()
        if (health := self.device.health).may_call_driver and not health.is_lost:
            self.device.timeline.wait()  # work in flight holds its weights

    def run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        donation: Donation | None = None,
    ) -> list[Data]:
        """Where memory is short, it waits for the other calls, and tries again with all of it."""
        call = partial(self._run, bound, data, device_outputs, donation)
        try:
            return self._gate.beside_others(call)
        except TooLargeError:
            raise
        except OutOfMemoryError:
            pass

        def sparingly() -> list[Data]:
            self._give_back(self.plan(bound.segment))
            return call(may_waste=False)

        return self._gate.alone(sparingly)

    def _run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        donation: Donation | None,
        may_waste: bool = True,
    ) -> list[Data]:
        self.device.health.require()  # a forked process shares its parent's mapped memory
        call = Call(plan := self._plans[bound.segment], bound, data, device_outputs, donation)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(self.device)
        try:
            replay = self._replays.find(plan, bound, call.residence)
            replay = replay or self._replay(plan, bound, call.residence, workspace, may_waste)
            call.gather(replay, workspace, may_waste=may_waste)
            results = call.run(self._replays)
            self.ran(bound, replay, call.buffers)
            return results
        finally:
            self._idle.append(workspace)

    def ran(self, bound: BoundSegment, replay: Replay, buffers: Buffers) -> None:
        """For a profiler: called after each run, while its memory is still as it left it."""

    def _replay(
        self,
        plan: Plan,
        bound: BoundSegment,
        residence: Residence,
        workspace: Workspace,
        may_waste: bool,
    ) -> Replay:
        with self._lock:
            with self._weights.loading(plan) if self._is_ample(plan, bound) else nullcontext():
                choices = choose(plan, bound.bindings, may_substitute=True)
            if (bucket := self._replays.fitting(plan, bound.bindings, residence, choices)) is None:
                padded = may_waste and plan.chooser.has_varied
                schedule = Schedule(plan, bound.bindings, choices, residence, padded=padded)
                self._admit(schedule, workspace)
                self._weights.load(plan)
                bucket = self._bucket(schedule, residence)
            replay = self._replays.add(bound, bucket)
        is_worthwhile = len(plan.steps) >= _LEAST_AHEAD and not isinstance(self.device, Budget)
        if is_worthwhile and may_waste and replay.may_be_open and plan.chooser.has_varied:
            references = weakref.ref(self), weakref.ref(bound.segment)
            background.add(_LookAhead(*references, bound.bindings, residence))
        return replay

    def _bucket(self, schedule: Schedule, residence: Residence) -> Bucket:
        is_large = sum(schedule.blocks[Place.DEVICE].values()) > _MOST_KEPT
        return Bucket(schedule, residence, self.options.releases_workspace and is_large)

    def prepare_bucket(self, plan: Plan, bindings: Bindings, residence: Residence) -> bool:
        """Do ahead what the first call with such sizes would, but for allocating their tensors.

        It tells whether larger sizes may be worth that too.
        """

        def prepare() -> bool:
            if not (plan.is_loaded and self._replays.lacks(plan, bindings, residence)):
                return plan.is_loaded
            with self._lock:
                choices = choose(plan, bindings, may_substitute=True)
            if (bucket := self._replays.fitting(plan, bindings, residence, choices)) is None:
                schedule = Schedule(plan, bindings, choices, residence, padded=True)
                if not submits.is_short(schedule.seconds(bindings)):
                    return False
                bucket = self._bucket(schedule, residence)
            bucket.warm(bindings)
            self._replays.admit(bucket, bindings)
            return True

        return self._gate.beside_others(prepare)

    def _admit(self, schedule: Schedule, workspace: Workspace) -> None:
        """Raise, before anything is allocated, unless all that is still missing has room."""
        more = dict.fromkeys(Place, 0)
        more[Place.DEVICE] = self._weights.missing_bytes(schedule.plan) + schedule.output_bytes
        blocks = workspace.blocks | workspace.stagings[0].blocks
        for block, size in schedule.arena.blocks.items():
            more[block[0]] += max(size - (blocks[block].size if block in blocks else 0), 0)
        excess, why = max(
            (sum(more.values()) - self._allowance(), "memory_limit"),
            (more[Place.DEVICE] - self.device.room(), "what its driver has free"),
        )
        if excess > 0:
            need = need_of(schedule)
            raise need.refusal(self.info.id, sum(need) - int(excess), why)

    def _allowance(self) -> float:
        return self.device.limit - self.device.used if isinstance(self.device, Budget) else math.inf

    def _is_ample(self, plan: Plan, bound: BoundSegment) -> bool:
        """Whether its weights can go up while its kernels are built, since all will surely fit."""
        if plan.is_loaded or self.options.tune:
            return False
        weights, tensors = sum(plan.weight_bytes.values()), sum(plan.measure(bound.bindings))
        return weights + 4 * max(tensors - weights, 0) <= min(self.device.room(), self._allowance())


@dataclass
class _LookAhead:
    """A job that prepares one bucket in each turn, so that urgent jobs and exit need not wait.

    It keeps no session alive between turns. An error shows if a call meets it too.
    """

    executor: weakref.ref[GpuExecutor]
    segment: weakref.ref[Segment]
    start: Bindings
    residence: Residence
    remaining: list[Bindings] | None = None

    def __call__(self) -> None:
        if not ((executor := self.executor()) and (segment := self.segment())):
            return
        plan = executor.plan(segment)
        with suppress(Error, ZeroDivisionError):
            if self.remaining is None:
                self.remaining = [*filter(segment.admits, plan.chooser.ahead(self.start))]
            pacing.give_way()
            if self.remaining and executor.prepare_bucket(
                plan, self.remaining.pop(0), self.residence
            ):
                background.add(self)
