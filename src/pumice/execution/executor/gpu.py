"""Runs a segment on a GPU, by replaying what was recorded for its shape."""

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np

from pumice.compiler.lower.fusion import base
from pumice.compiler.options import Options
from pumice.compiler.plan.arena import RESULTS, Block
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Schedule
from pumice.core.counters import count
from pumice.core.dtypes import UINT32, DType, NDArray
from pumice.core.errors import OutOfMemoryError, OutOfRangeError, TooLargeError
from pumice.core.gates import Gate
from pumice.execution.executor.interface import NO_TARGETS, Targets
from pumice.execution.executor.report import Report, report_gpu
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.executor.weights import Weights
from pumice.execution.executor.workspaces import Replay, Workspace
from pumice.graph import primitives as p
from pumice.graph.value import Value
from pumice.ops.assertions import Assertion
from pumice.runtime import workers
from pumice.runtime.arrays import Data, DeviceArray, memory_of, unshared
from pumice.runtime.budgets import Budget, Need
from pumice.runtime.device import LEAST_PINNED, Buffer, Device, Level, Place

_MOST_PLACEMENTS = 8


class GpuExecutor:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.info, self._options = device, device.info, options
        self._weights = Weights(device)
        self._plans: WeakKeyDictionary[Segment, Plan] = WeakKeyDictionary()
        self._idle: list[Workspace] = []
        self._lock, self._gate = threading.Lock(), Gate()

    def prepare(self, segment: Segment) -> None:
        plan = Plan(segment.outputs, self.device, self._options)
        with self._lock:
            self._plans[segment] = plan

    def schedule(self, bound: BoundSegment, device_outputs: Collection[int] = ()) -> Schedule:
        with self._lock:
            return Schedule(self._plans[bound.segment], bound.bindings, (), device_outputs)

    def report(self, bound: BoundSegment) -> Report:
        return report_gpu(self.schedule(bound, range(bound.segment.kept)), bound.shape)

    def gives_own_memory(self, bound: BoundSegment) -> bool:
        return self._plans[bound.segment].has_distinct_results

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
            if kept:
                self._weights.adopt(kept)
            for plan in self._plans.values():
                if plan is not kept:
                    plan.buffers.clear()

    def run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        targets: Targets = NO_TARGETS,
    ) -> list[Data]:
        """Where memory is short, it waits for the other calls, and tries again with all of it."""
        try:
            return self._gate.beside_others(lambda: self._run(bound, data, device_outputs, targets))
        except TooLargeError:
            raise
        except OutOfMemoryError:
            pass

        def sparingly() -> list[Data]:
            self._give_back(self._plans[bound.segment])
            return self._run(bound, data, device_outputs, targets, may_waste=False)

        return self._gate.alone(sparingly)

    def _run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        targets: Targets,
        may_waste: bool = True,
    ) -> list[Data]:
        device = self.device
        device.health.require()  # a forked process shares its parent's mapped memory
        memories = {i: memory_of(data[i], device) for i in bound.segment.inputs}
        for position, memory in memories.items():
            if isinstance(memory, np.ndarray) and memory.nbytes >= LEAST_PINNED:
                memories[position] = device.pin(memory) or memory
        device_inputs = tuple([i for i, memory in memories.items() if isinstance(memory, Buffer)])
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(device)
        try:
            key, is_one_shot = (bound, device_inputs, device_outputs), False
            if (replay := workspace.find(key)) is None:
                replay = self._replay(bound, device_inputs, device_outputs, workspace, may_waste)
                # Where sizes vary, most shapes never return, and a recording would be wasted.
                is_one_shot = workspace.add(key, replay) and replay.schedule.is_padded
            blocks, given = workspace.blocks, {}
            if self._options.releases_workspace:
                needs = replay.schedule.arena.blocks.items()
                own = {x: device.allocate(size, x[0]) for x, size in needs if x[0] is Place.DEVICE}
                blocks = blocks | {block: buffer.borrowed() for block, buffer in own.items()}
            if shared := workspace.zero_copy_output(replay):
                blocks, given = (
                    {**blocks, RESULTS: shared[0]},
                    replay.schedule.results_in(shared[1]),
                )
            buffers = self._buffers(replay.schedule, memories, targets)
            self._submit(replay, bound, memories, blocks, buffers, is_one_shot)
            return self._results(replay, bound, data, buffers, given, device_outputs, targets)
        finally:
            self._idle.append(workspace)

    def _admit(self, schedule: Schedule, workspace: Workspace) -> None:
        """Raise, before anything is allocated, unless all that is still missing has room."""
        more = dict.fromkeys(Place, 0)
        more[Place.DEVICE] = (
            self._weights.missing_bytes(schedule.plan) + schedule.device_output_bytes
        )
        for block, size in schedule.arena.blocks.items():
            held = workspace.blocks[block].size if block in workspace.blocks else 0
            more[block[0]] += max(size - held, 0)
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

    def _replay(
        self,
        bound: BoundSegment,
        device_inputs: tuple[int, ...],
        device_outputs: frozenset[int],
        workspace: Workspace,
        may_waste: bool,
    ) -> Replay:
        plan = self._plans[bound.segment]
        last = workspace.latest((bound, device_inputs, device_outputs))
        with self._lock:
            schedule = last and last.resized(bound.bindings)
            if schedule is None:
                padded = plan.sizes_vary and may_waste and not self._options.releases_workspace
                with self._weights.loading(plan) if self._is_ample(plan, bound) else nullcontext():
                    schedule = Schedule(
                        plan,
                        bound.bindings,
                        device_inputs,
                        device_outputs,
                        padded=padded,
                        may_substitute=True,
                    )
                self._admit(schedule, workspace)
                self._weights.load(plan)
        kept = (Place.HOST,) if self._options.releases_workspace else Place
        workspace.reserve({x: size for x, size in schedule.arena.blocks.items() if x[0] in kept})

        def view(tensor: int, dtype: DType, shape: tuple[int, ...] = (-1,)) -> NDArray:
            block, offset = schedule.arena.spots[tensor]
            memory = workspace.blocks[block].host
            assert memory is not None
            return memory[offset : offset + schedule.lengths[tensor]].view(dtype).reshape(shape)

        inputs = {
            position: view(tensor, value.dtype, bound.shape(value))
            for position, value in bound.segment.inputs.items()
            if (tensor := schedule.inputs.get(position)) is not None
        }
        outputs = {n: view(copy, plan.tensors[n].dtype) for n, copy in schedule.results.items()}
        return Replay(
            schedule,
            inputs,
            outputs,
            [(indexing, view(tensor, UINT32)) for tensor, indexing in schedule.flags.items()],
            [bound.shape(output) for output in plan.outputs],
            uploaded=sum(array.nbytes for array in inputs.values()),
            downloaded=sum(array.nbytes for array in outputs.values()),
        )

    def _buffers(
        self, schedule: Schedule, memories: Mapping[int, Any], targets: Targets
    ) -> dict[int, Buffer]:
        """Those of the tensors that outlive the call."""
        buffers = {n: memories[position] for position, n in schedule.device_inputs.items()}
        results, allocate = schedule.plan.results, self.device.allocate
        old: dict[int | None, Any] = {results[i]: x._memory for i, x in targets.items()}
        for n in schedule.device_outputs:
            buffers[n] = old.get(n) or allocate(schedule.lengths[n], Place.DEVICE)
        return buffers

    def _submit(
        self,
        replay: Replay,
        bound: BoundSegment,
        memories: dict[int, Buffer | NDArray],
        blocks: Mapping[Block, Buffer],
        buffers: Mapping[int, Buffer],
        is_one_shot: bool,
    ) -> None:
        schedule, recordings = replay.schedule, replay.recordings

        def levels() -> Iterator[Level]:
            return schedule.commands(blocks, {n: x.borrowed() for n, x in buffers.items()})

        for position, target in replay.inputs.items():
            workers.copy(target, cast(NDArray, memories[position]))
        for _, flag in replay.flags:
            flag[0] = 0
        if is_one_shot:
            self.device.run(levels())
        else:
            places = tuple([buffer.handle for buffer in (*buffers.values(), *blocks.values())])
            if (recording := recordings.get(places)) is None:
                if len(recordings) == _MOST_PLACEMENTS:
                    del recordings[next(iter(recordings))]
                recording = recordings[places] = self.device.record(list(levels()))
            recording.run()
        count(bytes_uploaded=replay.uploaded, bytes_downloaded=replay.downloaded)
        for indexing, flag in replay.flags:
            if flag[0]:
                if isinstance(check := indexing.primitive, Assertion):
                    raise check.error(check.message)
                if isinstance(launch := indexing.primitive, p.Launch):
                    error = launch.kernel.fault(int(flag[0]))
                else:
                    error = p.out_of_range(bound.shape(indexing.inputs[0]))
                raise OutOfRangeError(f"{indexing.origin}: {error}")
        self.ran(bound, schedule, levels)

    def ran(
        self, bound: BoundSegment, schedule: Schedule, levels: Callable[[], Iterator[Level]]
    ) -> None:
        """For a profiler: called after each run, while its memory is still as it left it."""

    def _results(
        self,
        replay: Replay,
        bound: BoundSegment,
        data: Sequence[Data],
        buffers: dict[int, Buffer],
        given: dict[int, NDArray],
        device_outputs: frozenset[int],
        targets: Targets,
    ) -> list[Data]:
        """`given` has the bytes of the tensors that need no copy."""
        plan, results = replay.schedule.plan, list[Data]()
        for position, (value, tensor) in enumerate(zip(plan.outputs, plan.results, strict=True)):
            shape = replay.shapes[position]
            if position in targets:
                results.append(targets[position])
            elif tensor is None:
                results.append(self._without_kernel(value, bound, data, position in device_outputs))
            elif position in device_outputs:
                results.append(DeviceArray(buffers[tensor], shape, value.dtype, self.device))
            elif tensor in given:
                result = given[tensor].view(value.dtype).reshape(shape)
                results.append(result.copy() if tensor in plan.results[:position] else result)
            else:
                results.append(result := np.empty(shape, value.dtype))
                workers.copy(result.reshape(-1), replay.outputs[tensor])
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


def _need(schedule: Schedule) -> Need:
    working = sum(schedule.arena.blocks.values()) + schedule.device_output_bytes
    return Need(sum(schedule.plan.weight_bytes.values()), working)
