"""The `Device` interface on Vulkan."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from pumice.codegen import spirv
from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.errors import TooLargeError
from pumice.core.features import Features
from pumice.core.interrupts import deferred
from pumice.core.text import format_bytes
from pumice.ir.kernel import Kernel, Signature
from pumice.runtime import workers
from pumice.runtime.device import (
    Buffer,
    Copy,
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
from pumice.runtime.submits import STAGING_BYTES, in_turn, short_parts, stream, upload_staged
from pumice.runtime.vulkan.memory import Heap
from pumice.runtime.vulkan.physical import PhysicalDevice
from pumice.runtime.vulkan.pipelines import Pipelines
from pumice.runtime.vulkan.queue import VulkanQueue
from pumice.runtime.vulkan.recording import VulkanOpenRecording, VulkanRecorder, VulkanSubmit
from pumice.runtime.vulkan.stopwatch import VulkanStopwatch


class VulkanDevice:
    target = "SPIR-V"

    def __init__(self, physical: PhysicalDevice) -> None:
        self.info, self.features = physical.info, physical.features
        self._physical, self._queue = physical, VulkanQueue(physical)
        self.timeline = self._queue.timeline
        self._pipelines = Pipelines(physical, self._queue)
        self._heaps = {place: Heap(physical, self._queue, place) for place in Place}
        self._recorder = VulkanRecorder(
            self._queue, self._pipelines.layout, self.allocate, self._heaps[Place.HOST].is_coherent
        )

    @property
    def health(self) -> Health:
        return self._queue.health

    def room(self) -> float:
        return self._heaps[Place.DEVICE].room()

    def allocate(self, size: int, place: Place) -> Buffer:
        self.health.require()
        require_room(self, size)
        if place is Place.HOST and size > (most := self._physical.largest_allocation):
            raise TooLargeError(
                f"{self.info.id} cannot bring {format_bytes(size)} to the host at once, only "
                f"{format_bytes(most)}. Leave the result on the device, and read it from there."
            )
        return self._heaps[place].pool.allocate(size)

    def share(self, size: int) -> Buffer | None:
        self.health.require()
        with deferred():
            return self._heaps[Place.HOST].share(size)

    def pin(self, array: NDArray) -> Buffer | None:
        self.health.require()
        if self._physical.largest_allocation < array.nbytes <= self.features.max_allocation:
            return self.upload(array)  # no memory that the host maps is so large
        if not self._physical.pins_quickly or array.nbytes > self.features.max_allocation:
            return None
        buffer = self.allocate(array.nbytes, Place.DEVICE)
        with deferred(), self._heaps[Place.HOST].pinned(array) as source:
            if source is None:
                return None
            self.timeline.wait(self.submit([[Copy(source, buffer.region())]]))
        count(bytes_uploaded=array.nbytes)
        return buffer

    def upload(self, array: NDArray) -> Buffer:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        buffer = self.allocate(data.size, Place.DEVICE)
        count(bytes_uploaded=data.size)
        if buffer.host is not None and self.timeline.poll():  # or its last owner may still read it
            workers.copy(buffer.host, data)
        else:
            upload_staged(self, data, buffer)
        return buffer

    def download(self, buffer: Buffer) -> NDArray:
        self.health.require()
        data = np.empty(buffer.size, np.uint8)
        count(bytes_downloaded=data.size)
        if buffer.host is not None and (buffer.handle.is_cached or buffer.place is Place.HOST):
            self.timeline.wait()
            workers.copy(data, buffer.host)
            return data
        staging = self.allocate(min(data.size, STAGING_BYTES), Place.HOST)
        assert staging.host is not None
        for start in range(0, data.size, STAGING_BYTES):
            part = data[start : start + STAGING_BYTES]
            copy = Copy(buffer.region(part.size, start), staging.region(part.size))
            self.timeline.wait(self.submit([[copy]]))
            workers.copy(part, staging.host[: part.size])
        return data

    def compile(self, kernel: Kernel, features: Features) -> Program:
        return self.load(kernel.signature, spirv.emit(kernel, features), features)

    def load(self, kernel: Signature, code: bytes, features: Features) -> Program:
        self.health.require()
        return self._pipelines.program(kernel, code, features)

    def record(self, levels: Sequence[Level]) -> Recording:
        self.health.require()
        parts = short_parts(levels, self.features.performance)
        return in_turn(self.timeline, [VulkanSubmit(self._recorder, part) for part in parts])

    def record_open(self, levels: OpenLevels, capacities: Sequence[int]) -> OpenRecording:
        self.health.require()
        return VulkanOpenRecording(self._recorder, levels, capacities)

    def submit(self, levels: Iterable[Level]) -> int:
        self.health.require()
        match levels:
            case [[Copy() as copy]] if copy.source.size <= STAGING_BYTES:
                return self._recorder.submit_copy(copy)
        return stream(self, levels, partial(VulkanSubmit, self._recorder, replays=False))

    def stopwatch(self, commands: Sequence[Dispatch | Copy]) -> Stopwatch:
        self.health.require()
        return VulkanStopwatch(self._physical, self._recorder, commands)
