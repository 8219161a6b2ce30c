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
    Place,
    Program,
    Recording,
    Region,
    Stopwatch,
    require_room,
)
from pumice.runtime.health import Health
from pumice.runtime.submits import Parts, short_parts
from pumice.runtime.vulkan.memory import Heap
from pumice.runtime.vulkan.physical import PhysicalDevice
from pumice.runtime.vulkan.pipelines import Pipelines
from pumice.runtime.vulkan.queue import VulkanQueue
from pumice.runtime.vulkan.recording import VulkanRecorder, VulkanSubmit, stream
from pumice.runtime.vulkan.stopwatch import VulkanStopwatch

_STAGING_BYTES = 4 << 20  # several threads may upload, and still share one slab


class VulkanDevice:
    target = "SPIR-V"

    def __init__(self, physical: PhysicalDevice) -> None:
        self.info, self.features = physical.info, physical.features
        self._physical, self._queue = physical, VulkanQueue(physical)
        self._pipelines = Pipelines(physical, self._queue)
        self._heaps = {place: Heap(physical, self._queue, place) for place in Place}
        on_host = partial(self.allocate, place=Place.HOST)
        self._recorder = VulkanRecorder(
            self._queue, self._pipelines.layout, on_host, self._heaps[Place.HOST].is_coherent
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
            self.run([[Copy(source, Region(buffer, 0, array.nbytes, 1))]])
        count(bytes_uploaded=array.nbytes)
        return buffer

    def upload(self, array: NDArray) -> Buffer:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        buffer = self.allocate(data.size, Place.DEVICE)
        count(bytes_uploaded=data.size)
        if buffer.host is not None:
            workers.copy(buffer.host, data)
            return buffer
        staging = self.allocate(min(data.size, _STAGING_BYTES), Place.HOST)
        assert staging.host is not None
        for start in range(0, data.size, _STAGING_BYTES):
            part = data[start : start + _STAGING_BYTES]
            workers.copy(staging.host[: part.size], part)
            copy = Copy(Region(staging, 0, part.size, 0), Region(buffer, start, part.size, 1))
            self.run([[copy]])
        return buffer

    def download(self, buffer: Buffer) -> NDArray:
        self.health.require()
        data = np.empty(buffer.size, np.uint8)
        count(bytes_downloaded=data.size)
        if buffer.host is not None and (buffer.handle.is_cached or buffer.place is Place.HOST):
            workers.copy(data, buffer.host)
            return data
        staging = self.allocate(min(data.size, _STAGING_BYTES), Place.HOST)
        assert staging.host is not None
        for start in range(0, data.size, _STAGING_BYTES):
            part = data[start : start + _STAGING_BYTES]
            copy = Copy(Region(buffer, start, part.size, 0), Region(staging, 0, part.size, 1))
            self.run([[copy]])
            workers.copy(part, staging.host[: part.size])
        return data

    def compile(self, kernel: Kernel, features: Features) -> Program:
        return self.load(kernel.signature, spirv.emit(kernel, features), features)

    def load(self, kernel: Signature, code: bytes, features: Features) -> Program:
        self.health.require()
        return Program(kernel, code, self._pipelines.compile(kernel, code, features))

    def record(self, levels: Sequence[Level]) -> Recording:
        self.health.require()
        parts = short_parts(levels, self.features.performance)
        return Parts([VulkanSubmit(self._recorder, part) for part in parts])

    def run(self, levels: Iterable[Level]) -> None:
        self.health.require()
        stream(self._recorder, levels, self.features.performance)

    def stopwatch(self, commands: Sequence[Dispatch | Copy]) -> Stopwatch:
        self.health.require()
        return VulkanStopwatch(self._physical, self._recorder, commands)
