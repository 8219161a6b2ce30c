"""Clocks: from host to host, and for kernels alone."""

import statistics
import time

import numpy as np

from pumice.runtime.device import Dispatch


def median_seconds(action, budget=0.5, warmups=3):
    deadline = time.perf_counter() + budget / 2  # an idle GPU takes a while to raise its clocks
    while (warmups := warmups - 1) >= 0 or time.perf_counter() < deadline:
        action()
    times, deadline = [], time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def relative_error(result, expected):
    result, expected = (np.asarray(array, np.float64) for array in (result, expected))
    return float(np.linalg.norm(result - expected) / np.linalg.norm(expected))


class Stopwatch:
    """A device that remembers its last recording, to replay the kernels without the copies."""

    def __init__(self, device):
        self._device, self.levels = device, []

    def __getattr__(self, name):
        return getattr(self._device, name)

    def record(self, levels):
        kernels = (
            [command for command in level if isinstance(command, Dispatch)] for level in levels
        )
        self.levels = [level for level in kernels if level]
        return self._device.record(levels)

    def seconds(self, levels=None, repeats=10, budget=0.5):
        recording = self._device.record((levels or self.levels) * repeats)
        return median_seconds(recording.run, budget, warmups=1) / repeats
