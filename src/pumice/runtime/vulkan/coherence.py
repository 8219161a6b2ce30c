"""Keeps the host's caches in step with memory that the device does not watch.

Meteor Lake under i915 has no memory that is both cached and coherent, and reading what is not
cached is tens of times slower than flushing what is.
"""

from collections.abc import Iterable

from pumice.runtime.device import Region
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import Structures, check
from pumice.runtime.vulkan.queue import VulkanQueue

_ATOM = 256  # Vulkan allows no larger, and every buffer starts and ends at a multiple of it


class MappedRanges:
    """The parts of such memory that one submit touches."""

    def __init__(self, queue: VulkanQueue, regions: Iterable[Region]) -> None:
        spans = set()
        for buffer, offset, size, *_ in regions:
            if (memory := buffer.handle.incoherent) and size:
                start = buffer.handle.offset + offset
                first = start // _ATOM * _ATOM
                spans.add((memory, first, -(-(start + size - first) // _ATOM) * _ATOM))
        kind = vk.STRUCTURE_TYPES["VkMappedMemoryRange"]
        items = [{"sType": kind, "memory": m, "offset": at, "size": n} for m, at, n in spans]
        self._queue, self._ranges = queue, Structures().array("VkMappedMemoryRange", items)

    def __len__(self) -> int:
        return len(self._ranges)

    def flush(self) -> None:
        """Before the device starts."""
        flush = self._queue.api.vkFlushMappedMemoryRanges
        check(flush(self._queue.device, len(self), self._ranges), "flushing memory")

    def invalidate(self) -> None:
        """After it is done."""
        invalidate = self._queue.api.vkInvalidateMappedMemoryRanges
        check(invalidate(self._queue.device, len(self), self._ranges), "invalidating memory")
