"""Commands as a CUDA graph, which replays with one call, or launched one by one."""

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from cuda.bindings import driver

from pumice.codegen.cuda import ENTRY
from pumice.core.counters import count
from pumice.core.interrupts import deferred
from pumice.core.performance import Performance
from pumice.ir.kernel import Signature
from pumice.runtime.cuda.context import CudaContext, call
from pumice.runtime.cuda.memory import address_of
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, OpenLevels, Place, Statistics
from pumice.runtime.parameters import ParameterBlock, at_capacity
from pumice.runtime.submits import short_parts
from pumice.runtime.verifier import accesses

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


_Launch = tuple[Any, int, int, _Arguments]
"""A function, its groups and their threads, and its arguments."""


def _launch_of(dispatch: Dispatch) -> _Launch:
    function: CudaFunction = dispatch.program.pipeline.result()
    groups, _ = dispatch.grid(_ONE_ROW)
    threads = dispatch.program.kernel.threads
    return function.handle, len(groups), threads, function.arguments(dispatch, groups.start)


def _is_empty(command: Dispatch | Copy) -> bool:
    return not (command.groups if isinstance(command, Dispatch) else command.source.size)


class CudaLaunches:
    """For commands that run once, and would not repay a graph."""

    def __init__(self, context: CudaContext, levels: Sequence[Level]) -> None:
        self._context, self._levels = context, levels

    def submit(self) -> int:
        commands = [x for level in self._levels for x in level if not _is_empty(x)]
        programs = [x.program for x in commands if isinstance(x, Dispatch)]
        for program in programs:  # while Ctrl-C can still end the waiting
            program.pipeline.result()

        def enqueue(stream: Any) -> None:
            for command in commands:
                _start(command, stream)

        ticket = self._context.submit(enqueue, self)
        count(dispatches=len(programs), barriers=max(0, len(self._levels) - 1))
        return ticket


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
        self,
        context: CudaContext,
        levels: Sequence[Level],
        events: Sequence[Any] = (),
        launch_of: Callable[[Dispatch], _Launch] = _launch_of,
    ) -> None:
        self._context, self._launch_of = context, launch_of
        self._barriers = max(0, len(levels) - 1)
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
            node.func, node.gridDimX, node.blockDimX, arguments = self._launch_of(command)
            node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
            node.kernelParams = arguments.address
            yield driver.cuGraphAddKernelNode, (node,), arguments

    def launch(self, stream: Any) -> None:
        call(driver.cuGraphLaunch, self._handle, stream)
        count(dispatches=self._dispatches, barriers=self._barriers)

    def submit(self) -> int:
        return self._context.submit(self.launch, self)


class CudaOpenRecording:
    """The stream copies a call's parameters into the block, after the call before has ended."""

    def __init__(
        self,
        context: CudaContext,
        allocate: Callable[[int, Place], Buffer],
        levels: OpenLevels,
        capacities: Sequence[int],
    ) -> None:
        self._context, self._block = context, ParameterBlock()
        starts = iter([*map(self._block.add_entry, chain(*levels))])
        self._block.finish()
        self._buffer = buffer = allocate(len(self._block), Place.DEVICE)

        def launch_of(dispatch: Dispatch) -> _Launch:
            entry = struct.pack("Q", buffer.handle.address + next(starts))
            function, threads = (
                dispatch.program.indirect().result(),
                dispatch.program.kernel.threads,
            )
            return function.handle, dispatch.groups, threads, _Arguments(entry, [0])

        widest = [[at_capacity(x, capacities) for x in level] for level in levels]
        self._graph = CudaGraph(context, widest, launch_of=launch_of)

    def submit(
        self,
        numbers: Sequence[int],
        buffers: Sequence[Buffer],
        before: Sequence[Copy],
        after: Sequence[Copy],
    ) -> int:
        block, target = self._block.filled(numbers, buffers), self._buffer.handle.address

        def enqueue(stream: Any) -> None:
            call(driver.cuMemcpyAsync, target, block.ctypes.data, block.size, stream)
            for copy in before:
                _start(copy, stream)
            self._graph.launch(stream)
            for copy in after:
                _start(copy, stream)

        return self._context.submit(enqueue, (self, block))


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
            self._context.timeline.wait(graph.submit())
            with self._context:
                spans = pairwise(self._events[:marks])
                seconds += (call(driver.cuEventElapsedTime, *span) / 1e3 for span in spans)
        return seconds
