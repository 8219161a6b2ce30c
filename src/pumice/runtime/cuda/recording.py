"""Commands as a CUDA graph, which replays with one call, or launched one by one."""

import struct
import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any

from cuda.bindings import driver

from pumice.codegen.cuda import ENTRY
from pumice.core import stopping
from pumice.core.counters import count
from pumice.core.interrupts import deferred
from pumice.core.performance import Performance
from pumice.ir.kernel import Signature
from pumice.runtime.cuda.context import CudaContext, call
from pumice.runtime.cuda.memory import address_of
from pumice.runtime.device import Copy, Dispatch, Level, Place, Statistics
from pumice.runtime.submits import short_parts
from pumice.runtime.verifier import accesses

_SPIN_SECONDS = 0.01  # waking would add a hundredth to work that is longer
_STREAMED = 32  # levels that are made at a time
_MOST_COPIED = 1 << 30  # a graph's copy is one line of a box, whose length has 31 bits
_ONE_ROW = 2**31
_STATISTICS = (
    driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS,
    driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES,
)


class CudaFunction:
    """A kernel that the driver has loaded."""

    def __init__(self, context: CudaContext, kernel: Signature, image: bytes) -> None:
        with context:
            module = call(driver.cuModuleLoadData, image)
            context.destroy_with(self, driver.cuModuleUnload, module)
            self.handle = call(driver.cuModuleGetFunction, module, ENTRY.encode())
            registers, local_bytes = (
                call(driver.cuFuncGetAttribute, name, self.handle) for name in _STATISTICS
            )
        self.statistics = Statistics(registers, local_bytes // 4)
        self._values = struct.Struct(f"={len(kernel.buffers)}Q{kernel.scalar_format}I")
        start = 8 * len(kernel.buffers)
        self._offsets = [*range(0, start, 8), *range(start, self._values.size, 4)]

    def arguments(self, dispatch: Dispatch, first: int) -> "_Arguments":
        values = self._values.pack(*map(address_of, dispatch.regions), *dispatch.scalars, first)
        return _Arguments(values, self._offsets)


class _Arguments:
    """The driver takes a list of pointers to them, and copies what those point at."""

    def __init__(self, values: bytes, offsets: Sequence[int]) -> None:
        self._values = array("B", values)
        start = self._values.buffer_info()[0]
        self._pointers = array("Q", [start + offset for offset in offsets])
        self.address = self._pointers.buffer_info()[0]


def _launch_of(dispatch: Dispatch) -> tuple[Any, int, int, _Arguments]:
    """Its function, its groups and their threads, and its arguments."""
    function: CudaFunction = dispatch.program.pipeline.result()
    groups, _ = dispatch.grid(_ONE_ROW)
    threads = dispatch.program.kernel.threads
    return function.handle, len(groups), threads, function.arguments(dispatch, groups.start)


def _is_empty(command: Dispatch | Copy) -> bool:
    return not (command.groups if isinstance(command, Dispatch) else command.source.size)


def launch(context: CudaContext, levels: Iterable[Level], performance: Performance) -> None:
    """The device works while later levels are made."""
    started: list[Level] = []  # which keeps their buffers alive

    def parts() -> Iterator[tuple[Sequence[Level], bool]]:
        pending = iter(levels)
        while some := list(islice(pending, _STREAMED)):
            started.extend(some)
            found = short_parts(some, performance)
            yield from ((part, len(found) > 1) for part in found)

    left, is_long = parts(), True
    while is_long:  # it waits after each long part, and Ctrl-C takes effect then
        stopping.poll()
        is_long = False
        with context.stream() as stream:
            for part, is_long in left:
                for command in (x for level in part for x in level if not _is_empty(x)):
                    _start(command, stream)
                if is_long:
                    break
    dispatches = sum(isinstance(x, Dispatch) for level in started for x in level)
    count(dispatches=dispatches, barriers=max(0, len(started) - 1))


def _start(command: Dispatch | Copy, stream: Any) -> None:
    if isinstance(command, Copy):
        source, target = address_of(command.source), address_of(command.target) + command.offset
        call(driver.cuMemcpyAsync, target, source, command.source.size, stream)
        return
    function, groups, threads, arguments = _launch_of(command)
    grid = (groups, 1, 1, threads, 1, 1)
    call(driver.cuLaunchKernel, function, *grid, 0, stream, arguments.address, 0)


class CudaGraph:
    """Of `events`, one is recorded before the first level, and one after each."""

    def __init__(
        self, context: CudaContext, levels: Sequence[Level], events: Sequence[Any] = ()
    ) -> None:
        self._context, self._seconds, self._barriers = context, 0.0, max(0, len(levels) - 1)
        commands = [command for level in levels for command in level]
        self._dispatches = sum(isinstance(command, Dispatch) for command in commands)
        self._alive: set[Any] = {r.buffer for command in commands for r, _ in accesses(command)}
        self._alive |= {x.program for x in commands if isinstance(x, Dispatch)}
        with deferred(), context:
            graph = call(driver.cuGraphCreate, 0)
            try:
                self._build(graph, levels, iter(events))
                self._handle = call(driver.cuGraphInstantiate, graph, 0)
            finally:
                driver.cuGraphDestroy(graph)
        context.destroy_with(self, driver.cuGraphExecDestroy, self._handle)

    def _build(self, graph: Any, levels: Sequence[Level], events: Iterator[Any]) -> None:
        def add(function: Any, *details: Any) -> Any:
            return call(function, graph, before, len(before), *details)

        before: list[Any] = []
        for level in [(), *levels]:
            nodes = [node for command in level for node in self._nodes(command)]
            if len(before) > 1 and len(nodes) > 1:  # or each would have an edge to each
                before = [add(driver.cuGraphAddEmptyNode)]
            before = [add(function, *details) for function, details, _ in nodes] or before
            if (event := next(events, None)) is not None:
                before = [add(driver.cuGraphAddEventRecordNode, event)]

    def _nodes(self, command: Dispatch | Copy) -> Iterator[tuple[Any, tuple[Any, ...], object]]:
        """Each one's function of the driver, the arguments of that, and what they point at."""
        if isinstance(command, Copy):
            for start in range(0, command.source.size, _MOST_COPIED):
                yield driver.cuGraphAddMemcpyNode, (_box(command, start), self._context.handle), ()
        elif command.groups:
            node = driver.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.gridDimX, node.blockDimX, arguments = _launch_of(command)
            node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
            node.kernelParams = arguments.address
            yield driver.cuGraphAddKernelNode, (node,), arguments

    def run(self) -> None:
        start = time.perf_counter()
        with self._context.stream(sleeps=self._seconds > _SPIN_SECONDS) as stream:
            call(driver.cuGraphLaunch, self._handle, stream)
        self._seconds = time.perf_counter() - start
        count(dispatches=self._dispatches, barriers=self._barriers)


def _box(copy: Copy, start: int) -> Any:
    box = driver.CUDA_MEMCPY3D()
    for end, region, offset in (("src", copy.source, 0), ("dst", copy.target, copy.offset)):
        place = "Host" if region.buffer.place is Place.HOST else "Device"
        kind = getattr(driver.CUmemorytype, f"CU_MEMORYTYPE_{place.upper()}")
        setattr(box, f"{end}MemoryType", kind)
        setattr(box, f"{end}{place}", address_of(region) + offset + start)
    box.WidthInBytes, box.Height, box.Depth = min(_MOST_COPIED, copy.source.size - start), 1, 1
    return box


class CudaStopwatch:
    """Its events lie in graphs, since Python launches more slowly than small kernels run."""

    def __init__(
        self, context: CudaContext, commands: Sequence[Dispatch | Copy], performance: Performance
    ) -> None:
        self._context, self._events = context, list[Any]()
        parts = short_parts([[command] for command in commands], performance)
        with context:
            for _ in range(max(map(len, parts)) + 1):
                self._events.append(call(driver.cuEventCreate, 0))
                context.destroy_with(self, driver.cuEventDestroy, self._events[-1])
        self._graphs = [(CudaGraph(context, part, self._events), len(part) + 1) for part in parts]

    def times(self) -> list[float]:
        seconds: list[float] = []
        for graph, marks in self._graphs:
            graph.run()
            with self._context:
                spans = pairwise(self._events[:marks])
                seconds += (call(driver.cuEventElapsedTime, *span) / 1e3 for span in spans)
        return seconds
