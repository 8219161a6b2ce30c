"""Submits work, and moves bytes to and from the host."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.core.errors import Error
from pumice.core.interrupts import deferred
from pumice.runtime import workers
from pumice.runtime.health import Health
from pumice.runtime.timeline import Timeline
from pumice.runtime.webgpu.memory import WebGpuLocation, padded, translated

Transfer = tuple[WebGpuLocation, NDArray]
"""A place on the device, and bytes on the host."""

_MOST_KEPT = 64 << 20  # bytes for reading back
_MOST_WRITTEN = 32 << 20  # at once: wgpu keeps a copy until the next submit


class WebGpuQueue:
    def __init__(self, device: Any) -> None:
        self._device, self.health = device, Health()
        self.timeline = Timeline(self.health, self._drain)
        self._lock = threading.Lock()
        self._ended = 0
        """The last ticket that is known to have ended. wgpu tells only by waiting for all."""
        self._spare: list[Any] = []
        """Buffers for reading back."""

    @contextmanager
    def _in_driver(self) -> Iterator[None]:
        with self.health.watched(), deferred(), self._lock, translated("running on WebGPU"):
            yield

    def _drain(self) -> None:
        with suppress(Error), self._in_driver():
            self._device.queue.on_submitted_work_done_sync()

    def submit(
        self,
        parts: Sequence[Callable[[Any], None]] = (),
        uploads: Sequence[Transfer] = (),
        downloads: Sequence[Transfer] = (),
    ) -> int:
        """The device works while later `parts` are encoded. Downloads arrive with the ticket."""

        def start(_: int) -> _WebGpuFence:
            with self._in_driver():
                for place, data in uploads:
                    self._write(place, data)
                encoder, total = self._device.create_command_encoder(), 0
                for number, encode in enumerate(parts):
                    if number:
                        self._device.queue.submit([encoder.finish()])
                        encoder = self._device.create_command_encoder()
                    encode(encoder)
                needed = sum(padded(data.size) for _, data in downloads)
                staging = self._staging(needed) if downloads else None
                for (slab, offset), data in downloads:
                    size = padded(data.size)
                    encoder.copy_buffer_to_buffer(slab.buffer, offset, staging, total, size)
                    total += size
                self._device.queue.submit([encoder.finish()])
            return _WebGpuFence(self, self.timeline.submitted + 1, staging, total, downloads)

        return self.timeline.submit(start)

    def _staging(self, size: int) -> Any:
        if self._spare and (last := self._spare.pop()).size >= size:
            return last
        return self._device.create_buffer(size=max(size, 4096), usage="MAP_READ|COPY_DST")

    def finish(self, fence: "_WebGpuFence") -> None:
        with self._in_driver():
            if staging := fence.staging:
                self._read(staging, fence.total, fence.downloads)
                fence.staging = None
                self._spare += [staging] if staging.size <= _MOST_KEPT else []
            elif fence.ticket > self._ended:
                submitted = self.timeline.submitted
                self._device.queue.on_submitted_work_done_sync()
                self._ended = submitted
            self._ended = max(self._ended, fence.ticket)

    def has_ended(self, fence: "_WebGpuFence") -> bool:
        return fence.ticket <= self._ended

    def _write(self, place: WebGpuLocation, data: NDArray) -> None:
        queue = self._device.queue
        for start in range(0, data.size, _MOST_WRITTEN):
            if start:
                queue.submit([])
                queue.on_submitted_work_done_sync()
            part = data[start : start + _MOST_WRITTEN]
            if whole := part.size // 4 * 4:
                queue.write_buffer(place.slab.buffer, place.offset + start, part[:whole])
            if whole < part.size:
                rest = part[whole:].tobytes().ljust(4, b"\0")
                queue.write_buffer(place.slab.buffer, place.offset + start + whole, rest)

    def _read(self, staging: Any, total: int, downloads: Sequence[Transfer]) -> None:
        staging.map_sync("READ", 0, total)
        try:
            mapped, start = np.frombuffer(staging.read_mapped(0, total, copy=False), np.uint8), 0
            for _, data in downloads:
                workers.copy(data, mapped[start : start + data.size])
                start += padded(data.size)
        finally:
            mapped = np.empty(0, np.uint8)  # no view may outlive the mapping
            staging.unmap()


@dataclass
class _WebGpuFence:
    queue: WebGpuQueue
    ticket: int
    staging: Any
    total: int
    downloads: Sequence[Transfer]

    def is_signalled(self) -> bool:
        return self.queue.has_ended(self)

    def wait(self, expected: float) -> None:
        self.queue.finish(self)
