"""Slabs of Vulkan memory, each under one buffer with a device address."""

import itertools
import mmap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.errors import DeviceError, OutOfMemoryError
from pumice.core.interrupts import when_dead
from pumice.core.text import format_bytes
from pumice.runtime.allocator import Pool
from pumice.runtime.device import Buffer, Place, Region
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import Structures, check, create, ffi
from pumice.runtime.vulkan.physical import PhysicalDevice
from pumice.runtime.vulkan.queue import VulkanQueue

_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | vk.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
_VISIBLE, _COHERENT = (
    vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT,
    vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT,
)
_MAPPABLE = _VISIBLE | _COHERENT
_CACHED = vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_IMPORTED = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT


class VulkanLocation(NamedTuple):
    """A `Buffer`'s handle on this back end."""

    buffer: int
    offset: int
    address: int
    serial: int
    """Tells slabs apart, since a driver gives a new one the handle of one that was destroyed."""
    is_cached: bool
    """Whether the host reads it at full speed."""
    incoherent: int
    """Its memory, if the host's caches must be flushed and invalidated for it. Otherwise 0."""


@dataclass(frozen=True)
class VulkanSlab:
    buffer: int
    memories: list[int]
    address: int
    host: NDArray | None
    flags: int = 0
    serial: int = field(default_factory=itertools.count().__next__)


class Heap:
    """The memory of one place."""

    def __init__(self, physical: PhysicalDevice, queue: VulkanQueue, place: Place) -> None:
        self._physical, self._queue, self._place = physical, queue, place
        unified = physical.features.unified_memory
        # An integrated GPU's local heap can be tiny, and its other memory is as fast.
        self._wanted = [_LOCAL, 0] if unified else [_LOCAL]
        """The flags of the memory types that will do, the best first."""
        if place is Place.HOST:
            self._wanted = [_MAPPABLE | _CACHED, _VISIBLE | _CACHED, _MAPPABLE]
        self._mapped = place is Place.HOST or unified
        self.pool = Pool(place, queue.timeline, self._create, self._destroy, self._carve)

    def _candidates(self, allowed: int, size: int) -> list[tuple[int, int]]:
        """The memory types that could hold a slab, with their flags, the best first."""
        memory, free = self._physical.memory, self._physical.free_bytes()
        types = [
            (index, kind.propertyFlags)
            for index, kind in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
            if allowed >> index & 1
            and not kind.propertyFlags & ~(_LOCAL | _MAPPABLE | _CACHED)
            and size <= min(free[kind.heapIndex], self._physical.largest_allocation)
        ]
        return list({x: None for own in self._wanted for x in types if x[1] & own == own})

    @property
    def is_coherent(self) -> bool:
        """Whether all the memory that it may hand out is."""
        return all(flags & _COHERENT for _, flags in self._candidates(-1, 0))

    def room(self) -> int:
        kinds, free = self._physical.memory.memoryTypes, self._physical.free_bytes()
        heaps = {kinds[index].heapIndex for index, _ in self._candidates(-1, 0)}
        return self.pool.unused_bytes() + sum(free[heap] for heap in heaps)

    def share(self, size: int) -> Buffer | None:
        unit = self._physical.import_unit
        if not unit:
            return None
        length = -(-size // unit) * unit
        try:
            pages = np.empty(length + unit, np.uint8)
            slab = self._create(length, pages[-pages.ctypes.data % unit :][:length])
        except (MemoryError, DeviceError):  # a system may limit what is pinned
            return None
        count(device_bytes=size)
        buffer = self._carve(slab, 0, size)
        when_dead(buffer, self._unshare, slab, size)
        return buffer

    @contextmanager
    def pinned(self, array: NDArray) -> Iterator[Region | None]:
        """`array` as the device can read it meanwhile, if it lies in order in NumPy's own memory.

        Pinning counts as writing, which the pages of a mapped file would feel.
        """
        owner, slab = array if array.base is None else array.base, None
        start = array.ctypes.data % mmap.PAGESIZE
        length = -(-(start + array.nbytes) // mmap.PAGESIZE) * mmap.PAGESIZE
        if isinstance(owner, np.ndarray) and owner.flags.owndata and array.flags.c_contiguous:
            pages = ffi.buffer(ffi.cast("char*", array.ctypes.data - start), length)
            with suppress(MemoryError, DeviceError):
                slab = self._create(length, np.frombuffer(pages, np.uint8))
        try:
            yield Region(self._carve(slab, 0, length), start, array.nbytes, 0) if slab else None
        finally:
            if slab:  # unpinning takes as long again, and the array must outlive it
                self._queue.timeline.later(partial(self._unpin, slab, array))

    def _unpin(self, slab: VulkanSlab, array: NDArray) -> None:
        self._destroy(slab)

    def _unshare(self, slab: VulkanSlab, size: int) -> None:
        count(device_bytes=-size)
        self._queue.timeline.after(partial(self._destroy, slab))

    def _create(self, size: int, pages: NDArray | None = None) -> VulkanSlab:
        queue, api, new = self._queue, self._queue.api, Structures()
        info = new("VkBufferCreateInfo", size=size, usage=_USAGE)
        is_sparse = size > self._physical.largest_allocation and not self._mapped
        info.flags = vk.VK_BUFFER_CREATE_SPARSE_BINDING_BIT * is_sparse
        if pages is not None:
            info.pNext = new("VkExternalMemoryBufferCreateInfo", handleTypes=_IMPORTED)
        buffer = queue.create(api.vkCreateBuffer, "VkBuffer", info)
        memories, host, flags = list[int](), pages, 0
        try:
            needs = new("VkMemoryRequirements")
            api.vkGetBufferMemoryRequirements(queue.device, buffer, needs)
            if is_sparse:
                self._join(buffer, needs, memories)
            else:
                memory, flags = self._allocate(needs, pages)
                memories.append(memory)
                check(api.vkBindBufferMemory(queue.device, buffer, memory, 0), "binding memory")
                is_mappable = self._place is Place.HOST or flags & _MAPPABLE == _MAPPABLE
                if pages is None and self._mapped and is_mappable:
                    pointer = create(api.vkMapMemory, "void*", queue.device, memory, 0, size, 0)
                    host = np.frombuffer(ffi.buffer(pointer, size), np.uint8)
        except BaseException:
            self._destroy(VulkanSlab(buffer, memories, 0, None))
            raise
        query = new("VkBufferDeviceAddressInfo", buffer=buffer)
        address = api.vkGetBufferDeviceAddress(queue.device, query)
        return VulkanSlab(buffer, memories, address, host, flags)

    def _join(self, buffer: int, needs: Any, memories: list[int]) -> None:
        """Lay a buffer over several allocations, which are added to `memories`."""
        new, total = Structures(), needs.size
        piece = self._physical.largest_allocation // needs.alignment * needs.alignment
        for start in range(0, total, piece):
            needs.size = min(piece, total - start)
            memories.append(self._allocate(needs, None)[0])
            span = new("VkSparseMemoryBind", resourceOffset=start, size=needs.size)
            span.memory = memories[-1]
            part = new("VkSparseBufferMemoryBindInfo", buffer=buffer, bindCount=1, pBinds=span)
            self._queue.bind(new("VkBindSparseInfo", bufferBindCount=1, pBufferBinds=part))

    def _allocate(self, needs: Any, pages: NDArray | None) -> tuple[int, int]:
        queue, new, allowed = self._queue, Structures(), needs.memoryTypeBits
        flag = new("VkMemoryAllocateFlagsInfo", flags=vk.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        if pages is not None:
            pointer, offer = ffi.from_buffer(pages), new("VkMemoryHostPointerPropertiesEXT")
            ask = queue.api.vkGetMemoryHostPointerPropertiesEXT
            check(ask(queue.device, _IMPORTED, pointer, offer), "importing memory")
            allowed &= offer.memoryTypeBits if needs.size == pages.size else 0
            flag.pNext = new(
                "VkImportMemoryHostPointerInfoEXT", handleType=_IMPORTED, pHostPointer=pointer
            )
        for index, flags in self._candidates(allowed, needs.size):
            if pages is not None and not flags & _COHERENT:  # only what we map can be flushed
                continue
            info = new(
                "VkMemoryAllocateInfo", pNext=flag, allocationSize=needs.size, memoryTypeIndex=index
            )
            try:
                return queue.create(queue.api.vkAllocateMemory, "VkDeviceMemory", info), flags
            except OutOfMemoryError:
                continue
        name = self._physical.info.id
        raise OutOfMemoryError(f"{name} has no room for another {format_bytes(needs.size)}")

    def _destroy(self, slab: VulkanSlab) -> None:
        self._queue.destroy(self._queue.api.vkDestroyBuffer, slab.buffer)
        for memory in slab.memories:
            self._queue.destroy(self._queue.api.vkFreeMemory, memory)

    def _carve(self, slab: VulkanSlab, offset: int, size: int) -> Buffer:
        host = None if slab.host is None else slab.host[offset : offset + size]
        incoherent = 0 if host is None or slab.flags & _COHERENT else slab.memories[0]
        traits = slab.serial, bool(slab.flags & _CACHED), incoherent
        location = VulkanLocation(slab.buffer, offset, slab.address + offset, *traits)
        return Buffer(size, self._place, location, host)
