"""What the tile-level matmuls share. `registers` and `subgroups` each have one.

A workgroup stages K-tiles of its two operands in `SharedTile`s, and multiplies them
into a `Sum`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from pumice.core.dtypes import UINT32, DType
from pumice.ir.types import VECTOR_BYTES, VectorType
from pumice.lang.frontend.decorators import function, inner
from pumice.lang.memory import ScratchArray, local, pack, unpack
from pumice.lang.threads import thread_index
from pumice.lang.tracing import builder
from pumice.lang.value import IrValue, Position

Fetch = Callable[[Position, Position], list[IrValue]]
"""Reads a vector at (line of the K-tile, vector along that line)."""
Drain = Callable[[Position, Position, list[IrValue]], None]
"""Takes a vector of sums at (row of the tile, vector along that row)."""

_FILLING_WORK = 128  # the multiply-adds whose registers a vector takes, with its address


class Method(Enum):
    REGISTERS = "registers"
    FP16 = "float16 matrices"
    BF16X3 = "bfloat16 matrices"
    """Each float32 is the sum of two limbs, and three products of limbs stand for one."""
    INT8 = "int8 matrices"


@dataclass(frozen=True)
class Tiling:
    """A workgroup's tile of the result, and the part that each thread or subgroup sums."""

    method: Method
    rows: int
    columns: int
    k_size: int
    threads: int
    part_rows: int
    part_columns: int
    stages: int = 0
    """On warpgroups, the K-tiles that a shared tile holds at once."""
    packing: int = 1


@dataclass(frozen=True)
class KTile:
    """`extent` rows or columns of an operand, by `k_size`."""

    extent: int
    k_size: int
    k_major: bool
    """Whether its lines run along K."""
    packing: int = 1
    """On registers, the neighbours along K in each shared word: 2 float16, 4 int8, or 1."""

    @property
    def lines(self) -> int:
        return self.extent if self.k_major else self.k_size

    @property
    def length(self) -> int:
        return self.k_size if self.k_major else self.extent


class Operand:
    """A K-tile where a `Sum` can multiply it: in shared memory, or in a subgroup's registers."""


class SharedTile(Operand):
    """K-tiles of one operand on their way through shared memory.

    `fetch` reads a K-tile into registers while the last is still being multiplied, and `commit`
    stores it. Nothing looks at the bits before that, so nothing waits for the reads.
    """

    together = 1
    """The neighbouring lines of which one thread takes a vector each."""

    def __init__(self, k_tile: KTile, dtype: DType, width: int) -> None:
        self.k_tile, self.dtype, self.width = k_tile, dtype, width
        self.per_line, self._vectors = (
            k_tile.length // width,
            k_tile.extent * k_tile.k_size // width,
        )
        self._run = VectorType(dtype, min(width, VECTOR_BYTES // dtype.itemsize))
        self._words = VectorType(UINT32, self._run.width * dtype.itemsize // 4)
        self._runs = width // self._run.width
        turns = -(-self._vectors // (builder().threads * self.together))
        self._held = local(self._words, turns * self.together * self._runs)

    def put(self, line: Position, vector: Position, lanes: list[IrValue]) -> None:
        raise NotImplementedError

    @function
    def _each(self, action: Callable[[int, IrValue, IrValue], None]) -> None:
        threads, count = builder().threads, self._vectors // self.together
        for turn, first in enumerate(range(0, count, threads)):
            # Where lines divide the threads, drivers see a constant step from turn to turn.
            line, rest = divmod(first, self.per_line)
            index = thread_index() + rest
            if first + threads <= count or thread_index() < count - first:
                down, vector = index // self.per_line + line, index % self.per_line
                action(turn * self.together, down * self.together, vector)

    def fetch(self, read: Fetch) -> None:
        def hold(first: int, line: IrValue, vector: IrValue) -> None:
            for k in range(self.together):
                lanes = [lane.cast(self.dtype) for lane in read(line + k, vector)]
                for i in range(self._runs):
                    run = pack(lanes[i * self._run.width :][: self._run.width])
                    self._held[(first + k) * self._runs + i] = run.bitcast(self._words)

        self._each(hold)

    def _lanes(self, number: int) -> list[IrValue]:
        runs = (self._held[number * self._runs + i].bitcast(self._run) for i in range(self._runs))
        return [lane for run in runs for lane in unpack(run)]

    def store(self, line: IrValue, vector: IrValue, lines: list[list[IrValue]]) -> None:
        """A vector of each of the lines that go together."""
        self.put(line, vector, *lines)

    def commit(self) -> None:
        def store(first: int, line: IrValue, vector: IrValue) -> None:
            self.store(line, vector, [self._lanes(first + k) for k in range(self.together)])

        self._each(store)

    @function
    def fill(self, read: Fetch) -> None:
        """As `fetch` and then `commit`, without registers for a whole K-tile."""
        threads, count = builder().threads, self._vectors // self.together
        for turn in inner(-(-count // threads), _FILLING_WORK):
            index = turn * threads + thread_index()
            if count % threads == 0 or index < count:
                line, vector = index // self.per_line * self.together, index % self.per_line
                lines = [read(line + k, vector) for k in range(self.together)]
                self.store(line, vector, [[x.cast(self.dtype) for x in run] for run in lines])


class Sum(Protocol):
    def clear(self) -> None: ...

    def add(self, left: Operand, right: Operand) -> None: ...

    def drain(self, write: Drain, width: int, prefetch: Fetch | None = None) -> None:
        """Its vectors are `width` wide if it can choose.

        It may call `prefetch` for several places before it writes any, so that their reads overlap.
        """


def fill_with_zeros(array: ScratchArray) -> None:
    array.assign([IrValue(builder().constant(0, array.element))] * array.length)
