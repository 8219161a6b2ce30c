"""Submits work, and moves bytes to and from the host."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.core.interrupts import deferred
from pumice.runtime import workers
from pumice.runtime.health import Health
from pumice.runtime.webgpu.memory import WebGpuLocation, padded, translated

Transfer = tuple[WebGpuLocation, NDArray]
"""A place on the device, and bytes on the host."""

_MOST_KEPT = 64 << 20  # bytes for reading back
_MOST_WRITTEN = 32 << 20  # at once: wgpu keeps a copy until the next submit


class WebGpuQueue:
    def __init__(self, device: Any) -> None:
        self._device, self.health = device, Health()
        self._lock, self._staging = threading.Lock(), self._new_staging(4096)

    def _new_staging(self, size: int) -> Any:
        return self._device.create_buffer(size=size, usage="MAP_READ|COPY_DST")

    def run(
        self,
        parts: Sequence[Callable[[Any], None]] = (),
        uploads: Sequence[Transfer] = (),
        downloads: Sequence[Transfer] = (),
    ) -> None:
        """It returns when all three are done. The device works while later `parts` are encoded."""
        with self.health.watched(), deferred(), self._lock, translated("running on WebGPU"):
            for place, data in uploads:
                self._write(place, data)
            encoder, total = self._device.create_command_encoder(), 0
            for number, encode in enumerate(parts):
                if number:
                    self._device.queue.submit([encoder.finish()])
                    encoder = self._device.create_command_encoder()
                encode(encoder)
            needed = sum(padded(data.size) for _, data in downloads)
            staging = self._staging if needed <= self._staging.size else self._new_staging(needed)
            for (slab, offset), data in downloads:
                encoder.copy_buffer_to_buffer(
                    slab.buffer, offset, staging, total, padded(data.size)
                )
                total += padded(data.size)
            self._device.queue.submit([encoder.finish()])
            if not downloads:
                self._device.queue.on_submitted_work_done_sync()
                return
            self._read(staging, total, downloads)
            self._staging = staging if staging.size <= _MOST_KEPT else self._staging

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
