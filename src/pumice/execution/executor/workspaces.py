"""The memory that one call at a time works in, and what was recorded over it."""

import os
import weakref
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from pumice.compiler.plan.arena import LEAST_ZERO_COPY, RESULTS, Block
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Schedule
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.execution.executor.segments import BoundSegment
from pumice.graph.value import Value
from pumice.runtime.device import Buffer, Device, Place, Recording

Key = tuple[BoundSegment, Hashable, Hashable]
"""A shape, the inputs that are on the device, and the outputs that stay there."""

_MOST_REPLAYS = 512
_MOST_PLANS = 128  # a replay keeps its plan alive, with the constants of that
_MOST_LEVELS = 100_000  # of all replays, at a few kilobytes each
_MOST_ZERO_COPY_BLOCKS = 3
_MOST_SPARE = 4  # results keep no more than this many times their own size alive


@dataclass(frozen=True)
class Replay:
    """A schedule over one workspace, with views of the host memory that it reads and writes."""

    schedule: Schedule
    inputs: dict[int, NDArray]
    outputs: dict[int, NDArray]
    """By their tensors."""
    flags: list[tuple[Value, NDArray]]
    shapes: list[tuple[int, ...]]
    """Those of the outputs."""
    uploaded: int
    downloaded: int
    recordings: dict[Hashable, Recording] = field(default_factory=dict)
    """By where the tensors lie that outlive the call. Those places soon repeat."""


@dataclass(eq=False)
class _ZeroCopyBlock:
    """Memory in which the caller gets results with no copy. It serves again once they are gone."""

    buffer: Buffer
    given: weakref.ref[NDArray] | None = None

    @property
    def is_free(self) -> bool:
        return self.given is None or self.given() is None


_zero_copy_blocks: weakref.WeakSet[_ZeroCopyBlock] = weakref.WeakSet()
"""Those that may serve again. After a fork, a write can part a page from what the device sees."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_zero_copy_blocks.clear)


class Workspace:
    def __init__(self, device: Device) -> None:
        self._device, self._zero_copy_blocks = device, list[_ZeroCopyBlock]()
        self._can_share = True
        self.blocks: dict[Block, Buffer] = {}
        self._replays: OrderedDict[Key, Replay] = OrderedDict()
        self._plans, self._levels = Counter[Plan](), 0
        """Those of the replays."""
        self._seen: weakref.WeakSet[BoundSegment] = weakref.WeakSet()

    def find(self, key: Key) -> Replay | None:
        if (replay := self._replays.get(key)) is None:
            return None
        if replay.schedule.is_outdated:
            self._forget(key)
            return None
        self._replays.move_to_end(key)
        return replay

    def _last(self, key: Key) -> Key | None:
        """The one used last for the same work, at another shape."""
        others = (x for x in reversed(self._replays) if x[0].segment is key[0].segment)
        return next((other for other in others if other[1:] == key[1:]), None)

    def latest(self, key: Key) -> Schedule | None:
        return self._replays[last].schedule if (last := self._last(key)) else None

    def add(self, key: Key, replay: Replay) -> bool:
        """Returns whether its shape is new. One that came only once makes way for the next."""
        replays = self._replays
        if (last := self._last(key)) and not replays[last].recordings:
            self._forget(last)
        replays[key] = replay
        self._plans[replay.schedule.plan] += 1
        self._levels += len(replay.schedule.levels)
        while len(replays) > 1 and (
            len(replays) > _MOST_REPLAYS
            or len(self._plans) > _MOST_PLANS
            or self._levels > _MOST_LEVELS
        ):
            self._forget(next(iter(replays)))
        is_new = key[0] not in self._seen
        self._seen.add(key[0])
        return is_new

    def _forget(self, key: Key) -> None:
        schedule = self._replays.pop(key).schedule
        self._levels -= len(schedule.levels)
        self._plans -= Counter([schedule.plan])

    def reserve(self, needs: dict[Block, int]) -> None:
        device = self._device
        for block, size in needs.items():
            held = self.blocks[block].size if block in self.blocks else 0
            if size > held:
                self._replays.clear()
                self._plans, self._levels = Counter(), 0
                self.blocks.pop(block, None)
                place = Place.HOST if block == RESULTS else block[0]
                # Growing by half at least, sizes that creep up do not record everything each time.
                padded = max(size, min(held * 3 // 2, device.features.max_allocation))
                try:
                    self.blocks[block] = device.allocate(padded, place)
                except OutOfMemoryError:
                    self.blocks[block] = device.allocate(size, place)

    def zero_copy_output(self, replay: Replay) -> tuple[Buffer, NDArray] | None:
        """A replacement for the block of results, and its bytes, which the caller may keep.

        There is none for a caller who keeps them all: copying is cheaper than new memory.
        """
        size = self.blocks[RESULTS].size if RESULTS in replay.schedule.arena.blocks else 0
        if not size or replay.downloaded < max(LEAST_ZERO_COPY, size // _MOST_SPARE):
            return None
        self._zero_copy_blocks = [
            x for x in self._zero_copy_blocks if x in _zero_copy_blocks and x.buffer.size >= size
        ]
        shared = next((shared for shared in self._zero_copy_blocks if shared.is_free), None)
        if shared is None:
            buffer = (
                self._can_share
                and len(self._zero_copy_blocks) < _MOST_ZERO_COPY_BLOCKS
                and self._device.share(size)
            )
            self._can_share &= buffer is not None
            if not buffer:
                return None
            self._zero_copy_blocks.append(shared := _ZeroCopyBlock(buffer))
            _zero_copy_blocks.add(shared)
        assert shared.buffer.host is not None
        whole = np.frombuffer(shared.buffer.host.data, np.uint8)  # the base of every view of it
        shared.given = weakref.ref(whole)
        return shared.buffer.borrowed(), whole
