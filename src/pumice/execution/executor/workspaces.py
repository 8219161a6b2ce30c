"""The memory that one call at a time works in."""

import itertools
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pumice.compiler.plan.arena import LEAST_ZERO_COPY, Block
from pumice.compiler.plan.schedule import Schedule
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.runtime.budgets import Budget
from pumice.runtime.device import Buffer, Device
from pumice.runtime.outcomes import Outcome

_MOST_STAGINGS, _MOST_STAGED = 4, 64 << 20  # for calls in flight, and their bytes
_MOST_ZERO_COPY_BLOCKS = 3
_MOST_SPARE = 4  # results keep no more than this many times their own size alive


_serials = itertools.count(1)


class Blocks(dict[Block, Buffer]):
    serial = 0
    """It is another once they have changed, and differs from that of any others with memory."""

    def reserve(self, device: Device, needs: Mapping[Block, int]) -> dict[Block, Buffer]:
        for block, size in needs.items():
            if size > (held := self[block].size if block in self else 0):
                self.serial = next(_serials)
                self.pop(block, None)
                # Growing by half at least, sizes that creep up do not move it each time.
                padded = max(size, min(held * 3 // 2, device.features.max_allocation))
                try:
                    self[block] = device.allocate(padded, block[0])
                except OutOfMemoryError:
                    self[block] = device.allocate(size, block[0])
        return {block: self[block] for block in needs}


@dataclass(eq=False)
class Staging:
    """The host's memory for one call's inputs, flags and results."""

    blocks: Blocks = field(default_factory=Blocks)
    ticket: int | None = 0
    """That of its last call. It is None if that was interrupted before it had one."""
    outcome: Outcome | None = None
    """It has yet to read the flags."""

    @property
    def nbytes(self) -> int:
        return sum(buffer.size for buffer in self.blocks.values())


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
        self.blocks = Blocks()
        """Those on the device. Its work is in order, so they serve the next call at once."""
        self.stagings, self._unused = [Staging()], Staging()

    def staging(self, schedule: Schedule) -> Staging:
        """One that no call in flight uses. The first, if that is so."""
        if not schedule.stages:
            return self._unused
        timeline, first = self._device.timeline, self.stagings[0]
        if first.outcome is None and first.ticket is not None and timeline.has_passed(first.ticket):
            return first
        timeline.poll()
        tickets = {x: timeline.submitted if x.ticket is None else x.ticket for x in self.stagings}
        oldest = min(tickets, key=lambda x: 0 if timeline.has_passed(tickets[x]) else tickets[x])
        if not timeline.has_passed(tickets[oldest]):
            is_full = len(tickets) == _MOST_STAGINGS or first.nbytes * _MOST_STAGINGS > _MOST_STAGED
            if not (is_full or isinstance(self._device, Budget)):
                self.stagings.append(staging := Staging())
                return staging
            timeline.wait(tickets[oldest])
        if oldest.outcome:
            oldest.outcome.wait()
        oldest.outcome = None
        return oldest

    def zero_copy_output(self, size: int, used: int) -> tuple[Buffer, NDArray] | None:
        """A replacement for the block of results, and its bytes, which the caller may keep.

        There is none for a caller who keeps them all: copying is cheaper than new memory.
        """
        if used < max(LEAST_ZERO_COPY, size // _MOST_SPARE):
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
