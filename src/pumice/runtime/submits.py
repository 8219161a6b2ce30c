"""What back ends share in running commands: short submits, staging, and timing by the host."""

import math
import timeit
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import cast

from pumice.core import stopping
from pumice.core.dtypes import NDArray
from pumice.core.performance import Performance
from pumice.runtime import workers
from pumice.runtime.device import Buffer, Copy, Device, Dispatch, Level, Place, Recording
from pumice.runtime.timeline import Timeline

STAGING_BYTES = 4 << 20  # several of them share one slab
_STREAMED = 32  # levels in one submit
_SUBMIT_SECONDS = 0.05  # at peak rates. A poor kernel on a throttled chip takes twenty times that.
_MOST_COMMANDS = 50_000
_MOST_PARTS = 65535  # each may be a row of a grid
_REPEATS = 8


def short_parts(levels: Sequence[Level], device: Performance) -> Sequence[Sequence[Level]]:
    """A display's driver resets the device when one submit takes about two seconds."""
    most, spent = _SUBMIT_SECONDS, 0.0

    def seconds(command: Dispatch | Copy) -> float:
        if isinstance(command, Dispatch):
            return most / _MOST_COMMANDS + command.seconds
        return most / _MOST_COMMANDS + 2 * command.source.size / device.bandwidth

    if sum(map(seconds, chain.from_iterable(levels))) <= most:
        return [levels]
    parts: list[list[list[Dispatch | Copy]]] = [[]]
    for level in levels:
        parts[-1].append([])
        for command in chain.from_iterable(_cut(whole, most) for whole in level):
            if spent and spent + seconds(command) > most:
                parts[-1] = [level for level in parts[-1] if level]
                parts.append([[]])
                spent = 0
            parts[-1][-1].append(command)
            spent += seconds(command)
    return parts


def _cut(command: Dispatch | Copy, most: float) -> list[Dispatch | Copy]:
    """Groups never wait for one another, so a long kernel can run its grid in parts."""
    if isinstance(command, Copy) or command.seconds <= 2 * most:
        return [command]
    count = min(math.ceil(command.seconds / most), command.groups, _MOST_PARTS)
    share = command._replace(seconds=command.seconds / count)
    return [share._replace(part=(i, count)) for i in range(count)]


def is_short(seconds: float) -> bool:
    """Whether work of so long at peak rates may be one submit."""
    return seconds <= _SUBMIT_SECONDS


def in_turn(timeline: Timeline, submits: Sequence[Recording]) -> Recording:
    return submits[0] if len(submits) == 1 else _Parts(timeline, submits)


class _Parts:
    """A recording in several submits. Each waits for the one before, so Ctrl-C stops the rest."""

    def __init__(self, timeline: Timeline, submits: Sequence[Recording]) -> None:
        self._timeline, (self._first, *self._others) = timeline, submits

    def submit(self) -> int:
        ticket = self._first.submit()
        for part in self._others:
            self._timeline.wait(ticket)
            stopping.poll()
            ticket = part.submit()
        return ticket


def stream(
    device: Device, levels: Iterable[Level], prepare: Callable[[Sequence[Level]], Recording]
) -> int:
    """Submit a few levels at a time, so that the device works while later ones are made."""
    pending, timeline = iter(levels), device.timeline
    ticket = timeline.submitted
    while some := list(islice(pending, _STREAMED)):
        parts = short_parts(some, device.features.performance)
        stopping.poll()
        ticket = in_turn(timeline, [*map(prepare, parts)]).submit()
    return ticket


def run(device: Device, recording: Recording) -> None:
    device.timeline.wait(recording.submit())


def upload_staged(device: Device, data: NDArray, buffer: Buffer) -> None:
    """It waits only where `data` needs more than two staging buffers."""
    tickets: deque[int] = deque()
    for start in range(0, data.size, STAGING_BYTES):
        if len(tickets) == 2:
            device.timeline.wait(tickets.popleft())
        part = data[start : start + STAGING_BYTES]
        staging = device.allocate(part.size, Place.HOST)
        workers.copy(cast(NDArray, staging.host), part)
        tickets.append(device.submit([[Copy(staging.region(), buffer.region(part.size, start))]]))


class HostStopwatch:
    """A command's time is what repeating it adds to a submit."""

    def __init__(self, device: Device, commands: Sequence[Dispatch | Copy]) -> None:
        self._pairs = [
            [partial(run, device, device.record([[x]] * n)) for n in (1, 1 + _REPEATS)]
            for x in commands
        ]

    def times(self) -> list[float]:
        seconds = ([timeit.timeit(x, number=1) for x in pair] for pair in self._pairs)
        return [max(often - once, 0) / _REPEATS for once, often in seconds]
