"""Runs segments on `cpu`, as compiled kernels. Inputs and results are NumPy's arrays."""

import math
import time
from array import array
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from pumice.compiler.options import Options
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence, Schedule, choose
from pumice.core import stopping
from pumice.core.dtypes import NDArray
from pumice.core.errors import TooLargeError, UnsupportedError
from pumice.core.features import Processor
from pumice.execution.executor import faults
from pumice.execution.executor.planning import PlanningExecutor, need_of
from pumice.execution.executor.report import Report
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.executor.tables import ARENA, EXTERNAL, FRAME, Sized, Table
from pumice.execution.executor.uncompiled import NumpyExecutor, host_memory
from pumice.runtime.arrays import Data, memory_of
from pumice.runtime.budgets import Need
from pumice.runtime.cpu import host, pool
from pumice.runtime.cpu.device import CpuDevice, allocate
from pumice.runtime.device import Device
from pumice.runtime.discovery import CPU

_NOTHING = frozenset[int]()
_LONGEST_BLIND = 0.1  # the seconds for which Ctrl-C may have to wait
_MOST_SLOWDOWN = 8  # of a first run, beside its estimate
_MOST_TABLES = 32  # of one plan
_MOST_KEPT = 64 << 20  # the bytes of an arena that is not worth releasing after each call
_REFUSALS = UnsupportedError, TooLargeError


@dataclass(eq=False)
class _Replay:
    """One shape's use of a table."""

    table: Table
    sized: Sized
    shapes: Sequence[tuple[int, ...]]
    """Those of the outputs."""
    seconds: float
    """What its last run took."""


class _Workspace:
    def __init__(self) -> None:
        self.caller, self.arena = pool.Caller(), allocate(0)


class CpuExecutor(PlanningExecutor):
    """NumPy runs what no kernel can: a user's threads that work together, and too large tensors."""

    device = None

    def __init__(self, processor: Processor, options: Options, limit: int | None = None) -> None:
        self._threads = min(options.threads or host.usable_threads(), pool.MOST_THREADS)
        options = replace(options, precision="high") if options.precision == "half" else options
        target = cast(Device, CpuDevice(CPU, processor, self._threads))
        super().__init__(target, replace(options, tune=False))
        self._limit, self.numpy = limit, NumpyExecutor(limit)
        self._tables: WeakKeyDictionary[Segment, dict[Hashable, list[Table]]] = WeakKeyDictionary()
        self._replays: WeakKeyDictionary[BoundSegment, dict[frozenset[int], _Replay | None]] = (
            WeakKeyDictionary()
        )
        self._idle: list[_Workspace] = []

    def capacity(self) -> float:
        return math.inf if self._limit is None else self._limit

    def schedule(self, bound: BoundSegment, device_outputs: frozenset[int] = _NOTHING) -> Schedule:
        with self._lock:
            return _schedule(self.plan(bound.segment), bound, _NOTHING, padded=False)

    def report(self, bound: BoundSegment) -> Report:
        try:
            return super().report(bound)
        except _REFUSALS:
            return self.numpy.report(bound)

    def need(self, bound: BoundSegment, device_outputs: frozenset[int] = _NOTHING) -> Need:
        try:
            return super().need(bound, device_outputs)
        except _REFUSALS:
            return self.numpy.need(bound)

    def close(self) -> None:
        """A run that is under way holds what it needs."""
        with self._lock:
            self._tables, self._replays, self._idle = WeakKeyDictionary(), WeakKeyDictionary(), []
            for plan in self._plans.values():
                plan.buffers.clear()
        self.numpy.close()

    def run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        spent: frozenset[int] = _NOTHING,
    ) -> list[Data]:
        """It may write over the inputs in `spent`, even if it then fails."""
        stopping.poll()
        with host_memory():
            try:
                replay = self._replays[bound][spent]
            except KeyError:
                replay = self._prepare(bound, spent)
            if replay is None:
                return self.numpy.run(bound, data, device_outputs)
            return self._run(replay, bound, data)

    def seconds(self, bound: BoundSegment, spent: frozenset[int]) -> float:
        """At the peak rates, or infinite for NumPy. It does now what the first run would."""
        known = self._replays.get(bound, {})
        with host_memory():
            replay = known[spent] if spent in known else self._prepare(bound, spent)
        return replay.sized.seconds if replay else math.inf

    def _prepare(self, bound: BoundSegment, spent: frozenset[int]) -> _Replay | None:
        replay = None
        with self._lock:
            with suppress(*_REFUSALS):
                table = self._table(bound, spent)
                sized = table.sized(bound.bindings, self._threads)
                shapes = table.schedule.measure(bound.bindings)[0]
                replay = _Replay(table, sized, shapes, _MOST_SLOWDOWN * sized.seconds)
            self._replays.setdefault(bound, {})[spent] = replay
        return replay

    def _table(self, bound: BoundSegment, spent: frozenset[int]) -> Table:
        plan, buckets = self.plan(bound.segment), self._tables.setdefault(bound.segment, {})
        for table in buckets.get(key := (plan.chooser.bucket(bound.bindings), spent), ()):
            numbers = (capacities := table.schedule.capacities).evaluate(bound.bindings)
            if numbers is not None and capacities.are_within_limits(numbers):
                return table
        schedule = _schedule(plan, bound, spent, padded=self._limit is None and bool(buckets))
        if self._limit is not None:
            held = {x for other in self._plans.values() for x in other.buffers.values()}
            weights = sum(x.size for x in held) + self._weights.missing_bytes(plan)
            if sum(need := need_of(schedule)._replace(weights=weights)) > self._limit:
                raise need.refusal("cpu", self._limit, "memory_limit")
        self._weights.load(plan)
        if sum(map(len, buckets.values())) >= _MOST_TABLES:
            del buckets[next(iter(buckets))]
        buckets.setdefault(key, []).append(table := Table(schedule))
        return table

    def _run(self, replay: _Replay, bound: BoundSegment, data: Sequence[Data]) -> list[Data]:
        table, frame, tensors = replay.table, replay.sized.frame[:], dict[int, NDArray]()
        schedule, plan, results = table.schedule, table.schedule.plan, list[Data]()
        for position, given in schedule.device_inputs.items():
            dtype = bound.segment.inputs[position].dtype
            tensors[given] = np.asarray(memory_of(data[position], None), dtype, "C")
        for tensor, value, shape in zip(plan.results, plan.outputs, replay.shapes, strict=True):
            if tensor is None:
                results += bound.on_host([value], bound.feeds(data))
            elif (known := tensors.get(tensor)) is not None:  # it was spent, or is wanted twice
                results.append(known if known.shape == shape else known.reshape(shape))
            else:
                results.append(tensors.setdefault(tensor, np.empty(shape, value.dtype)))
        for place, tensor in enumerate(schedule.external, EXTERNAL):
            frame[place] = tensors[tensor].ctypes.data
        self._execute(replay, frame)
        for check, flag in zip(schedule.flags.values(), frame[table.flags], strict=True):
            if flag:
                raise faults.error_of(check, flag, bound)
        for position in table.repeated:
            results[position] = np.array(results[position])
        return results

    def _execute(self, replay: _Replay, frame: "array[int]") -> None:
        table, idle = replay.table, self._idle
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = _Workspace()
        if workspace.arena.size < table.arena_bytes:
            del workspace.arena  # first, so that both are never held
            workspace.arena = allocate(table.arena_bytes)
        frame[ARENA], frame[FRAME] = workspace.arena.handle, frame.buffer_info()[0]
        is_long, start = table.has_users or replay.seconds > _LONGEST_BLIND, time.perf_counter()
        run = workspace.caller.run_long if is_long else workspace.caller.run
        run(frame, table.commands, replay.sized.threads)
        replay.seconds = time.perf_counter() - start
        if not (self.options.releases_workspace and workspace.arena.size > _MOST_KEPT):
            idle.append(workspace)


def _schedule(plan: Plan, bound: BoundSegment, spent: frozenset[int], *, padded: bool) -> Schedule:
    """Kernels read each input and write each result where it lies."""
    residence = Residence(tuple(plan.inputs), frozenset(range(len(plan.outputs))), spent)
    return Schedule(plan, bound.bindings, choose(plan, bound.bindings), residence, padded=padded)
