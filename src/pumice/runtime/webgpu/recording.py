"""WebGPU cannot replay commands. A recording is their bind groups, and each run encodes anew."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from pumice.codegen import wgsl
from pumice.core.counters import count
from pumice.core.ranges import ALIGNMENT, aligned
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Place, Program, Region
from pumice.runtime.verifier import accesses
from pumice.runtime.webgpu.memory import located, padded, translated
from pumice.runtime.webgpu.queue import Transfer, WebGpuQueue

COPY_THREADS = 128
_PART = 32  # commands in a submit


class WebGpuPipeline(NamedTuple):
    handle: Any
    layout: Any
    max_groups: int
    statistics: None = None


class WebGpuRecorder(NamedTuple):
    device: Any
    queue: WebGpuQueue
    copier: Callable[[int], Program]
    """The kernel that copies units of so many bytes. Its scalars are a count and a first target."""


class _Launch(NamedTuple):
    pipeline: Any
    bindings: Any
    grid: tuple[int, int]


class WebGpuSubmit:
    def __init__(self, recorder: WebGpuRecorder, levels: Sequence[Level]) -> None:
        self._recorder, self._barriers = recorder, max(0, len(levels) - 1)
        given = [command for level in levels for command in level]
        self._dispatches = sum(isinstance(command, Dispatch) for command in given)
        self._alive: set[Buffer] = {r.buffer for command in given for r, _ in accesses(command)}
        self._uploads, self._downloads = _on_host(given)
        commands = [self._feasible(x) for x in given if isinstance(x, Dispatch) or x.source.size]
        lists = [_arguments(x) for x in commands if isinstance(x, Dispatch)]
        with translated("recording for WebGPU"):
            data = b"".join(x.ljust(aligned(len(x)), b"\0") for x in lists) or bytes(ALIGNMENT)
            arguments = recorder.device.create_buffer_with_data(data=data, usage="UNIFORM")
            sizes, start, work = map(len, lists), 0, list[Any]()
            for command in commands:
                if isinstance(command, Copy):
                    work.append(_copy(command))
                    continue
                own = {"buffer": arguments, "offset": start, "size": (size := next(sizes))}
                work.append(self._launch(command, own))
                start += aligned(size)
        starts = [0, *range(_PART // 2, len(work) - _PART // 2, _PART), len(work)]
        self._parts = [partial(_encode, work[a:b]) for a, b in pairwise(starts)]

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
        units, program = source.size // unit, self._recorder.copier(unit)
        return Dispatch(
            program, (source, target), (units, start // unit), -(-units // COPY_THREADS)
        )

    def _launch(self, dispatch: Dispatch, arguments: dict[str, Any]) -> _Launch:
        pipeline: WebGpuPipeline = dispatch.program.pipeline.result()
        resources = [arguments]
        for region in dispatch.regions:
            slab, offset = located(region)
            resources.append(
                {"buffer": slab.buffer, "offset": offset, "size": padded(region.size, 16)}
            )
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        bindings = self._recorder.device.create_bind_group(layout=pipeline.layout, entries=entries)
        columns, rows = dispatch.grid(pipeline.max_groups)
        return _Launch(pipeline.handle, bindings, (len(columns), len(rows)))

    def run(self) -> None:
        self._recorder.queue.run(self._parts, self._uploads, self._downloads)
        count(dispatches=self._dispatches, barriers=self._barriers)


def _encode(work: Sequence[Any], encoder: Any) -> None:
    for kind, commands in groupby(work, type):
        if kind is not _Launch:
            for copy in commands:
                encoder.copy_buffer_to_buffer(*copy)
            continue
        launches, bound = encoder.begin_compute_pass(), None
        for pipeline, bindings, grid in commands:
            if pipeline is not bound:
                launches.set_pipeline(bound := pipeline)
            launches.set_bind_group(0, bindings)
            launches.dispatch_workgroups(*grid)
        launches.end()


def _arguments(dispatch: Dispatch) -> bytes:
    columns, rows = dispatch.grid(dispatch.program.pipeline.result().max_groups)
    first = columns.start + rows.start * len(columns)
    return wgsl.arguments(dispatch.program.kernel, dispatch.scalars, first)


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
