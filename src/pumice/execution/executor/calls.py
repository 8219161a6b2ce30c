"""One call of a plan: it gathers the buffers, queues the work and makes the results."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np

from pumice.compiler.lower.nodes import base
from pumice.compiler.plan.arena import RESULTS, Block
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence
from pumice.core import callers
from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.errors import DeviceError, Error
from pumice.core.interrupts import deferred
from pumice.execution.executor import faults
from pumice.execution.executor.replays import Replay, Replays
from pumice.execution.executor.segments import BoundSegment
from pumice.execution.executor.workspaces import Workspace
from pumice.graph import primitives as p
from pumice.graph.value import Value
from pumice.runtime import workers
from pumice.runtime.arrays import Data, DeviceArray, memory_of, unshared
from pumice.runtime.device import LEAST_PINNED, Buffer, Place, Reserve
from pumice.runtime.outcomes import Fault, Outcome, Spoiled

_LEAST_RESERVED = 1 << 20
"""A tensor that is extended twice can grow by a quarter or, unless it is tiny, by these bytes."""

_is_shared = attrgetter("is_shared")
_appending = threading.Lock()
_NOTHING = frozenset[int]()


class Donation(NamedTuple):
    """Inputs that nothing else holds, for a run whose outputs all stay on the device."""

    positions: frozenset[int]
    commit: Callable[[list[Data]], None]
    """Takes the results. Ctrl-C cannot come between the queuing of the work and this."""
    kept: Sequence[int] = ()
    """For a guarded step, the outputs that are as they were before if it fails."""


class Call:
    def __init__(
        self,
        plan: Plan,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        donation: Donation | None,
    ) -> None:
        self._plan, self._bound, self._data, self._donation = plan, bound, data, donation
        self._device = device = plan.device
        self._on_host: dict[int, NDArray] = {}
        self._on_device: dict[int, Buffer] = {}
        self._checks: faults.Checks = {}
        for position in bound.segment.inputs:
            given: Any = data[position]
            is_here = type(given) is DeviceArray and given._device is device
            memory: Any = given._memory if is_here else memory_of(given, device)
            if type(memory) is Buffer:
                self._on_device[position] = memory
                if (check := given._check) and not check[0].is_clean:
                    self._inherit(position, *check)
            elif memory.nbytes < LEAST_PINNED or (pinned := device.pin(memory)) is None:
                self._on_host[position] = memory
            else:
                self._on_device[position] = pinned
        donated = donation.positions if donation else _NOTHING
        if plan.appends:
            donated = donated.union(self._extend(device_outputs))
        self.residence = Residence(tuple(self._on_device), device_outputs, donated)

    def _inherit(self, position: int, outcome: Outcome, output: int) -> None:
        if outcome.is_pending:
            self._checks[position] = outcome, output
        else:
            outcome.require(output)

    def _extend(self, device_outputs: frozenset[int]) -> list[int]:
        """The inputs that can be appended to where they lie. They get their results' buffers."""
        inputs, extended = self._on_device, []
        lengths = self._plan.append_lengths(self._bound.bindings)
        with _appending:
            for (position, output), size in zip(self._plan.appends.items(), lengths, strict=True):
                buffer = inputs.get(position)
                if not (buffer and (reserve := buffer.reserve) and output in device_outputs):
                    continue
                is_longest = reserve.used == buffer.size and not buffer.is_shared
                if is_longest and size <= reserve.whole.size:
                    reserve.used, inputs[position] = size, reserve.start(size)
                    extended.append(position)
        return extended

    def gather(self, replay: Replay, workspace: Workspace, *, may_waste: bool) -> None:
        """Find all its `buffers`, and fill those of the host."""
        self._replay, layout, schedule = replay, replay.layout, replay.bucket.schedule
        self._staging = staging = workspace.staging(schedule)
        self._views = views = replay.bucket.placement.views(workspace, staging)
        self._given: dict[int, NDArray] = {}
        """The bytes of the results that need no copy."""
        self.buffers: dict[Block | int, Buffer] = views.blocks.copy()
        for block, size in replay.bucket.placement.released.items():
            self.buffers[block] = self._device.allocate(size, Place.DEVICE)
        if schedule.external:
            self._add_external(may_waste)
        if RESULTS in views.blocks and (
            shared := workspace.zero_copy_output(views.blocks[RESULTS].size, layout.downloaded)
        ):
            self.buffers[RESULTS], self._given = shared[0], layout.results_in(shared[1])
        staging.ticket = None
        for position, room in views.inputs.items():
            given = self._on_host[position]
            workers.copy(room[: given.size].reshape(given.shape), given)
        for _, flag in views.flags:
            flag[0] = 0

    def _add_external(self, may_waste: bool) -> None:
        schedule, buffers, device = self._replay.bucket.schedule, self.buffers, self._device
        for position, tensor in schedule.device_inputs.items():
            buffers[tensor] = self._on_device[position]
        for tensor, size in zip(schedule.fresh_outputs, self._replay.layout.allocated, strict=True):
            if tensor in self._plan.appended:
                old = self._on_device.get(self._plan.appended[tensor])
                has_grown = may_waste and old is not None and old.reserve is not None
                room = size + has_grown * max(size // 4, min(31 * size, _LEAST_RESERVED))
                room = max(size, min(room, device.features.max_allocation))
                buffers[tensor] = Reserve(device.allocate(room, Place.DEVICE), size).start(size)
            else:
                buffers[tensor] = device.allocate(size, Place.DEVICE)

    def run(self, replays: Replays) -> list[Data]:
        """It waits only for a result that goes to the host, and for memory that others share."""
        if self._donation:
            results = self._commit(replays, self._donation)
        elif len(self.residence.device_outputs) == len(self._plan.outputs):
            results = self._queue(replays)
        else:
            self._finish(self._submit(replays))
            return self._results()
        if any(map(_is_shared, self._on_device.values())):
            self._device.timeline.wait()  # the other library may write to it next
        return results

    def _submit(self, replays: Replays) -> int:
        replay = self._replay
        self._staging.ticket = ticket = replays.submit(replay, self.buffers)
        count(bytes_uploaded=replay.layout.uploaded, bytes_downloaded=replay.layout.downloaded)
        return ticket

    def _finish(self, ticket: int) -> None:
        replay, start = self._replay, time.perf_counter()
        self._device.timeline.wait(ticket, replay.seconds)
        replay.seconds = time.perf_counter() - start
        for outcome, position in self._checks.values():
            outcome.require(position)
        for check, flag in self._views.flags:
            if flag[0]:
                raise faults.error_of(check, int(flag[0]), self._bound)

    def _queue(self, replays: Replays) -> list[Data]:
        ticket, results, flags = self._submit(replays), self._results(), self._views.flags
        if flags or self._checks:
            kept, frame = self._donation.kept if self._donation else (), callers.user_frame()
            run = faults.QueuedRun(
                self._plan,
                self._bound,
                flags,
                self._checks,
                kept,
                threading.current_thread(),
                (frame.f_code.co_filename, frame.f_lineno),
                [*self._staging.blocks.values()],
            )
            outcome = Outcome(self._device.timeline, ticket, run.spoiled, is_step=bool(kept))
            self._staging.outcome = outcome if flags else None
            for position, array in enumerate(results):
                if isinstance(array, DeviceArray):
                    array._check = outcome, position
        return results

    def _commit(self, replays: Replays, donation: Donation) -> list[Data]:
        timeline = self._device.timeline
        with deferred() if donation.positions else nullcontext():
            before = timeline.submitted
            try:
                results = self._queue(replays)
            except Error as error:
                if not donation.positions or timeline.submitted == before:
                    raise
                lost = Fault(DeviceError(f"an update in place broke off halfway: {error}"))
                outcome = Outcome(timeline, before, lambda: {0: Spoiled(lost)}, is_step=False)
                for position in donation.positions:
                    cast(DeviceArray, self._data[position])._check = outcome, 0
                raise lost.report() from error
            with nullcontext() if donation.positions else deferred():
                donation.commit(results)
        return results

    def _results(self) -> list[Data]:
        plan, shapes, results = self._plan, self._replay.layout.shapes, list[Data]()
        device_outputs, replaced = self.residence.device_outputs, self._replay.bucket.replaced
        for position, tensor in enumerate(plan.results):
            if position in replaced:  # it was donated, so nothing sees it change
                results.append(old := cast(DeviceArray, self._data[replaced[position]]))
                old._check = None
                continue
            value, shape = plan.outputs[position], shapes[position]
            if tensor is None:
                results.append(self._without_kernel(value, position in device_outputs))
            elif position in device_outputs:
                results.append(DeviceArray(self.buffers[tensor], shape, value.dtype, self._device))
            elif tensor in self._given:
                result = self._given[tensor].view(value.dtype).reshape(shape)
                results.append(result.copy() if tensor in plan.results[:position] else result)
            else:
                results.append(result := np.empty(shape, value.dtype))
                workers.copy(result.reshape(-1), self._views.outputs[tensor][: result.size])
        return results

    def _without_kernel(self, output: Value, stays: bool) -> Data:
        source = base(output).primitive
        if not isinstance(source, p.Input):
            return self._bound.on_host([output], {})[0]
        given, shape = self._data[source.position], self._bound.shape(output)
        if stays and isinstance(given, DeviceArray):
            memory = memory_of(given, self._device)
            memory = memory if isinstance(memory, Buffer) else memory.reshape(shape)
            return unshared(DeviceArray(memory, shape, output.dtype, self._device))
        return np.array(np.asarray(given), output.dtype, order="C").reshape(shape)
