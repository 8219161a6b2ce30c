"""Clocks: from host to host, and for kernels alone."""

import statistics
import time
from types import SimpleNamespace

import pumice
from pumice.runtime import background
from pumice.runtime.device import Dispatch


def finished(result):
    """Pumice's calls return once their work is queued, unless the host reads a result."""
    pumice.synchronize()
    return result


def median_seconds(action, budget=0.16, warmups=3):
    deadline = time.perf_counter() + budget / 2  # an idle GPU takes a while to raise its clocks
    while (warmups := warmups - 1) >= 0 or time.perf_counter() < deadline:
        action()
        background.settle()
    times, deadline = [], time.perf_counter() + budget
    while (len(times) < 5 and sum(times) < 1) or time.perf_counter() < deadline:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def timed(action, *arguments):
    """The seconds that one call takes, and its result."""
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def first_and_repeated(session, feed):
    """The seconds of the first call at some length and of later ones, and the first's result."""
    first, (result,) = timed(session.run, None, feed)
    return first, median_seconds(lambda: session.run(None, feed), 0, 0), result


def cuda_seconds(action, repeats=10, budget=0.16):
    """For kernels alone: they are queued back to back, and waited for once."""
    import torch

    def repeat():
        for _ in range(repeats):
            action()
        torch.cuda.synchronize()

    return median_seconds(repeat, budget, warmups=1) / repeats


class Stopwatch:
    """A device that remembers what it ran last, to replay the kernels without the copies.

    Inputs and results that stayed on the device must still be alive then.
    """

    def __init__(self, device):
        self._device, self.levels = device, []

    def __getattr__(self, name):
        return getattr(self._device, name)

    def pin(self, array):
        """Never: a pinned input is freed when its call ends, and the replay would still read it."""

    def record(self, levels):
        recording = self._device.record(levels)
        kernels = (
            [command for command in level if isinstance(command, Dispatch)] for level in levels
        )
        kernels = [level for level in kernels if level]

        def submit():
            self.levels = kernels or self.levels
            return recording.submit()

        return SimpleNamespace(submit=submit)

    def seconds(self, levels=None, repeats=10, budget=0.16):
        recording = self._device.record((levels or self.levels) * repeats)
        return median_seconds(lambda: finished(recording.submit()), budget, warmups=1) / repeats
