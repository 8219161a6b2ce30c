"""Runs a segment on a GPU: finds the buffers of a call, queues its work and makes its results."""

import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import numpy as np

from pumice.compiler.lower.fusion import base
from pumice.compiler.options import Options
from pumice.compiler.plan.arena import RESULTS, Block
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence, Schedule, choose
from pumice.core import callers
from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.errors import DeviceError, Error, OutOfMemoryError, TooLargeError
from pumice.core.gates import Gate
from pumice.core.interrupts import deferred
from pumice.execution.executor import faults
from pumice.execution.executor.layouts import Layout, Views
from pumice.execution.executor.replays import Bucket, Replay, Replays
from pumice.execution.executor.report import Report, report_gpu
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.executor.weights import Weights
from pumice.execution.executor.workspaces import Staging, Workspace
from pumice.graph import primitives as p
from pumice.graph.value import Value
from pumice.runtime import outcomes, workers
from pumice.runtime.arrays import Data, DeviceArray, memory_of, unshared
from pumice.runtime.budgets import Budget, Need
from pumice.runtime.device import LEAST_PINNED, Buffer, Device, Place, Reserve
from pumice.runtime.outcomes import Fault, Outcome, Spoiled

_LEAST_RESERVED = 1 << 20
"""A tensor that is appended to has room to double, up to these bytes, or to grow by a quarter."""

_is_shared = attrgetter("is_shared")
_Checks = dict[int, tuple[Outcome, int]]


class Donation(NamedTuple):
    """Inputs that nothing else holds, for a run whose outputs all stay on the device."""

    positions: frozenset[int]
    commit: Callable[[list[Data]], None]
    """Takes the results. Ctrl-C cannot come between the queuing of the work and this."""
    kept: Sequence[int] = ()
    """For a guarded step, the outputs that are as they were before if it fails."""


class GpuExecutor:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.info, self._options = device, device.info, options
        self._weights, self._replays = Weights(device), Replays()
        self._plans: WeakKeyDictionary[Segment, Plan] = WeakKeyDictionary()
        self._idle: list[Workspace] = []
        self._lock, self._gate = threading.Lock(), Gate()
        self._appending = threading.Lock()

    def prepare(self, segment: Segment) -> None:
        plan = Plan(segment.outputs, self.device, self._options, updates=segment.updates)
        with self._lock:
            self._plans[segment] = plan

    def plan(self, bound: BoundSegment) -> Plan:
        return self._plans[bound.segment]

    def schedule(
        self, bound: BoundSegment, device_outputs: frozenset[int] = frozenset()
    ) -> Schedule:
        with self._lock:
            plan, residence = self.plan(bound), Residence(device_outputs=device_outputs)
            return Schedule(plan, bound.bindings, choose(plan, bound.bindings), residence)

    def report(self, bound: BoundSegment) -> Report:
        return report_gpu(self.schedule(bound, frozenset(range(bound.segment.kept))), bound.shape)

    def capacity(self) -> float:
        with self._lock:
            buffers = {x for plan in self._plans.values() for x in plan.buffers.values()}
        limit = self.device.limit if isinstance(self.device, Budget) else math.inf
        return min(limit, self.device.room() + sum(x.size for x in buffers))

    def need(self, bound: BoundSegment, device_outputs: frozenset[int]) -> Need:
        return _need(self.schedule(bound, device_outputs))

    def close(self) -> None:
        if not self._gate.has_this_thread:
            self._gate.alone(self._give_back)

    def _give_back(self, kept: Plan | None = None) -> None:
        """All working memory, and all weights but those of `kept`."""
        with self._lock:
            self._idle.clear()
            self._replays = Replays()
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
            self._give_back(self.plan(bound))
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
        device, plan = self.device, self._plans[bound.segment]
        device.health.require()  # a forked process shares its parent's mapped memory
        on_host, on_device, checks = self._inputs(bound, data)
        donated = donation.positions if donation else frozenset()
        extended = self._extended(plan, bound, on_device, device_outputs) if plan.appends else {}
        residence = Residence(tuple(on_device), device_outputs, donated.union(extended))
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(device)
        try:
            replay = self._replays.find(plan, bound, residence)
            replay = replay or self._replay(plan, bound, residence, workspace, may_waste)
            schedule, layout = replay.bucket.schedule, replay.layout
            buffers = self._device_blocks(schedule, workspace)
            self._add_external(buffers, schedule, layout, on_device | extended, may_waste)
            staging, views, given = self._stage(buffers, schedule, layout, workspace, on_host)

            def start() -> int:
                ticket = self._replays.submit(replay, buffers, is_atomic=bool(donated))
                staging.ticket = ticket
                count(bytes_uploaded=layout.uploaded, bytes_downloaded=layout.downloaded)
                return ticket

            def results() -> list[Data]:
                return self._results(
                    plan, bound, data, device_outputs, layout, buffers, views, given
                )

            def queued() -> list[Data]:
                ticket, arrays = start(), results()
                if views.flags or checks:
                    kept = donation.kept if donation else ()
                    find = partial(
                        _find_faults,
                        plan,
                        bound,
                        views.flags,
                        checks,
                        kept,
                        _origin(),
                        staging.blocks.copy(),
                    )
                    outcome = Outcome(device.timeline, ticket, find, is_step=bool(kept))
                    staging.outcome = outcome if views.flags else None
                    for position, array in enumerate(arrays):
                        if isinstance(array, DeviceArray):
                            array._check = outcome, position
                return arrays

            if donation:
                arrays = self._commit(queued, donation, data)
            elif len(device_outputs) == len(plan.outputs):
                arrays = queued()
            else:
                self._finish(start(), replay, bound, views, checks)
                arrays = results()
            if any(map(_is_shared, on_device.values())):
                device.timeline.wait()  # the other library may write to it next
            self.ran(bound, replay, buffers)
            return arrays
        finally:
            self._idle.append(workspace)

    def _inputs(
        self, bound: BoundSegment, data: Sequence[Data]
    ) -> tuple[dict[int, NDArray], dict[int, Buffer], _Checks]:
        """And the checks that they depend on, as far as those are still in flight."""
        device, on_host, on_device, checks = self.device, {}, {}, {}
        for position in bound.segment.inputs:
            given: Any = data[position]
            is_here = type(given) is DeviceArray and given._device is device
            if type(memory := given._memory if is_here else memory_of(given, device)) is not Buffer:
                memory = cast(NDArray, memory)
                if memory.nbytes < LEAST_PINNED or (pinned := device.pin(memory)) is None:
                    on_host[position] = memory
                else:
                    on_device[position] = pinned
                continue
            on_device[position] = memory
            if (check := given._check) and not check[0].is_clean:
                if check[0].is_pending:
                    checks[position] = check
                else:
                    check[0].require(check[1])
        return on_host, on_device, checks

    def _extended(
        self,
        plan: Plan,
        bound: BoundSegment,
        inputs: Mapping[int, Buffer],
        device_outputs: frozenset[int],
    ) -> dict[int, Buffer]:
        """For each input that can be appended to where it lies, the buffer of the result."""
        extended, lengths = {}, plan.append_lengths(bound.bindings)
        with self._appending:
            for (position, output), size in zip(plan.appends.items(), lengths, strict=True):
                buffer = inputs.get(position)
                if not (buffer and (reserve := buffer.reserve) and output in device_outputs):
                    continue
                if (
                    reserve.used == buffer.size
                    and size <= reserve.whole.size
                    and not buffer.is_shared
                ):
                    reserve.used, extended[position] = size, reserve.start(size)
        return extended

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
            if (bucket := self._replays.fitting(plan, bound, residence, choices)) is None:
                padded = may_waste and plan.chooser.has_varied
                schedule = Schedule(plan, bound.bindings, choices, residence, padded=padded)
                self._admit(schedule, workspace)
                self._weights.load(plan)
                bucket = Bucket(schedule, residence, [*schedule.arena.blocks, *schedule.external])
            return self._replays.add(bound, bucket)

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
            need = _need(schedule)
            raise need.refusal(self.info.id, sum(need) - int(excess), why)

    def _allowance(self) -> float:
        return self.device.limit - self.device.used if isinstance(self.device, Budget) else math.inf

    def _is_ample(self, plan: Plan, bound: BoundSegment) -> bool:
        """Whether its weights can go up while its kernels are built, since all will surely fit."""
        if plan.is_loaded or self._options.tune:
            return False
        weights, tensors = sum(plan.weight_bytes.values()), sum(plan.measure(bound.bindings))
        return weights + 4 * max(tensors - weights, 0) <= min(self.device.room(), self._allowance())

    def _device_blocks(self, schedule: Schedule, workspace: Workspace) -> dict[Block | int, Buffer]:
        needs = schedule.blocks[Place.DEVICE]
        if self._options.releases_workspace:
            return {
                block: self.device.allocate(size, Place.DEVICE) for block, size in needs.items()
            }
        workspace.blocks.reserve(self.device, needs)
        return {block: workspace.blocks[block] for block in needs}

    def _add_external(
        self,
        buffers: dict[Block | int, Buffer],
        schedule: Schedule,
        layout: Layout,
        inputs: Mapping[int, Buffer],
        may_waste: bool,
    ) -> None:
        for position, tensor in schedule.device_inputs.items():
            buffers[tensor] = inputs[position]
        for tensor, size in zip(schedule.device_outputs, layout.allocated, strict=True):
            if tensor in buffers:
                continue
            if tensor in schedule.plan.appended and may_waste:
                room = size + max(size // 4, min(size, _LEAST_RESERVED))
                room = max(size, min(room, self.device.features.max_allocation))
                buffers[tensor] = Reserve(self.device.allocate(room, Place.DEVICE), size).start(
                    size
                )
            else:
                buffers[tensor] = self.device.allocate(size, Place.DEVICE)

    def _stage(
        self,
        buffers: dict[Block | int, Buffer],
        schedule: Schedule,
        layout: Layout,
        workspace: Workspace,
        inputs: Mapping[int, NDArray],
    ) -> tuple[Staging, Views, dict[int, NDArray]]:
        """Add the host's blocks, and fill them. Last, it returns the results that need no copy."""
        needs, given = schedule.blocks[Place.HOST], {}
        staging = workspace.staging() if needs else Staging()
        staging.blocks.reserve(self.device, needs)
        for block in needs:
            buffers[block] = staging.blocks[block]
        if RESULTS in needs and (
            shared := workspace.zero_copy_output(buffers[RESULTS].size, layout.downloaded)
        ):
            buffers[RESULTS], given = shared[0], layout.results_in(shared[1])
        views, staging.ticket = layout.views(staging.blocks, inputs), None
        for position, target in views.inputs.items():
            workers.copy(target, inputs[position])
        for _, flag in views.flags:
            flag[0] = 0
        return staging, views, given

    def _commit(
        self, queued: Callable[[], list[Data]], donation: Donation, data: Sequence[Data]
    ) -> list[Data]:
        timeline = self.device.timeline
        with deferred() if donation.positions else nullcontext():
            before = timeline.submitted
            try:
                arrays = queued()
            except Error as error:
                if not donation.positions or timeline.submitted == before:
                    raise
                lost = Fault(DeviceError(f"an update in place broke off halfway: {error}"))
                outcome = Outcome(timeline, before, lambda: {0: Spoiled(lost)}, is_step=False)
                for position in donation.positions:
                    cast(DeviceArray, data[position])._check = outcome, 0
                raise lost.report() from error
            with deferred():
                donation.commit(arrays)
        return arrays

    def _finish(
        self, ticket: int, replay: Replay, bound: BoundSegment, views: Views, checks: _Checks
    ) -> None:
        start = time.perf_counter()
        self.device.timeline.wait(ticket, replay.seconds)
        replay.seconds = time.perf_counter() - start
        for outcome, position in checks.values():
            outcome.require(position)
        for check, flag in views.flags:
            if flag[0]:
                raise faults.error_of(check, int(flag[0]), bound)

    def ran(
        self, bound: BoundSegment, replay: Replay, buffers: Mapping[Block | int, Buffer]
    ) -> None:
        """For a profiler: called after each run, while its memory is still as it left it."""

    def _results(
        self,
        plan: Plan,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        layout: Layout,
        buffers: Mapping[Block | int, Buffer],
        views: Views,
        given: dict[int, NDArray],
    ) -> list[Data]:
        """`given` has the bytes of the tensors that need no copy."""
        results = list[Data]()
        for position, (value, tensor) in enumerate(zip(plan.outputs, plan.results, strict=True)):
            shape = layout.shapes[position]
            if tensor is None:
                results.append(self._without_kernel(value, bound, data, position in device_outputs))
            elif position in device_outputs:
                old: Any = (
                    data[place] if (place := plan.replaced.get(position)) is not None else None
                )
                if (
                    type(old) is DeviceArray
                    and old._memory is buffers[tensor]
                    and old._shape == shape
                ):
                    old._check = None
                    results.append(old)  # it was donated, so nothing sees it change
                else:
                    results.append(DeviceArray(buffers[tensor], shape, value.dtype, self.device))
            elif tensor in given:
                result = given[tensor].view(value.dtype).reshape(shape)
                results.append(result.copy() if tensor in plan.results[:position] else result)
            else:
                results.append(result := np.empty(shape, value.dtype))
                workers.copy(result.reshape(-1), views.outputs[tensor])
        return results

    def _without_kernel(
        self, output: Value, bound: BoundSegment, data: Sequence[Data], device_outputs: bool
    ) -> Data:
        source = base(output).primitive
        if not isinstance(source, p.Input):
            return bound.on_host([output], {})[0]
        given, shape = data[source.position], bound.shape(output)
        if device_outputs and isinstance(given, DeviceArray):
            memory = memory_of(given, self.device)
            memory = memory if isinstance(memory, Buffer) else memory.reshape(shape)
            return unshared(DeviceArray(memory, shape, output.dtype, self.device))
        return np.array(np.asarray(given), output.dtype, order="C").reshape(shape)


def _origin() -> tuple[threading.Thread, str]:
    frame = callers.user_frame()
    return threading.current_thread(), f" (queued at {frame.f_code.co_filename}:{frame.f_lineno})"


def _find_faults(
    plan: Plan,
    bound: BoundSegment,
    flags: Sequence[tuple[Value, NDArray]],
    checks: _Checks,
    kept: Sequence[int],
    origin: tuple[threading.Thread, str],
    _: object,
) -> dict[int, Spoiled]:
    """The last argument keeps the memory of the flags alive."""
    inputs = {i: found for i, (outcome, n) in checks.items() if (found := outcome.spoiled(n))}
    errors = {x: faults.error_of(x, int(flag[0]), bound, origin[1]) for x, flag in flags if flag[0]}
    if not inputs and not errors:
        return {}
    own = {check: Spoiled(Fault(error, origin[0])) for check, error in errors.items()}
    if own and not inputs:  # otherwise they may only follow from those
        first = outcomes.add(next(iter(own.values())).fault)
        own = dict.fromkeys(own, Spoiled(first)) if kept else own
    return faults.spoiled_outputs(plan, own, inputs, kept)


def _need(schedule: Schedule) -> Need:
    working = sum(schedule.arena.blocks.values()) + schedule.output_bytes
    return Need(sum(schedule.plan.weight_bytes.values()), working)
