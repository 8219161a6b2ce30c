"""Slabs of WebGPU memory. The host reaches none, so a slab on the host is an array and a mirror."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.core.errors import DeviceError, DeviceLostError, Error, OutOfMemoryError
from pumice.core.interrupts import deferred
from pumice.core.text import format_bytes
from pumice.runtime.allocator import Pool
from pumice.runtime.device import Buffer, Place, Region
from pumice.runtime.health import LOST
from pumice.runtime.timeline import Timeline


@contextmanager
def translated(what: str, kind: type[Error] = DeviceError) -> Iterator[None]:
    """wgpu's errors as ours. Its calls leave it broken if they are interrupted."""
    from wgpu import GPUError

    try:
        with deferred():
            yield
    except GPUError as error:
        text = f"{type(error).__name__} {error}".lower()
        if "device is lost" in text or "device lost" in text:
            raise DeviceLostError(f"{what}: {LOST}") from None
        is_full = "memory" in text and kind is DeviceError
        raise (OutOfMemoryError if is_full else kind)(f"{what}: {error}") from None


@dataclass(frozen=True, eq=False)
class WebGpuSlab:
    buffer: Any
    host: NDArray | None


class WebGpuLocation(NamedTuple):
    """A `Buffer`'s handle on this back end."""

    slab: WebGpuSlab
    offset: int


def located(region: Region) -> WebGpuLocation:
    slab, offset = region.buffer.handle
    return WebGpuLocation(slab, offset + region.offset)


def padded(size: int, unit: int = 4) -> int:
    """Every tensor has room for this, since each starts at a multiple of 256 bytes."""
    return -(-max(size, 1) // unit) * unit


def pool(device: Any, timeline: Timeline, place: Place, most: int) -> Pool[WebGpuSlab]:
    def create(size: int) -> WebGpuSlab:
        with translated(f"allocating {format_bytes(size)}"):
            buffer = device.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        return WebGpuSlab(buffer, np.empty(size, np.uint8) if place is Place.HOST else None)

    def carve(slab: WebGpuSlab, offset: int, size: int) -> Buffer:
        host = None if slab.host is None else slab.host[offset : offset + size]
        return Buffer(size, place, WebGpuLocation(slab, offset), host)

    return Pool(place, timeline, create, lambda slab: slab.buffer.destroy(), carve, most)
