"""Carves buffers out of slabs, because drivers allocate slowly and cap the number of calls."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from pumice.core.counters import count
from pumice.core.errors import OutOfMemoryError
from pumice.core.ranges import Ranges, aligned
from pumice.runtime.device import Buffer

Memory = TypeVar("Memory")


@dataclass(eq=False)
class _Slab(Generic[Memory]):
    memory: Memory
    ranges: Ranges


class Pool(Generic[Memory]):
    """One kind of memory. Of the slabs that fall empty, it keeps one of the usual size."""

    def __init__(
        self,
        slab_size: int,
        create: Callable[[int], Memory],
        destroy: Callable[[Memory], None],
        carve: Callable[[Memory, int, int], Buffer],
    ) -> None:
        self._slab_size, self._create, self._destroy, self._carve = (
            slab_size,
            create,
            destroy,
            carve,
        )
        self._slabs: list[_Slab[Memory]] = []
        self._returned: deque[tuple[_Slab[Memory], int, int]] = deque()
        self._lock = threading.Lock()

    def allocate(self, size: int) -> Buffer:
        with self._lock:
            self._collect()
            slab, offset = self._take(size)
        count(device_bytes=size)
        buffer = self._carve(slab.memory, offset, size)
        weakref.finalize(buffer, self._release, slab, offset, size).atexit = False
        return buffer

    def _take(self, size: int) -> tuple[_Slab[Memory], int]:
        for slab in self._slabs:
            if (offset := slab.ranges.take(size)) is not None:
                return slab, offset
        capacity = max(self._slab_size, aligned(size))
        try:
            memory = self._create(capacity)
        except OutOfMemoryError:
            self._trim(spare=0)
            capacity = aligned(size)
            memory = self._create(capacity)
        self._slabs.append(_Slab(memory, Ranges(capacity)))
        return self._take(size)

    def _release(self, slab: _Slab[Memory], offset: int, size: int) -> None:
        # The garbage collector can call this on a thread that holds the lock, so it never waits.
        count(device_bytes=-size)
        self._returned.append((slab, offset, size))
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            slab, offset, size = self._returned.popleft()
            slab.ranges.give_back(offset, size)
            if slab.ranges.is_unused:
                self._trim(spare=1)

    def _trim(self, spare: int) -> None:
        unused = [slab for slab in self._slabs if slab.ranges.is_unused]
        kept = [slab for slab in unused if slab.ranges.capacity == self._slab_size][:spare]
        for slab in unused:
            if slab not in kept:
                self._slabs.remove(slab)
                self._destroy(slab.memory)
