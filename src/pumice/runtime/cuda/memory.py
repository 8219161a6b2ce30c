"""Slabs of CUDA memory. An address means the same to the host and to every card."""

import ctypes
import itertools
import mmap
from functools import partial
from typing import NamedTuple

import numpy as np
from cuda.bindings import driver

from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.errors import DeviceError, OutOfMemoryError
from pumice.core.interrupts import when_dead
from pumice.core.text import format_bytes
from pumice.runtime.allocator import Pool
from pumice.runtime.cuda.context import CudaContext, call
from pumice.runtime.device import Buffer, Place, Region

_serials = itertools.count()


class CudaLocation(NamedTuple):
    """A `Buffer`'s handle on this back end."""

    address: int
    serial: int
    """Tells allocations apart, since a new one may get the address of one that was freed."""


def location(address: int) -> CudaLocation:
    return CudaLocation(address, next(_serials))


def address_of(region: Region) -> int:
    return int(region.buffer.handle.address + region.offset)


class CudaSlab(NamedTuple):
    start: CudaLocation
    host: NDArray | None


def pool(context: CudaContext, place: Place, name: str) -> Pool[CudaSlab]:
    def create(size: int) -> CudaSlab:
        try:
            with context:
                if place is Place.DEVICE:
                    return CudaSlab(location(int(call(driver.cuMemAlloc, size))), None)
                address = int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_DEVICEMAP))
        except OutOfMemoryError:
            raise OutOfMemoryError(f"{name} has no room for another {format_bytes(size)}") from None
        pages = (ctypes.c_uint8 * size).from_address(address)
        return CudaSlab(location(address), np.ctypeslib.as_array(pages))

    def destroy(slab: CudaSlab) -> None:
        free = driver.cuMemFree if place is Place.DEVICE else driver.cuMemFreeHost
        context.destroy(free, slab.start.address)

    return Pool(place, context.timeline, create, destroy, partial(_carve, place))


def _carve(place: Place, slab: CudaSlab, offset: int, size: int) -> Buffer:
    host = None if slab.host is None else slab.host[offset : offset + size]
    return Buffer(size, place, CudaLocation(slab.start.address + offset, slab.start.serial), host)


def share(context: CudaContext, size: int) -> Buffer | None:
    length = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        spare = np.empty(length + mmap.PAGESIZE, np.uint8)
        pages = spare[-spare.ctypes.data % mmap.PAGESIZE :][:length]
        with context:
            how = driver.CU_MEMHOSTREGISTER_DEVICEMAP
            call(driver.cuMemHostRegister, pages.ctypes.data, length, how)
    except (MemoryError, DeviceError):  # a system may limit what is pinned
        return None
    count(device_bytes=size)
    buffer = _carve(Place.HOST, CudaSlab(location(pages.ctypes.data), pages), 0, size)
    when_dead(buffer, _unshare, context, pages, size)
    return buffer


def _unshare(context: CudaContext, pages: NDArray, size: int) -> None:
    count(device_bytes=-size)
    context.timeline.after(lambda: context.destroy(driver.cuMemHostUnregister, pages.ctypes.data))
