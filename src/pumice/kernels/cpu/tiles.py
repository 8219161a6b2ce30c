"""Multiplies blocks of matrices on a CPU, a tile of registers at a time.

A tile has a few rows of a few vectors. Each step along K loads those vectors of the right operand,
and multiplies them by one number for each row. For int8, a step takes words of four.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.blocks import ONES
from pumice.core.dtypes import INT8, INT32, UINT8, UINT32, DType
from pumice.core.features import Features, Processor
from pumice.ir.kernel import Bytes
from pumice.kernels.cpu.lines import Lines, cost, lines_of
from pumice.kernels.cpu.walks import At, Interval, Walk, few, transposed
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.mma.registers import dot
from pumice.lang.value import IrValue, Position

Reader = Callable[[Position, Position], IrValue]
"""It takes a row or a vector of a tile, and a step."""

_SLOWDOWNS = {4: 1.0, 3: 1.01, 2: 1.05, 1: 1.3}  # narrow tiles load more for each product
_MOST_ROWS = 12
_TURNING = 4  # about the clocks that a vector takes in a transpose


class Tile(NamedTuple):
    rows: int
    vectors: int

    def __str__(self) -> str:
        return f"{self.rows} rows of {self.vectors} vectors"


def _registers(processor: Processor, dtype: DType) -> tuple[int, int]:
    """Those for sums and the right operand, and how many of them a vector of that takes."""
    is_widened = dtype == INT8 and not (processor.unsigned_dots or "dotprod" in processor.flags)
    count = processor.registers // max(dtype.itemsize // 4, 1)
    return (count - 3, 2) if is_widened else (count - 1, 1)


def tile_for(device: Features, dtype: DType, *widths: Term) -> Tile:
    """For results with so many columns. `dtype` is that of the operands."""
    assert device.processor
    room, each = _registers(device.processor, dtype)
    counts = [-(-x // device.lanes) for x in widths if isinstance(x, int)]
    tiles = [Tile(min(room // n - each, _MOST_ROWS), n) for n in _SLOWDOWNS]
    tiles = [x for x in tiles if x.rows >= x.vectors]

    def clocks(tile: Tile) -> float:
        return (sum(n + -n % tile.vectors for n in counts) or 1) * _SLOWDOWNS[tile.vectors]

    return min(tiles, key=clocks)


def adds_offset(dtype: DType) -> bool:
    """Whether the left operand's bytes are 128 more than they should be."""
    processor = pl.features().processor
    return dtype == INT8 and processor is not None and processor.unsigned_dots


def _step(sums: pl.ScratchArray, tile: Tile, left: Reader, right: Reader, k: Position) -> None:
    vectors = [right(j, k) for j in range(tile.vectors)]
    how = Bytes.UNSIGNED if adds_offset(INT8) else Bytes.SIGNED
    for i in range(tile.rows):
        number = left(i, k)
        for at, vector in enumerate(vectors, i * tile.vectors):
            is_words = number.dtype == UINT32
            sums[at] = (
                dot(number, vector, sums[at], how) if is_words else pl.fma(number, vector, sums[at])
            )


@pl.function
def multiply(
    tile: Tile, left: Reader, right: Reader, steps: Position, start: Sequence[IrValue]
) -> list[IrValue]:
    """The sums of each row in turn, which begin as `start`."""
    sums = pl.local(start[0].dtype, len(start))
    sums.assign(start)
    for k in rolled(0, steps):
        _step(sums, tile, left, right, k)
    return sums.lanes(0, len(start))


def offsets(tile: Tile, right: Reader, steps: Position) -> list[IrValue]:
    """For each vector, what the left operand's offset adds to its sums."""
    start = [pl.constant(0, INT32)] * tile.vectors
    return multiply(tile._replace(rows=1), lambda *_: pl.index(128 * ONES), right, steps, start)


@pl.function
def by_heights(
    tile: Tile, extent: Term, count: IrValue, work: Callable[[Position, Tile], None]
) -> None:
    """Give `work` the first row and the shape of tiles that make up `count` rows.

    Those are a whole tile's, or the last of `extent`.
    """
    if isinstance(extent, int) and (extent < tile.rows or extent % tile.rows == 0):
        work(0, tile._replace(rows=min(extent, tile.rows)))
    elif count == tile.rows:
        work(0, tile)
    elif isinstance(extent, int):
        work(0, tile._replace(rows=extent % tile.rows))
    else:
        half = tile.rows // 2
        for first in rolled(0, count - count % half, half):
            work(first, tile._replace(rows=half))
        for first in rolled(count - count % half, count):
            work(first, tile._replace(rows=1))


class Block:
    """A part of an operand, in the thread's own memory. Its product keeps one axis, and sums one.

    Vectors are stored whole, with zeros in the lanes outside the part. So each line has some slack.
    """

    def __init__(
        self,
        walk: Walk,
        root: int,
        axes: tuple[int, int],
        capacity: tuple[int, int],
        dtype: DType,
        *,
        is_left: bool,
    ) -> None:
        """`axes` and `capacity` are the kept, then the summed. `dtype` is that of its numbers."""
        self._walk, self._root, self._axes, self._is_left = walk, root, axes, is_left
        self._depth, width, formula = 4 if dtype == INT8 else 1, walk.width, walk.formula
        self._offset = is_left and adds_offset(dtype)
        self._lines = [lines_of(formula, axis, [root]) for axis in axes]
        if not is_left:
            self._lines[1] = Lines(axes[1], 1, formula.extents[axes[1]])
        kept, summed = (cost(formula, x, [root], width) for x in self._lines)
        self._is_along_k = summed + (0 if is_left else _TURNING / width) <= kept
        self._is_k_major = is_left and self._is_along_k
        lines, length = (x + -x % (width * self._depth) for x in capacity)
        length //= self._depth
        lines, length = (lines, length) if self._is_k_major else (length, lines)
        self._pitch = length + width
        count, is_bytes = width + lines * self._pitch, self._depth > 1
        if is_bytes and self._is_k_major:
            self._memory = pl.shared(INT8, 4 * count)
            self._steps = pl.ScratchArray(self._memory.memory, UINT32, count)
        else:
            self._memory = self._steps = pl.shared(UINT32 if is_bytes else dtype, count)

    def read(self, kept: Position, step: Position) -> IrValue:
        """Both count from the part's start."""
        line, along = (kept, step) if self._is_k_major else (step, kept)
        return self._steps[line * self._pitch + along + self._walk.width]

    def fill(self, position: Sequence[At | Term], kept: Interval, summed: Interval) -> None:
        """`position` gives the other axes. A right operand's intervals start at whole vectors."""
        fill = (
            self._along_k
            if self._is_k_major
            else self._turned
            if self._is_along_k
            else self._across_k
        )
        fill(position, kept, summed)

    def _element(self, position: Sequence[At | Term], *own: At | Term) -> IrValue:
        given = dict(enumerate(position)) | dict(zip(self._axes, own, strict=True))
        return self._walk.point([*given.values()]).value_or(self._root, 0)

    def _word(self, position: Sequence[At | Term], kept: At | Term, step: Term) -> IrValue:
        places = (
            self._walk.checked(step * self._depth + i, self._extents[1]) for i in range(self._depth)
        )
        values = [self._element(position, kept, at) for at in places]
        if self._depth == 1:
            return values[0]
        word = reduce(or_, (x.cast(UINT8).cast(UINT32) << 8 * i for i, x in enumerate(values)))
        return word ^ 128 * ONES if self._offset else word

    @property
    def _extents(self) -> list[Term]:
        return [self._walk.formula.extents[axis] for axis in self._axes]

    @pl.function
    def _along_k(self, position: Sequence[At | Term], kept: Interval, summed: Interval) -> None:
        walk = self._walk
        for line in rolled(kept.first, kept.stop):
            own = walk.index(line, self._extents[0])
            start = ((line - kept.first) * self._pitch + walk.width) * self._depth - summed.first

            def keep(at: At, _: int, own: Term = own, start: Position = start) -> None:
                x = self._element(position, own, at)
                self._memory[start + walk.value(at)] = x ^ -128 if self._offset else x

            walk.each(self._lines[1], summed, keep, _evenly(self._lines[1], summed, walk.width))

    @pl.function
    def _across_k(self, position: Sequence[At | Term], kept: Interval, summed: Interval) -> None:
        walk, depth = self._walk, self._depth
        for step in rolled(summed.first // depth, (summed.stop + (depth - 1)) // depth):
            own = walk.index(step, ceil_divide(self._extents[1], depth))
            start = (step - summed.first // depth) * self._pitch + walk.width - kept.first

            def keep(at: At, _: int, own: Term = own, start: Position = start) -> None:
                self._memory[start + walk.value(at)] = self._word(position, at, own)

            walk.each(self._lines[0], kept, keep)

    @pl.function
    def _turned(self, position: Sequence[At | Term], kept: Interval, summed: Interval) -> None:
        walk, width, side = self._walk, self._walk.width, self._walk.width * self._depth
        for x in rolled(kept.first // width, (kept.stop + (width - 1)) // width):
            first = walk.index(x, ceil_divide(self._extents[0], width)) * width
            lines = [walk.checked(first + i, self._extents[0]) for i in pl.static(range(width))]
            for y in rolled(summed.first // side, (summed.stop + (side - 1)) // side):
                steps = walk.index(y, ceil_divide(self._extents[1], side)) * width + walk.lane
                start = (y * width - summed.first // self._depth) * self._pitch
                start += (x + 1) * width - kept.first + pl.thread_index()
                for i, vector in enumerate(
                    transposed([self._word(position, at, steps) for at in lines])
                ):
                    self._memory[start + i * self._pitch] = vector


def _evenly(lines: Lines, span: Interval, width: int) -> int:
    """How many vectors a turn may store, so that none begins past the end of `span`."""
    is_whole = isinstance(lines.length, int) and algebra.is_multiple(span.unit, lines.length)
    counts = range(few(lines, width), 0, -1)
    fitting = (
        n
        for n in counts
        if all(algebra.is_multiple(x, n * width) for x in (span.unit, lines.length))
    )
    return few(lines, width) if is_whole else next(fitting, 1)
