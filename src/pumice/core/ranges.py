"""Hands out ranges of a span of bytes, and takes them back."""

import bisect

ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT or ALIGNMENT


class Ranges:
    def __init__(self, capacity: int) -> None:
        self.capacity = self.spare = capacity
        self._free = [(0, capacity)]  # starts and stops, in order

    @property
    def is_unused(self) -> bool:
        return self.spare == self.capacity

    def take(self, size: int) -> int | None:
        """The start of the first gap that holds `size` bytes, if there is one."""
        size = aligned(size)
        for position, (start, stop) in enumerate(self._free):
            if stop - start >= size:
                self._free[position : position + 1] = [(start + size, stop)] * (start + size < stop)
                self.spare -= size
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        stop, free = start + aligned(size), self._free
        self.spare += stop - start
        first = last = bisect.bisect(free, (start, stop))
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        if last < len(free) and free[last][0] == stop:
            stop = free[last][1]
            last += 1
        free[first:last] = [(start, stop)]
