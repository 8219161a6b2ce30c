"""Carves buffers out of slabs, because drivers allocate slowly and cap the number of calls."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from pumice.core.counters import count
from pumice.core.errors import Error, OutOfMemoryError
from pumice.core.interrupts import bury, deferred, when_dead
from pumice.core.ranges import Ranges, aligned
from pumice.runtime.device import Buffer, Place
from pumice.runtime.timeline import Timeline

Memory = TypeVar("Memory")

SLAB_BYTES = {Place.DEVICE: 64 << 20, Place.HOST: 16 << 20}
_LINGER_SECONDS = 0.5


@dataclass(eq=False)
class _Slab(Generic[Memory]):
    memory: Memory
    ranges: Ranges
    emptied: float = 0


class Pool(Generic[Memory]):
    """One kind of memory. Of the slabs that fall empty, it keeps one of the usual size.

    The others linger for a moment, since a loop soon asks for them again. Device memory
    serves again at once, and the host's only when the work that was in flight has ended.
    """

    def __init__(
        self,
        place: Place,
        timeline: Timeline,
        create: Callable[[int], Memory],
        destroy: Callable[[Memory], None],
        carve: Callable[[Memory, int, int], Buffer],
        largest: float = math.inf,
    ) -> None:
        self._place, self._timeline = place, timeline
        self._slab_size = int(min(SLAB_BYTES[place], largest))
        self._create, self._destroy, self._carve = create, destroy, carve
        self._slabs: list[_Slab[Memory]] = []
        self._returned: deque[tuple[int, _Slab[Memory], int, int]] = deque()
        self._lock = threading.Lock()
        self._is_swept, self._last_freed = False, 0

    def allocate(self, size: int) -> Buffer:
        with deferred():
            bury()
            with self._lock:
                self._collect()
                slab, offset = self._take(size)
            count(device_bytes=size)
            buffer = self._carve(slab.memory, offset, size)
            when_dead(buffer, self._release, slab, offset, size)
        return buffer

    def unused_bytes(self) -> int:
        with self._lock:
            return sum(slab.ranges.spare for slab in self._slabs)

    def _take(self, size: int) -> tuple[_Slab[Memory], int]:
        largest = max(self._slab_size, 2 * size)  # a small buffer must not keep a large slab alive
        for slab in self._slabs:
            suits = size <= slab.ranges.spare and slab.ranges.capacity <= largest
            if suits and (offset := slab.ranges.take(size)) is not None:
                return slab, offset
        capacity = max(self._slab_size, aligned(size))
        self._trim(spare=1, linger=0)
        try:
            memory = self._create(capacity)
        except OutOfMemoryError:
            self._timeline.wait()
            self._collect()
            self._trim(spare=0, linger=0)
            capacity = aligned(size)
            memory = self._create(capacity)
        self._slabs.append(_Slab(memory, Ranges(capacity)))
        if not (self._is_swept or self._is_small):
            with suppress(RuntimeError):  # no thread starts once Python is shutting down
                threading.Thread(target=self._sweep, name="pumice-sweep", daemon=True).start()
                self._is_swept = True
        return self._take(size)

    @property
    def _is_small(self) -> bool:
        return sum(slab.ranges.capacity for slab in self._slabs) <= self._slab_size

    def _sweep(self) -> None:
        while True:
            time.sleep(_LINGER_SECONDS)
            with suppress(Error):  # a lost device shows where it is used
                if self._returned or self._timeline.has_chores:
                    self._timeline.wait()
            with self._lock:
                self._collect()
                self._trim(spare=1, linger=_LINGER_SECONDS)
                if self._is_small and self._timeline.has_passed(self._last_freed):
                    self._is_swept = False
                    return

    def _release(self, slab: _Slab[Memory], offset: int, size: int) -> None:
        # The garbage collector can call this on a thread that holds the lock, so it never waits.
        count(device_bytes=-size)
        ticket = self._timeline.submitted if self._place is Place.HOST else 0
        self._returned.append((ticket, slab, offset, size))
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned and self._timeline.has_passed(self._returned[0][0]):
            _, slab, offset, size = self._returned.popleft()
            slab.ranges.give_back(offset, size)
            if slab.ranges.is_unused:
                slab.emptied = time.monotonic()
                if not self._is_swept:
                    self._trim(spare=1, linger=0)

    def _trim(self, spare: int, linger: float) -> None:
        unused = [slab for slab in self._slabs if slab.ranges.is_unused]
        kept = [slab for slab in unused if slab.ranges.capacity == self._slab_size][:spare]
        for slab in unused:
            if slab not in kept and time.monotonic() - slab.emptied >= linger:
                self._slabs.remove(slab)
                self._last_freed = self._timeline.submitted
                self._timeline.after(partial(self._destroy, slab.memory))
