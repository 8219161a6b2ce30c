"""Runs a traced graph for one shape: on a GPU by replaying a recording, on `cpu` in NumPy."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from pumice.compiler.formulas import Tensor
from pumice.compiler.options import Options
from pumice.compiler.plan import Plan
from pumice.compiler.report import Report, report_cpu, report_gpu
from pumice.compiler.rewrite import nodes
from pumice.compiler.schedule import Block, Schedule
from pumice.compiler.tracing import Trace
from pumice.core import algebra, dtypes, sizes
from pumice.core.counters import count
from pumice.core.dtypes import UINT32, DType, NDArray
from pumice.core.errors import OutOfMemoryError, OutOfRangeError
from pumice.core.sizes import Bindings, Size
from pumice.graph.evaluation import evaluate
from pumice.graph.primitives import out_of_range
from pumice.graph.value import Value
from pumice.runtime import workers
from pumice.runtime.device import Buffer, Device, Recording

_MOST_RECORDINGS = 32


@dataclass(frozen=True, eq=False)
class Shaped:
    """A trace, with the sizes of one call."""

    trace: Trace
    bindings: Bindings

    def resolve(self, size: Size) -> int:
        return algebra.evaluate(sizes.term(size), self.bindings)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.resolve, value.shape))

    def on_host(
        self, outputs: Sequence[Value], arrays: Sequence[NDArray], known: dict[Value, NDArray]
    ) -> list[NDArray]:
        feeds = {
            value: array.astype(value.dtype, copy=False)
            for value, array in zip(self.trace.inputs, arrays, strict=True)
        }
        results = evaluate(outputs, {**known, **feeds}, self.resolve)
        with np.errstate(over="ignore"):
            return [np.array(r, v.dtype, order="C") for r, v in zip(results, outputs, strict=True)]


class Runner(Protocol):
    def run(self, shaped: Shaped, arrays: Sequence[NDArray]) -> list[NDArray]: ...

    def report(self, shaped: Shaped) -> Report: ...


class CpuRunner:
    def __init__(self) -> None:
        self._constants: WeakValueDictionary[Value, NDArray] = WeakValueDictionary()
        self._prepared: WeakKeyDictionary[Trace, dict[Value, NDArray]] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def _constant(self, value: Value) -> NDArray:
        array = self._constants.get(value)
        if array is None:
            array = np.asarray(evaluate([value], {})[0], dtypes.working(value.dtype), "C")
        return self._constants.setdefault(value, array)

    def _fold(self, trace: Trace) -> dict[Value, NDArray]:
        with self._lock:
            if trace not in self._prepared:
                folded = (value for value in nodes(trace.outputs) if value.folds)
                self._prepared[trace] = {value: self._constant(value) for value in folded}
            return self._prepared[trace]

    def run(self, shaped: Shaped, arrays: Sequence[NDArray]) -> list[NDArray]:
        try:
            return shaped.on_host(shaped.trace.outputs, arrays, self._fold(shaped.trace))
        except MemoryError as error:
            raise OutOfMemoryError(f"cpu: {error}") from None

    def report(self, shaped: Shaped) -> Report:
        weights = sum(array.nbytes for array in self._fold(shaped.trace).values())
        return report_cpu(shaped.trace.outputs, shaped.shape, weights)


@dataclass(frozen=True)
class _Replay:
    """A recording, and views of the host memory that it reads and writes."""

    plan: Plan
    recording: Recording
    inputs: dict[int, NDArray]
    outputs: list[NDArray | None]
    flags: list[tuple[Value, NDArray]]
    uploaded: int
    downloaded: int


@dataclass
class _Workspace:
    """The memory that one call at a time works in, and what was recorded over it."""

    blocks: dict[Block, Buffer] = field(default_factory=dict)
    replays: OrderedDict[Shaped, _Replay] = field(default_factory=OrderedDict)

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
        self._device, self._options = device, options
        self._weights: WeakValueDictionary[Tensor, Buffer] = WeakValueDictionary()
        self._plans: WeakKeyDictionary[Trace, Plan] = WeakKeyDictionary()
        self._idle: list[_Workspace] = []
        self._lock = threading.Lock()

    def schedule(self, shaped: Shaped) -> Schedule:
        with self._lock:
            trace = shaped.trace
            if trace not in self._plans:
                self._plans[trace] = Plan(trace.outputs, self._device, self._options, self._weights)
            return Schedule(self._plans[trace], shaped.bindings)

    def report(self, shaped: Shaped) -> Report:
        return report_gpu(self.schedule(shaped), shaped.shape)

    def run(self, shaped: Shaped, arrays: Sequence[NDArray]) -> list[NDArray]:
        self._device.require()  # a forked process shares its parent's mapped memory
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            replays = workspace.replays
            if shaped not in replays:
                replay = self._record(shaped, workspace)
                replays[shaped] = replay
                if len(replays) > _MOST_RECORDINGS:
                    replays.popitem(last=False)
            replays.move_to_end(shaped)
            return self._replay(replays[shaped], shaped, arrays)
        finally:
            self._idle.append(workspace)

    def _record(self, shaped: Shaped, workspace: _Workspace) -> _Replay:
        schedule = self.schedule(shaped)
        plan = schedule.plan
        workspace.reserve(self._device, schedule.arena.blocks)
        regions = schedule.regions(workspace.blocks)

        def view(tensor: int, dtype: DType, shape: tuple[int, ...]) -> NDArray:
            buffer, offset, size, _ = regions[tensor]
            assert buffer.host is not None
            return buffer.host[offset : offset + size].view(dtype).reshape(shape)

        inputs = {
            position: view(tensor, value.dtype, shaped.shape(value))
            for position, value in enumerate(shaped.trace.inputs)
            if (tensor := schedule.inputs.get(position)) is not None
        }
        outputs = [
            None if n is None else view(schedule.results[n], value.dtype, shaped.shape(value))
            for n, value in zip(plan.results, plan.outputs, strict=True)
        ]
        return _Replay(
            plan,
            self._device.record(schedule.commands(regions)),
            inputs,
            outputs,
            [(gather, view(tensor, UINT32, (1,))) for tensor, gather in plan.flags.items()],
            uploaded=sum(array.nbytes for array in inputs.values()),
            downloaded=sum(array.nbytes for array in outputs if array is not None),
        )

    @staticmethod
    def _replay(replay: _Replay, shaped: Shaped, arrays: Sequence[NDArray]) -> list[NDArray]:
        for position, target in replay.inputs.items():
            workers.copy(target, arrays[position])
        for _, flag in replay.flags:
            flag[0] = 0
        replay.recording.run()
        count(bytes_uploaded=replay.uploaded, bytes_downloaded=replay.downloaded)
        for gather, flag in replay.flags:
            if flag[0]:
                raise OutOfRangeError(
                    f"{gather.origin}: {out_of_range(shaped.shape(gather.inputs[0]))}"
                )
        results = []
        for value, source in zip(replay.plan.outputs, replay.outputs, strict=True):
            if source is None:
                results += shaped.on_host([value], arrays, {})
            else:
                results.append(np.empty_like(source))
                workers.copy(results[-1], source)
        return results
