"""The `Device` interface on WebGPU."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pumice.codegen import wgsl
from pumice.core.counters import count
from pumice.core.dtypes import BOOL, UINT8, UINT32, NDArray
from pumice.core.errors import CompileError
from pumice.core.features import Features
from pumice.ir.builder import Builder
from pumice.ir.kernel import Kernel, Op, Signature
from pumice.runtime import workers
from pumice.runtime.device import (
    Buffer,
    Copy,
    DeviceInfo,
    Dispatch,
    Level,
    OpenLevels,
    OpenRecording,
    Place,
    Program,
    Recording,
    Stopwatch,
    require_room,
)
from pumice.runtime.health import Health
from pumice.runtime.submits import HostStopwatch, in_turn, short_parts
from pumice.runtime.webgpu import memory
from pumice.runtime.webgpu.queue import WebGpuQueue
from pumice.runtime.webgpu.recording import (
    COPY_THREADS,
    WebGpuOpenRecording,
    WebGpuPipeline,
    WebGpuRecorder,
    WebGpuSubmit,
)


class WebGpuDevice:
    target = "WGSL"

    def __init__(self, device: Any, info: DeviceInfo, features: Features) -> None:
        self._device, self.info, self.features = device, info, features
        self._queue = WebGpuQueue(device)
        self.timeline = self._queue.timeline
        self._pools = {
            place: memory.pool(device, self.timeline, place, features.max_allocation)
            for place in Place
        }
        self._pipelines = workers.Compilations[WebGpuPipeline]()
        copier = functools.cache(lambda unit: self.compile(_copying(unit), features))
        self._recorder = WebGpuRecorder(device, self._queue, copier)

    @property
    def health(self) -> Health:
        return self._queue.health

    def room(self) -> float:
        return math.inf

    def allocate(self, size: int, place: Place) -> Buffer:
        self.health.require()
        require_room(self, size)
        return self._pools[place].allocate(size)

    def share(self, size: int) -> Buffer | None:
        return None

    def pin(self, array: NDArray) -> Buffer | None:
        """It saves the copy into a slab on the host."""
        return self.upload(array)

    def upload(self, array: NDArray) -> Buffer:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        buffer = self.allocate(data.size, Place.DEVICE)
        self._queue.submit(uploads=[(buffer.handle, data)])
        count(bytes_uploaded=data.size)
        return buffer

    def download(self, buffer: Buffer) -> NDArray:
        count(bytes_downloaded=buffer.size)
        if buffer.host is not None:
            self.timeline.wait()
            return buffer.host.copy()
        data = np.empty(buffer.size, np.uint8)
        self.timeline.wait(self._queue.submit(downloads=[(buffer.handle, data)]))
        return data

    def compile(self, kernel: Kernel, features: Features) -> Program:
        return self.load(kernel.signature, wgsl.emit(kernel, features), features)

    def load(self, kernel: Signature, code: bytes, features: Features) -> Program:
        self.health.require()
        build = functools.partial(self._build, kernel, code, features)
        pipeline = self._pipelines.get((code, features.max_groups), build)
        return Program(kernel, code, pipeline, lambda: pipeline)

    def _build(self, kernel: Signature, code: bytes, features: Features) -> WebGpuPipeline:
        device, kinds = self._device, enumerate(["uniform", *["storage"] * len(kernel.buffers)])
        entries = [{"binding": i, "visibility": "COMPUTE", "buffer": {"type": x}} for i, x in kinds]
        with memory.translated(f"wgpu cannot compile kernel {kernel.name}", CompileError):
            layout = device.create_bind_group_layout(entries=entries)
            pipeline = device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": device.create_shader_module(code=code.decode())},
            )
        return WebGpuPipeline(pipeline, layout, features.max_groups)

    def record(self, levels: Sequence[Level]) -> Recording:
        self.health.require()
        parts = short_parts(levels, self.features.performance)
        return in_turn(self.timeline, [WebGpuSubmit(self._recorder, part) for part in parts])

    def record_open(self, levels: OpenLevels, capacities: Sequence[int]) -> OpenRecording:
        self.health.require()
        return WebGpuOpenRecording(self._recorder, levels, capacities)

    def submit(self, levels: Iterable[Level]) -> int:
        return self.record(list(levels)).submit()

    def stopwatch(self, commands: Sequence[Dispatch | Copy]) -> Stopwatch:
        return HostStopwatch(self, commands)


def _copying(unit: int) -> Kernel:
    build, dtype = Builder("copy", COPY_THREADS), UINT32 if unit == 4 else UINT8
    source, target = build.buffer(dtype), build.buffer(dtype)
    length, start = build.argument(UINT32), build.argument(UINT32)
    group, threads = build.pure(Op.GROUP, UINT32), build.constant(COPY_THREADS, UINT32)
    first = build.pure(Op.MULTIPLY, UINT32, group, threads)
    index = build.pure(Op.ADD, UINT32, first, build.pure(Op.THREAD, UINT32))
    branch = build.emit(Op.IF, None, build.pure(Op.LESS, BOOL, index, length))
    with build.inside(branch):
        value = build.pure(Op.LOAD, dtype, source, index)
        build.emit(Op.STORE, None, target, build.pure(Op.ADD, UINT32, start, index), value)
    branch.blocks += ([],)
    return build.finish()
