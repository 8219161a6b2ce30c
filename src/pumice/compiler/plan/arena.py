"""Places a schedule's tensors in blocks of memory."""

from collections.abc import Sequence

from pumice.core.ranges import Ranges, aligned
from pumice.runtime.device import Place

Block = tuple[Place, int]
RESULTS: Block = (Place.HOST, -1)
"""The block of the large outputs. The caller may get it as it is, so it holds nothing else."""

_BLOCK_BYTES = 1 << 30
LEAST_ZERO_COPY, _MOST_ZERO_COPY = 512 << 10, 256 << 20  # the bytes of one result there, and of all


class Arena:
    """Lays tensors out in blocks, since a driver caps the size of one allocation."""

    def __init__(self, lengths: Sequence[int], largest: int) -> None:
        self._lengths, self._largest = lengths, min(largest, _BLOCK_BYTES)
        self._ranges: dict[Block, Ranges] = {}
        self.spots: dict[int, tuple[Block, int]] = {}
        self.blocks: dict[Block, int] = {}
        """The bytes that each block needs."""

    def place(self, tensor: int, place: Place) -> None:
        length, number = aligned(self._lengths[tensor]), 0
        while True:
            block = (place, number)
            if block not in self._ranges:
                self._ranges[block] = Ranges(max(self._largest, length))
            if (offset := self._ranges[block].take(length)) is not None:
                break
            number += 1
        self.spots[tensor] = block, offset
        self.blocks[block] = max(self.blocks.get(block, 0), offset + length)

    def place_result(self, tensor: int) -> None:
        length, offset = self._lengths[tensor], self.blocks.get(RESULTS, 0)
        if LEAST_ZERO_COPY <= length <= _MOST_ZERO_COPY - offset:
            self.spots[tensor], self.blocks[RESULTS] = (RESULTS, offset), offset + aligned(length)
        else:
            self.place(tensor, Place.HOST)

    def release(self, tensor: int) -> None:
        block, offset = self.spots[tensor]
        self._ranges[block].give_back(offset, self._lengths[tensor])
