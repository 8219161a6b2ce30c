"""Checks a list of dispatches for races and for memory that is reused too early.

Vulkan's validation layer sees no hazard on memory that is reached by address, and a software
driver gives right answers with no barriers at all. So the reads and writes come from the IR.
"""

import bisect
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from pumice.core.errors import CompileError
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Region
from pumice.runtime.timeline import Timeline

_Entry = tuple[int, int, tuple[object, ...]]
"""Where some contents start and stop, and their tensor and version."""


def accesses(command: Dispatch | Copy) -> Iterator[tuple[Region, bool]]:
    """Each region that `command` touches, and whether it writes there."""
    if isinstance(command, Copy):
        yield from ((command.source, False), (command.target, True))
        return
    kernel = command.program.kernel
    yield from ((command.regions[slot], False) for slot in kernel.reads)
    yield from ((command.regions[slot], True) for slot in kernel.writes)


def verify_levels(levels: Sequence[Level]) -> None:
    commands = (command for level in levels for command in level)
    produced = {region[3:] for c in commands for region, writes in accesses(c) if writes}
    contents: dict[Buffer, list[_Entry]] = defaultdict(list)
    for number, level in enumerate(levels):
        touched = [(*access, command) for command in level for access in accesses(command)]
        touched = [entry for entry in touched if entry[0].size]
        _verify_independent(number, touched)
        for region, writes, command in touched:
            held = contents[region.buffer]
            first, last = _overlapping(held, region)
            entry = (region.offset, region.offset + region.size, region[3:])
            if writes:
                held[first:last] = [entry]
            elif held[first:last] != ([entry] if region[3:] in produced else []):
                raise CompileError(
                    f"in level {number}, {_name(command)} reads a tensor that "
                    "is not yet written or is already overwritten"
                )


def _overlapping(held: list[_Entry], region: Region) -> tuple[int, int]:
    first = bisect.bisect(held, region.offset, key=lambda entry: entry[1])
    return first, bisect.bisect_left(held, region.offset + region.size, key=lambda entry: entry[0])


def _verify_independent(number: int, touched: list[tuple[Region, bool, Dispatch | Copy]]) -> None:
    # Sweeping by address, keep how far the reads and the writes seen so far reach, and whose.
    reach: dict[tuple[Buffer, bool], tuple[int, Dispatch | Copy]] = {}
    for region, writes, command in sorted(touched, key=lambda entry: entry[0].offset):
        for other_writes in (True, False) if writes else (True,):
            stop, other = reach.get((region.buffer, other_writes), (0, command))
            if stop > region.offset:
                raise CompileError(
                    f"in level {number}, {_name(other)} and {_name(command)} touch the same "
                    "memory with no barrier between them"
                )
        if region.offset + region.size > reach.get((region.buffer, writes), (0,))[0]:
            reach[region.buffer, writes] = (region.offset + region.size, command)


class FlightVerifier:
    """Checks that the host leaves alone the memory that work in flight has yet to read."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._lock = timeline, threading.Lock()
        self._in_flight: list[tuple[int, Region, bytes]] = []

    def submit(self, inputs: Iterable[Region], start: Callable[[], int]) -> int:
        """`start` submits work that reads `inputs` in host memory, and gives its ticket."""
        with self._lock:
            self._in_flight = [x for x in self._in_flight if not self._timeline.has_passed(x[0])]
            for ticket, region, expected in self._in_flight:
                if _contents(region) != expected and not self._timeline.has_passed(ticket):
                    raise CompileError("the host has changed an input of work that is in flight")
        contents = [(region, _contents(region)) for region in inputs]
        ticket = start()
        with self._lock:
            self._in_flight += [(ticket, *pair) for pair in contents]
        return ticket


def _contents(region: Region) -> bytes:
    assert region.buffer.host is not None
    return region.buffer.host[region.offset :][: region.size].tobytes()


def _name(command: Dispatch | Copy) -> str:
    return "a copy" if isinstance(command, Copy) else f"kernel {command.program.kernel.name}"
