"""What back ends share in running commands: short submits, and timing by the host's clock."""

import timeit
from collections.abc import Sequence
from itertools import chain

from pumice.runtime.device import Copy, Device, Dispatch, Level, Recording

_WORK_OF_A_SUBMIT = 4 * 10**9  # for each multiprocessor: a fifth of a second on a slow one
_MOST_COMMANDS = 50_000
_MOST_PARTS = 65535  # each may be a row of a grid
_REPEATS = 8


def short_parts(levels: Sequence[Level], multiprocessors: int) -> Sequence[Sequence[Level]]:
    """A display's driver resets the device when one submit takes about two seconds."""
    most, work = _WORK_OF_A_SUBMIT * multiprocessors, 0
    commands = [command for level in levels for command in level]
    total = sum(command.work for command in commands if isinstance(command, Dispatch))
    if total + len(commands) * (most // _MOST_COMMANDS) <= most:
        return [levels]
    parts: list[list[list[Dispatch | Copy]]] = [[]]
    for level in levels:
        parts[-1].append([])
        for command in chain.from_iterable(_cut(whole, most) for whole in level):
            cost = most // _MOST_COMMANDS + (command.work if isinstance(command, Dispatch) else 0)
            if work and work + cost > most:
                parts[-1] = [level for level in parts[-1] if level]
                parts.append([[]])
                work = 0
            parts[-1][-1].append(command)
            work += cost
    return parts


def _cut(command: Dispatch | Copy, most: int) -> list[Dispatch | Copy]:
    """Groups never wait for one another, so a long kernel can run its grid in parts."""
    if isinstance(command, Copy) or command.work <= 2 * most:
        return [command]
    count = min(-(-command.work // most), command.groups, _MOST_PARTS)
    return [command._replace(work=command.work // count, part=(i, count)) for i in range(count)]


class Parts:
    """A recording in several submits, between which Ctrl-C takes effect."""

    def __init__(self, submits: Sequence[Recording]) -> None:
        self._submits = submits

    def run(self) -> None:
        for submit in self._submits:
            submit.run()


class HostStopwatch:
    """A command's time is what repeating it adds to a submit."""

    def __init__(self, device: Device, commands: Sequence[Dispatch | Copy]) -> None:
        self._pairs = [[device.record([[x]] * n) for n in (1, 1 + _REPEATS)] for x in commands]

    def times(self) -> list[float]:
        seconds = ([timeit.timeit(x.run, number=1) for x in pair] for pair in self._pairs)
        return [max(often - once, 0) / _REPEATS for once, often in seconds]
