"""Runs a segment for one shape: on a GPU by replaying a recording, on `cpu` in NumPy."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from pumice.compiler.arena import RESULTS, Block
from pumice.compiler.formulas import Tensor
from pumice.compiler.fusion import base
from pumice.compiler.options import Options
from pumice.compiler.plan import Plan
from pumice.compiler.report import Report, report_cpu, report_gpu
from pumice.compiler.schedule import Schedule
from pumice.compiler.segments import Segment, Shaped
from pumice.compiler.workspaces import Replay, Workspace
from pumice.core import dtypes
from pumice.core.counters import count
from pumice.core.dtypes import UINT32, DType, NDArray
from pumice.core.errors import OutOfMemoryError, OutOfRangeError
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.runtime import workers
from pumice.runtime.arrays import Data, DeviceArray, memory_of
from pumice.runtime.device import LEAST_PULLED, Buffer, Device, Level, Place

Targets: TypeAlias = Mapping[int, DeviceArray]
"""By their positions, earlier outputs that nothing else holds. They are written over."""

_NO_TARGETS: Targets = {}
_MOST_PLACEMENTS = 8


class Runner(Protocol):
    @property
    def device(self) -> Device | None: ...

    def prepare(self, segment: Segment) -> None:
        """Do all that may still ask about sizes."""

    def run(
        self, shaped: Shaped, data: Sequence[Data], resident: frozenset[int], targets: Targets = ...
    ) -> list[Data]:
        """The outputs whose positions are in `resident` may stay on the device."""

    def gives_own_memory(self, shaped: Shaped) -> bool:
        """Whether each output has device memory to itself. Only then may a run have targets."""

    def report(self, shaped: Shaped) -> Report: ...


def runner(device: Device | None, options: Options) -> Runner:
    """Functions that share a runner share their weights and their working memory."""
    return CpuRunner() if device is None else GpuRunner(device, options)


class CpuRunner:
    device = None

    def __init__(self) -> None:
        self._constants: WeakValueDictionary[Value, NDArray] = WeakValueDictionary()
        self._prepared: WeakKeyDictionary[Segment, dict[Value, NDArray]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def _constant(self, value: Value) -> NDArray:
        array = self._constants.get(value)
        if array is None:
            array = np.asarray(evaluate([value], {})[0], dtypes.working(value.dtype), "C")
        return self._constants.setdefault(value, array)

    def prepare(self, segment: Segment) -> None:
        with self._lock, _host_memory():
            folded = (value for value in nodes(segment.outputs) if value.folds)
            self._prepared[segment] = {value: self._constant(value) for value in folded}

    def gives_own_memory(self, shaped: Shaped) -> bool:
        return False

    def run(
        self,
        shaped: Shaped,
        data: Sequence[Data],
        resident: frozenset[int],
        targets: Targets = _NO_TARGETS,
    ) -> list[Data]:
        segment = shaped.segment
        with _host_memory():
            return [*shaped.on_host(segment.outputs, self._prepared[segment] | shaped.feeds(data))]

    def report(self, shaped: Shaped) -> Report:
        weights = {id(array): array.nbytes for array in self._prepared[shaped.segment].values()}
        return report_cpu(shaped.segment.outputs, shaped.shape, weights)


@contextmanager
def _host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"cpu: {error}") from None


class GpuRunner:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self._options = device, options
        self._weights: WeakValueDictionary[Tensor, Buffer] = WeakValueDictionary()
        self._plans: WeakKeyDictionary[Segment, Plan] = WeakKeyDictionary()
        self._idle: list[Workspace] = []
        self._lock = threading.Lock()

    def prepare(self, segment: Segment) -> None:
        self._plans[segment] = Plan(segment.outputs, self.device, self._options, self._weights)

    def schedule(self, shaped: Shaped, resident: Collection[int] = ()) -> Schedule:
        with self._lock:
            return Schedule(self._plans[shaped.segment], shaped.bindings, (), resident)

    def report(self, shaped: Shaped) -> Report:
        segment = shaped.segment
        return report_gpu(self.schedule(shaped, range(segment.kept)), shaped.shape)

    def gives_own_memory(self, shaped: Shaped) -> bool:
        return self._plans[shaped.segment].has_distinct_results

    def run(
        self,
        shaped: Shaped,
        data: Sequence[Data],
        resident: frozenset[int],
        targets: Targets = _NO_TARGETS,
    ) -> list[Data]:
        device = self.device
        device.require()  # a forked process shares its parent's mapped memory
        memories = {i: memory_of(data[i], device) for i in shaped.segment.inputs}
        for position, memory in memories.items():
            if isinstance(memory, np.ndarray) and memory.nbytes >= LEAST_PULLED:
                memories[position] = device.pull(memory) or memory
        lent = tuple([i for i, memory in memories.items() if isinstance(memory, Buffer)])
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = Workspace(device)
        try:
            key, is_fleeting = (shaped, lent, resident), False
            if (replay := workspace.find(key)) is None:
                replay = self._replay(shaped, lent, resident, workspace)
                # Where sizes vary, most shapes never return, and a recording would be wasted.
                is_fleeting = workspace.add(key, replay) and replay.schedule.is_roomy
            blocks, given = workspace.blocks, {}
            if self._options.frugal:
                needs = replay.schedule.arena.blocks.items()
                own = {x: device.allocate(size, x[0]) for x, size in needs if x[0] is Place.DEVICE}
                blocks = blocks | {block: buffer.borrowed() for block, buffer in own.items()}
            if gift := workspace.gift(replay):
                blocks, given = {**blocks, RESULTS: gift[0]}, replay.schedule.results_in(gift[1])
            buffers = self._buffers(replay.schedule, memories, targets)
            self._submit(replay, shaped, memories, blocks, buffers, is_fleeting)
            return self._results(replay, shaped, data, buffers, given, resident, targets)
        finally:
            self._idle.append(workspace)

    def _replay(
        self, shaped: Shaped, lent: tuple[int, ...], resident: frozenset[int], workspace: Workspace
    ) -> Replay:
        plan = self._plans[shaped.segment]
        last = workspace.latest((shaped, lent, resident))
        with self._lock:
            schedule = last and last.resized(shaped.bindings)
            if schedule is None:
                roomy = plan.is_general and not self._options.frugal
                schedule = Schedule(plan, shaped.bindings, lent, resident, roomy=roomy)
        kept = (Place.HOST,) if self._options.frugal else Place
        workspace.reserve({x: size for x, size in schedule.arena.blocks.items() if x[0] in kept})

        def view(tensor: int, dtype: DType, shape: tuple[int, ...] = (-1,)) -> NDArray:
            block, offset = schedule.arena.spots[tensor]
            memory = workspace.blocks[block].host
            assert memory is not None
            return memory[offset : offset + schedule.lengths[tensor]].view(dtype).reshape(shape)

        inputs = {
            position: view(tensor, value.dtype, shaped.shape(value))
            for position, value in shaped.segment.inputs.items()
            if (tensor := schedule.inputs.get(position)) is not None
        }
        outputs = {n: view(copy, plan.tensors[n].dtype) for n, copy in schedule.results.items()}
        return Replay(
            schedule,
            inputs,
            outputs,
            [(indexing, view(tensor, UINT32)) for tensor, indexing in schedule.flags.items()],
            [shaped.shape(output) for output in plan.outputs],
            uploaded=sum(array.nbytes for array in inputs.values()),
            downloaded=sum(array.nbytes for array in outputs.values()),
        )

    def _buffers(
        self, schedule: Schedule, memories: Mapping[int, Any], targets: Targets
    ) -> dict[int, Buffer]:
        """Those of the tensors that outlive the call."""
        buffers = {n: memories[position] for position, n in schedule.lent.items()}
        results, allocate = schedule.plan.results, self.device.allocate
        old: dict[int | None, Any] = {results[i]: x._memory for i, x in targets.items()}
        for n in schedule.resident:
            buffers[n] = old.get(n) or allocate(schedule.lengths[n], Place.DEVICE)
        return buffers

    def _submit(
        self,
        replay: Replay,
        shaped: Shaped,
        memories: dict[int, Buffer | NDArray],
        blocks: Mapping[Block, Buffer],
        buffers: Mapping[int, Buffer],
        is_fleeting: bool,
    ) -> None:
        schedule, recordings = replay.schedule, replay.recordings

        def levels() -> Iterator[Level]:
            return schedule.commands(blocks, {n: x.borrowed() for n, x in buffers.items()})

        for position, target in replay.inputs.items():
            workers.copy(target, cast(NDArray, memories[position]))
        for _, flag in replay.flags:
            flag[0] = 0
        if is_fleeting:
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
                if isinstance(launch := indexing.primitive, p.Launch):
                    error = launch.kernel.fault(int(flag[0]))
                else:
                    error = p.out_of_range(shaped.shape(indexing.inputs[0]))
                raise OutOfRangeError(f"{indexing.origin}: {error}")
        self.ran(shaped, schedule, levels)

    def ran(
        self, shaped: Shaped, schedule: Schedule, levels: Callable[[], Iterator[Level]]
    ) -> None:
        """For a profiler: called after each run, while its memory is still as it left it."""

    def _results(
        self,
        replay: Replay,
        shaped: Shaped,
        data: Sequence[Data],
        buffers: dict[int, Buffer],
        given: dict[int, NDArray],
        resident: frozenset[int],
        targets: Targets,
    ) -> list[Data]:
        """`given` has the bytes of the tensors that need no copy."""
        plan, results = replay.schedule.plan, list[Data]()
        for position, (value, tensor) in enumerate(zip(plan.outputs, plan.results, strict=True)):
            shape = replay.shapes[position]
            if position in targets:
                results.append(targets[position])
            elif tensor is None:
                results.append(self._without_kernel(value, shaped, data, position in resident))
            elif position in resident:
                results.append(DeviceArray(buffers[tensor], shape, value.dtype, self.device))
            elif tensor in given:
                result = given[tensor].view(value.dtype).reshape(shape)
                results.append(result.copy() if tensor in plan.results[:position] else result)
            else:
                results.append(result := np.empty(shape, value.dtype))
                workers.copy(result.reshape(-1), replay.outputs[tensor])
        return results

    def _without_kernel(
        self, output: Value, shaped: Shaped, data: Sequence[Data], resident: bool
    ) -> Data:
        source = base(output).primitive
        if not isinstance(source, p.Input):
            return shaped.on_host([output], {})[0]
        given, shape = data[source.position], shaped.shape(output)
        if resident and isinstance(given, DeviceArray):
            memory = memory_of(given, self.device)
            memory = memory if isinstance(memory, Buffer) else memory.reshape(shape)
            return DeviceArray(memory, shape, output.dtype, self.device)
        return np.array(np.asarray(given), output.dtype, order="C").reshape(shape)
