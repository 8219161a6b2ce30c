"""Runs a segment for one shape: on a GPU by replaying a recording, on `cpu` in NumPy."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, cast
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from pumice.compiler.formulas import Tensor
from pumice.compiler.fusion import base
from pumice.compiler.options import Options
from pumice.compiler.plan import Plan
from pumice.compiler.report import Report, report_cpu, report_gpu
from pumice.compiler.schedule import Block, Schedule
from pumice.compiler.segments import Segment, Shaped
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
from pumice.runtime.device import Buffer, Device, Level, Place, Recording

_MOST_REPLAYS = 128
_MOST_LEVELS = 100_000  # of all replays, at a few kilobytes each
_MOST_PLACEMENTS = 4


class Runner(Protocol):
    @property
    def device(self) -> Device | None: ...

    def prepare(self, segment: Segment) -> None:
        """Do all that may still ask about sizes."""

    def run(self, shaped: Shaped, data: Sequence[Data], resident: frozenset[int]) -> list[Data]:
        """The outputs whose positions are in `resident` may stay on the device."""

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

    def run(self, shaped: Shaped, data: Sequence[Data], resident: frozenset[int]) -> list[Data]:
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


@dataclass(frozen=True)
class _Replay:
    """A schedule over one workspace, with views of the host memory that it reads and writes."""

    schedule: Schedule
    inputs: dict[int, NDArray]
    outputs: dict[int, NDArray]
    """By their tensors."""
    flags: list[tuple[Value, NDArray]]
    shapes: list[tuple[int, ...]]
    """Those of the outputs."""
    uploaded: int
    downloaded: int
    recordings: dict[Hashable, Recording] = field(default_factory=dict)
    """By where the tensors lie that the caller lends. Those places soon repeat."""


@dataclass
class _Workspace:
    """The memory that one call at a time works in, and what was recorded over it."""

    blocks: dict[Block, Buffer] = field(default_factory=dict)
    replays: OrderedDict[Hashable, _Replay] = field(default_factory=OrderedDict)

    def forget_oldest(self) -> None:
        levels = sum(len(replay.schedule.levels) for replay in self.replays.values())
        while len(self.replays) > _MOST_REPLAYS or (
            levels > _MOST_LEVELS and len(self.replays) > 1
        ):
            levels -= len(self.replays.popitem(last=False)[1].schedule.levels)

    def reserve(self, device: Device, needs: dict[Block, int]) -> None:
        for block, size in needs.items():
            held = self.blocks[block].size if block in self.blocks else 0
            if size > held:
                self.replays.clear()
                self.blocks.pop(block, None)
                # Growing by half at least, sizes that creep up do not record everything each time.
                roomy = max(size, min(held * 3 // 2, device.features.max_allocation))
                try:
                    self.blocks[block] = device.allocate(roomy, block[0])
                except OutOfMemoryError:
                    self.blocks[block] = device.allocate(size, block[0])


class GpuRunner:
    def __init__(self, device: Device, options: Options) -> None:
        self.device, self._options = device, options
        self._weights: WeakValueDictionary[Tensor, Buffer] = WeakValueDictionary()
        self._plans: WeakKeyDictionary[Segment, Plan] = WeakKeyDictionary()
        self._idle: list[_Workspace] = []
        self._lock = threading.Lock()

    def prepare(self, segment: Segment) -> None:
        self._plans[segment] = Plan(segment.outputs, self.device, self._options, self._weights)

    def schedule(
        self, shaped: Shaped, lent: Collection[int] = (), resident: Collection[int] = ()
    ) -> Schedule:
        with self._lock:
            return Schedule(self._plans[shaped.segment], shaped.bindings, lent, resident)

    def report(self, shaped: Shaped) -> Report:
        segment = shaped.segment
        return report_gpu(self.schedule(shaped, (), range(segment.kept)), shaped.shape)

    def run(self, shaped: Shaped, data: Sequence[Data], resident: frozenset[int]) -> list[Data]:
        device = self.device
        device.require()  # a forked process shares its parent's mapped memory
        memories = {i: memory_of(data[i], device) for i in shaped.segment.inputs}
        lent = tuple(i for i, memory in memories.items() if isinstance(memory, Buffer))
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            replays, key = workspace.replays, (shaped, lent, resident)
            if key not in replays:
                replay = self._replay(shaped, self.schedule(shaped, lent, resident), workspace)
                replays[key] = replay
                workspace.forget_oldest()
            replays.move_to_end(key)
            buffers = self._submit(replays[key], shaped, memories, workspace)
            return self._results(replays[key], shaped, data, buffers, resident)
        finally:
            self._idle.append(workspace)

    def _replay(self, shaped: Shaped, schedule: Schedule, workspace: _Workspace) -> _Replay:
        plan = schedule.plan
        workspace.reserve(self.device, schedule.arena.blocks)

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
        return _Replay(
            schedule,
            inputs,
            outputs,
            [(indexing, view(tensor, UINT32)) for tensor, indexing in schedule.flags.items()],
            [shaped.shape(output) for output in plan.outputs],
            uploaded=sum(array.nbytes for array in inputs.values()),
            downloaded=sum(array.nbytes for array in outputs.values()),
        )

    def _submit(
        self,
        replay: _Replay,
        shaped: Shaped,
        memories: dict[int, Buffer | NDArray],
        workspace: _Workspace,
    ) -> dict[int, Buffer]:
        """Returns the buffers of the tensors that outlive the call."""
        schedule, recordings = replay.schedule, replay.recordings
        buffers = {n: cast(Buffer, memories[position]) for position, n in schedule.lent.items()}
        for tensor in schedule.resident:
            buffers[tensor] = self.device.allocate(schedule.lengths[tensor], Place.DEVICE)
        places = tuple(buffer.handle for buffer in buffers.values())

        def levels() -> list[Level]:
            # A recording keeps its buffers alive, so it gets copies that own nothing.
            loans = {tensor: replace(buffer) for tensor, buffer in buffers.items()}
            return schedule.commands(workspace.blocks, loans)

        if places not in recordings:
            if len(recordings) == _MOST_PLACEMENTS:
                del recordings[next(iter(recordings))]
            recordings[places] = self.device.record(levels())

        for position, target in replay.inputs.items():
            workers.copy(target, cast(NDArray, memories[position]))
        for _, flag in replay.flags:
            flag[0] = 0
        recordings[places].run()
        count(bytes_uploaded=replay.uploaded, bytes_downloaded=replay.downloaded)
        for indexing, flag in replay.flags:
            if flag[0]:
                error = p.out_of_range(shaped.shape(indexing.inputs[0]))
                raise OutOfRangeError(f"{indexing.origin}: {error}")
        self.ran(shaped, schedule, levels)
        return buffers

    def ran(self, shaped: Shaped, schedule: Schedule, levels: Callable[[], list[Level]]) -> None:
        """For a profiler: called after each run, while its memory is still as it left it."""

    def _results(
        self,
        replay: _Replay,
        shaped: Shaped,
        data: Sequence[Data],
        buffers: dict[int, Buffer],
        resident: frozenset[int],
    ) -> list[Data]:
        plan, results = replay.schedule.plan, list[Data]()
        for position, (value, tensor) in enumerate(zip(plan.outputs, plan.results, strict=True)):
            shape = replay.shapes[position]
            if tensor is None:
                results.append(self._without_kernel(value, shaped, data, position in resident))
            elif position in resident:
                results.append(DeviceArray(buffers[tensor], shape, value.dtype, self.device))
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
