"""Commands whose sizes and addresses are left open, and the block that a call gives them in.

Open commands have a `Number` where a call supplies an int, and a `placeholder` where it supplies a
buffer. A kernel's entry in the block holds its addresses, its scalars and its count of groups.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Place, Region

T = TypeVar("T", bound=float)


class Number(int):
    """Stands for the item at this position in a call's list."""

    __slots__ = ()


def supplied(x: T, numbers: Sequence[int]) -> T | int:
    return numbers[x] if isinstance(x, Number) else x


def placeholder(position: int, place: Place) -> Buffer:
    return Buffer(0, place, Number(position), None)


def bound(
    levels: Iterable[Level], numbers: Sequence[int], buffers: Sequence[Buffer]
) -> list[Level]:
    """The commands of one call."""

    def region(x: Region) -> Region:
        buffer = buffers[x.buffer.handle] if type(x.buffer.handle) is Number else x.buffer
        return Region(buffer, x.offset, supplied(x.size, numbers), x.tensor, x.version)

    def command(x: Dispatch | Copy) -> Dispatch | Copy:
        if isinstance(x, Copy):
            return Copy(region(x.source), region(x.target), x.offset)
        scalars = [supplied(y, numbers) for y in x.scalars]
        return Dispatch(x.program, [*map(region, x.regions)], scalars, supplied(x.groups, numbers))

    return [[*map(command, level)] for level in levels]


def at_capacity(dispatch: Dispatch, capacities: Sequence[int]) -> Dispatch:
    """With the largest grid that a call may need. The spare groups leave at once."""
    return dispatch._replace(groups=max(1, supplied(dispatch.groups, capacities)))


class ParameterBlock:
    """Its bytes take the same few calls of NumPy to fill, however many kernels there are."""

    def __init__(self) -> None:
        self._fixed = bytearray()
        self._numbers: list[tuple[int, int]] = []
        self._addresses: list[tuple[int, int, int]] = []

    def __len__(self) -> int:
        return len(self._fixed)

    def align(self, unit: int) -> int:
        self._fixed += bytes(-len(self) % unit)
        return len(self)

    def add_scalars(self, codes: str, scalars: Iterable[float]) -> None:
        """`codes` gives their types, as for `struct`."""
        for code, scalar in zip(codes, scalars, strict=True):
            if type(scalar) is Number:
                self._numbers.append((len(self) // 4, scalar))
            self._fixed += struct.pack(code, scalar)

    def add_entry(self, dispatch: Dispatch) -> int:
        """For a back end that has addresses. Returns where the entry starts."""
        start = self.align(8)
        for buffer, offset, *_ in dispatch.regions:
            if is_open := type(buffer.handle) is Number:
                self._addresses.append((len(self) // 8, buffer.handle, offset))
            self._fixed += struct.pack("Q", 0 if is_open else buffer.handle.address + offset)
        codes = dispatch.program.kernel.scalar_format + "I"
        self.add_scalars(codes, [*dispatch.scalars, dispatch.groups])
        return start

    def finish(self) -> None:
        self.align(8)
        self._words, self._sources = np.array(self._numbers, np.intp).reshape(-1, 2).T.copy()
        self._places, self._bases, offsets = (
            np.array(self._addresses, np.intp).reshape(-1, 3).T.copy()
        )
        self._offsets = offsets.astype(np.uint64)

    def filled(self, numbers: Sequence[int], buffers: Sequence[Buffer] = ()) -> NDArray:
        block = np.frombuffer(self._fixed.copy(), np.uint64)
        if self._addresses:
            bases = np.array([buffer.handle.address for buffer in buffers], np.uint64)
            block[self._places] = bases[self._bases] + self._offsets
        if self._numbers:
            block.view(np.uint32)[self._words] = np.array(numbers)[self._sources]
        return block.view(np.uint8)
