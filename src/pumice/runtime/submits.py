"""What back ends share in running commands: short submits, and timing by the host's clock."""

import math
import timeit
from collections.abc import Sequence
from itertools import chain

from pumice.core import stopping
from pumice.core.performance import Performance
from pumice.runtime.device import Copy, Device, Dispatch, Level, Recording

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


class Parts:
    """A recording in several submits, between which Ctrl-C takes effect."""

    def __init__(self, submits: Sequence[Recording]) -> None:
        self._submits = submits

    def run(self) -> None:
        for submit in self._submits:
            stopping.poll()
            submit.run()


class HostStopwatch:
    """A command's time is what repeating it adds to a submit."""

    def __init__(self, device: Device, commands: Sequence[Dispatch | Copy]) -> None:
        self._pairs = [[device.record([[x]] * n) for n in (1, 1 + _REPEATS)] for x in commands]

    def times(self) -> list[float]:
        seconds = ([timeit.timeit(x.run, number=1) for x in pair] for pair in self._pairs)
        return [max(often - once, 0) / _REPEATS for once, often in seconds]
