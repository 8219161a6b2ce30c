"""Chooses which partition of a graph each device takes, for the least time within their memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pumice.core.features import Features
from pumice.execution.executor.estimates import LinearOrder
from pumice.graph.loops import Pick
from pumice.graph.value import Value

_CPU_RATE = 3e10  # multiply-adds a second. Only the order of the devices matters much.
_SHARE_OF_PEAK = 0.5
_BUS, _HANDOVER = 5e9, 2e-4  # bytes a second, through the host; seconds for each stage
_CUTS = 32  # the best one is tried in each of this many parts of the work, and of the weights
_MOST_SHUFFLED = 4  # more devices are tried only in the order of their speed


class Offer(NamedTuple):
    """What a device has."""

    rate: float
    room: float


class Partition(NamedTuple):
    device: int
    start: int
    stop: int
    nbytes: float
    """What it is thought to need."""


def rate(features: Features | None) -> float:
    return _SHARE_OF_PEAK * features.performance.rate() if features else _CPU_RATE


class Placer:
    def __init__(self, row: LinearOrder) -> None:
        self._row = row
        constants = [row.constants([member]) for member in row.members]
        self._cuts = cuts = _best_cuts(row, [sum(x.values()) for x in constants])
        spans = list(itertools.pairwise(cuts))
        self._constants = [{k: n for x in constants[a:b] for k, n in x.items()} for a, b in spans]
        self._peaks = [row.working[a:b].max(initial=0) for a, b in spans]
        self._before = np.concatenate([[0], np.cumsum(row.work)])
        self._unbound = [
            np.concatenate([[0], np.cumsum(row.work * (row.earliest >= cut))]) for cut in cuts
        ]
        """From each cut on, the running work that needs nothing from before it."""

    def place(self, offers: Sequence[Offer], share: float) -> list[Partition] | None:
        """`share` is how much of the memory of unfused work to count. None if nothing fits."""
        last, fastest = (
            len(self._cuts) - 1,
            sorted(range(len(offers)), key=lambda i: -offers[i].rate),
        )
        best: dict[tuple[int, frozenset[int]], tuple[float, list[Partition]]] = {}
        best[0, frozenset()] = 0, []
        for first in range(last):
            reached = [(used, *way) for (at, used), way in best.items() if at == first]
            for end, nbytes in self._partitions(first, share) if reached else ():
                for (used, seconds, way), device in itertools.product(reached, fastest):
                    offer, rank = offers[device], fastest.index(device)
                    is_in_turn = len(offers) <= _MOST_SHUFFLED or used.isdisjoint(fastest[rank:])
                    if device in used or nbytes > offer.room or not is_in_turn:
                        continue
                    total = self._finish(first, end, offer, seconds)
                    key = (
                        end,
                        used | {device} if len(offers) <= _MOST_SHUFFLED else frozenset([device]),
                    )
                    if total < best.get(key, (math.inf,))[0]:
                        partition = Partition(device, self._cuts[first], self._cuts[end], nbytes)
                        best[key] = total, [*way, partition]
        ways = [way for (at, _), way in best.items() if at == last]
        return min(ways, key=lambda way: way[0])[1] if ways else None

    def _partitions(self, first: int, share: float) -> Iterator[tuple[int, float]]:
        constants, weights, peak = set[Value](), 0, 0.0
        for span in range(first, len(self._peaks)):
            weights += sum(n for x, n in self._constants[span].items() if x not in constants)
            constants.update(self._constants[span])
            peak = max(peak, self._peaks[span])
            yield span + 1, weights + share * peak

    def _finish(self, first: int, end: int, offer: Offer, seconds: float) -> float:
        """When a partition is done, if those before it are after `seconds`."""
        start, stop = self._cuts[first], self._cuts[end]
        work, unbound = self._before[stop] - self._before[start], self._unbound[first][stop]
        moving = _HANDOVER + self._row.crossing[start] / _BUS
        return float(max(seconds, unbound / offer.rate) + moving + (work - unbound) / offer.rate)


def _best_cuts(row: LinearOrder, weights: Sequence[int]) -> list[int]:
    """Of cuts that are as good, the last: what fuses into a matmul then stays with it."""
    count = len(row.members)
    cuts = {0, count}
    allowed = [i for i in range(1, count) if not isinstance(row.members[i].primitive, Pick)]
    for amounts in (row.work, weights):
        passed = np.cumsum(amounts)
        parts = (passed * _CUTS // max(passed[-1], 1)).tolist()
        for _, near in itertools.groupby(allowed, lambda i: parts[i - 1]):  # noqa: B023
            cuts.add(min(near, key=lambda i: (row.crossing[i], -i)))
    return sorted(cuts)
