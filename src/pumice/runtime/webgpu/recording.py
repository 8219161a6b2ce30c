"""WebGPU cannot replay commands. A recording is their bind groups, and each run encodes anew."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Any, NamedTuple, cast

from pumice.codegen import wgsl
from pumice.core.counters import count
from pumice.core.ranges import ALIGNMENT, aligned
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, OpenLevels, Place, Program, Region
from pumice.runtime.parameters import Number, ParameterBlock, bound, supplied
from pumice.runtime.verifier import accesses
from pumice.runtime.webgpu.memory import WebGpuLocation, WebGpuSlab, located, padded, translated
from pumice.runtime.webgpu.queue import Transfer, WebGpuQueue

COPY_THREADS = 128
_PART = 32  # commands in a submit


class WebGpuPipeline(NamedTuple):
    handle: Any
    layout: Any
    max_groups: int
    statistics: None = None


class _Launch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


class WebGpuRecorder(NamedTuple):
    device: Any
    queue: WebGpuQueue
    copier: Callable[[int], Program]
    """The kernel that copies units of so many bytes. Its scalars are a count and a first target."""

    def prepared(self, given: Iterable[Dispatch | Copy]) -> list[Any]:
        """What `_encode` takes."""
        commands = [self._feasible(x) for x in given if isinstance(x, Dispatch) or x.source.size]
        lists = [_arguments(x) for x in commands if isinstance(x, Dispatch)]
        with translated("recording for WebGPU"):
            data = b"".join(x.ljust(aligned(len(x)), b"\0") for x in lists)
            arguments = data and self.device.create_buffer_with_data(data=data, usage="UNIFORM")
            sizes, start, work = map(len, lists), 0, list[Any]()
            for command in commands:
                if isinstance(command, Copy):
                    work.append(_copy(command))
                    continue
                own = {"buffer": arguments, "offset": start, "size": (size := next(sizes))}
                work.append(_launch(command, self.bindings(command, own)))
                start += aligned(size)
        return work

    def _feasible(self, command: Dispatch | Copy) -> Dispatch | Copy:
        """WebGPU copies only whole words, and only from one buffer to another."""
        if isinstance(command, Dispatch):
            return command
        source, target, offset = command
        rest = target.offset % ALIGNMENT  # a binding starts at a multiple of that
        target = Region(target.buffer, target.offset - rest, target.size + rest, target.tensor)
        start, stop = offset + rest, offset + rest + source.size
        is_whole = start % 4 == 0 and stop % 4 == 0
        if is_whole and located(source).slab is not located(target).slab:
            return command
        unit = 4 if is_whole else 1
        units, program = source.size // unit, self.copier(unit)
        return Dispatch(
            program, (source, target), (units, start // unit), -(-units // COPY_THREADS)
        )

    def bindings(self, dispatch: Dispatch, arguments: dict[str, Any]) -> Any:
        resources = [arguments]
        for region in dispatch.regions:
            slab, offset = located(region)
            size = min(padded(region.size, 16), slab.buffer.size - offset)
            resources.append({"buffer": slab.buffer, "offset": offset, "size": size})
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        layout = dispatch.program.pipeline.result().layout
        return self.device.create_bind_group(layout=layout, entries=entries)


def _launch(dispatch: Dispatch, bindings: Any) -> _Launch:
    pipeline: WebGpuPipeline = dispatch.program.pipeline.result()
    columns, rows = dispatch.grid(pipeline.max_groups)
    return _Launch(pipeline.handle, bindings, (len(columns), len(rows)))


def _in_parts(work: Sequence[Any]) -> list[Callable[[Any], None]]:
    starts = [0, *range(_PART // 2, len(work) - _PART // 2, _PART), len(work)]
    return [partial(_encode, work[a:b]) for a, b in pairwise(starts)]


class WebGpuSubmit:
    def __init__(self, recorder: WebGpuRecorder, levels: Sequence[Level]) -> None:
        self._queue, self._barriers = recorder.queue, max(0, len(levels) - 1)
        given = [command for level in levels for command in level]
        self._dispatches = sum(isinstance(command, Dispatch) for command in given)
        self._alive: set[Buffer] = {r.buffer for command in given for r, _ in accesses(command)}
        self._uploads, self._downloads = _on_host(given)
        self._parts = _in_parts(recorder.prepared(given))

    def submit(self) -> int:
        ticket = self._queue.submit(self._parts, self._uploads, self._downloads)
        count(dispatches=self._dispatches, barriers=self._barriers)
        return ticket


class WebGpuOpenRecording:
    """Its block holds only scalars. A kernel whose buffers have moved gets a new bind group."""

    def __init__(
        self, recorder: WebGpuRecorder, levels: OpenLevels, capacities: Sequence[int]
    ) -> None:
        self._recorder, self._capacities, self._barriers = recorder, capacities, len(levels) - 1
        self._dispatches, self._block = [*chain(*levels)], ParameterBlock()
        spans = []
        for dispatch in self._dispatches:
            start = self._block.align(ALIGNMENT)
            self._block.add_scalars(*wgsl.arguments(dispatch.program.kernel, dispatch.scalars, 0))
            spans.append({"offset": start, "size": len(self._block) - start})
        self._block.finish()
        with translated("recording for WebGPU"):
            uniform = recorder.device.create_buffer(size=len(self._block), usage="UNIFORM|COPY_DST")
        self._place = WebGpuLocation(WebGpuSlab(uniform, None), 0)
        self._arguments = [{"buffer": uniform, **span} for span in spans]
        self._open = [
            [x.buffer.handle for x in dispatch.regions if type(x.buffer.handle) is Number]
            for dispatch in self._dispatches
        ]
        self._bindings: list[tuple[list[Any], Any]] = [([None], None)] * len(spans)
        self._with_host = [
            x for x in self._dispatches if any(y.buffer.place is Place.HOST for y in x.regions)
        ]

    def submit(
        self,
        numbers: Sequence[int],
        buffers: Sequence[Buffer],
        before: Sequence[Copy],
        after: Sequence[Copy],
    ) -> int:
        recorder, work = self._recorder, self._recorder.prepared(before)
        for position, dispatch in enumerate(self._dispatches):
            groups = supplied(dispatch.groups, numbers)
            work.append(_launch(dispatch._replace(groups=groups), self._bound(position, buffers)))
        work += recorder.prepared(after)
        (with_host,) = bound([self._with_host], numbers, buffers)
        uploads, downloads = _on_host([*before, *with_host, *after])
        uploads.append((self._place, self._block.filled(numbers)))
        ticket = recorder.queue.submit(_in_parts(work), uploads, downloads)
        count(
            dispatches=len(self._dispatches), barriers=self._barriers + bool(before) + bool(after)
        )
        return ticket

    def _bound(self, position: int, buffers: Sequence[Buffer]) -> Any:
        places, bindings = self._bindings[position]
        if places != (wanted := [buffers[x].handle for x in self._open[position]]):
            ((dispatch,),) = bound([[self._dispatches[position]]], self._capacities, buffers)
            with translated("recording for WebGPU"):
                bindings = self._recorder.bindings(
                    cast(Dispatch, dispatch), self._arguments[position]
                )
            self._bindings[position] = wanted, bindings
        return bindings


def _encode(work: Sequence[Any], encoder: Any) -> None:
    for kind, commands in groupby(work, type):
        if kind is not _Launch:
            for copy in commands:
                encoder.copy_buffer_to_buffer(*copy)
            continue
        launches, last = encoder.begin_compute_pass(), None
        for pipeline, bindings, grid in commands:
            if pipeline is not last:
                launches.set_pipeline(last := pipeline)
            launches.set_bind_group(0, bindings)
            launches.dispatch_workgroups(*grid)
        launches.end()


def _arguments(dispatch: Dispatch) -> bytes:
    columns, rows = dispatch.grid(dispatch.program.pipeline.result().max_groups)
    first = columns.start + rows.start * len(columns)
    codes, values = wgsl.arguments(dispatch.program.kernel, dispatch.scalars, first)
    return struct.pack(codes, *values)


def _copy(copy: Copy) -> tuple[Any, ...]:
    (source, start), (target, at) = located(copy.source), located(copy.target)
    return source.buffer, start, target.buffer, at + copy.offset, copy.source.size


def _on_host(commands: Sequence[Dispatch | Copy]) -> tuple[list[Transfer], list[Transfer]]:
    """What the mirrors need before the commands, and what they have changed afterwards."""
    needed: dict[Region, bool] = {}
    written: dict[Region, None] = {}
    for command in commands:
        for region, writes in accesses(command):
            if region.buffer.place is Place.HOST and region.size:
                fills = writes and isinstance(command, Copy) and command.source.size == region.size
                needed.setdefault(region, not fills)
                written.update({region: None} if writes else {})

    def transfer(region: Region) -> Transfer:
        slab, offset = place = located(region)
        assert slab.host is not None
        return place, slab.host[offset : offset + region.size]

    return [transfer(x) for x, is_needed in needed.items() if is_needed], [*map(transfer, written)]
