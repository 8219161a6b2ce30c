"""A GEMM with a fused epilogue. A workgroup takes a block of rows and some panels of columns.

For each chunk of K it copies its rows, which gathers a convolution's patches. Then it takes each
panel through all its tiles of rows, so both stay in the second-level cache. Weights are read in the
strips in which they were packed. Any other right operand is copied too, a panel at a time.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import cast

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import INT8, UINT32, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.cpu.lines import lines_of
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.tiles import (
    Block,
    Reader,
    Tile,
    adds_offset,
    by_heights,
    multiply,
    offsets,
    tile_for,
)
from pumice.kernels.cpu.walks import Interval, Walk, part
from pumice.kernels.formula import Load
from pumice.kernels.matmul.operands import BATCH, COLUMN, ROW, K
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.template import PARTS, KernelPass, Option
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.mma.tiles import Method
from pumice.lang.value import IrValue, Position, earlier

_CHUNK_BYTES = 1536  # of one row along K
_MOST_ROWS, _MOST_COLUMN_BYTES = 144, 2048  # of a workgroup
_SHORT_EPILOGUE = 20  # the steps of a formula that is spelled out for each vector of a row
_COPYING = 0.5  # the rows take about as long to copy as that part of a panel to multiply


@dataclass(frozen=True)
class CpuMatmul(CpuTemplate[MatmulTemplate]):
    @property
    def held(self) -> DType:
        """The dtype of the numbers that it multiplies."""
        return INT8 if self.work.method is Method.INT8 else self.work.dtype

    def tile(self, device: Features) -> Tile:
        return tile_for(device, self.held, self.formula.extents[COLUMN])

    def chunk(self, lanes: int) -> int:
        """Of K. It holds whole lines of the left operand where it can."""
        most, k_size = _CHUNK_BYTES // self.held.itemsize, self.formula.extents[K]
        if not isinstance(k_size, int) or k_size <= most + most // 2:
            return k_size if isinstance(k_size, int) else most
        unit = lanes * (4 if self.held == INT8 else 1)
        line = cast(int, lines_of(self.formula, K, [self.work.left]).length)
        unit = math.lcm(unit, line) if math.lcm(unit, line) <= most else 4 * lanes
        return -(-k_size // (-(-k_size // most) * unit)) * unit

    def counts(self, device: Features) -> tuple[Term, Term]:
        """Its tiles of rows, and its panels."""
        tile, extents = self.tile(device), self.formula.extents
        return ceil_divide(extents[ROW], tile.rows), ceil_divide(
            extents[COLUMN], tile.vectors * device.lanes
        )

    def most(self, device: Features) -> tuple[int, int]:
        """The same for one workgroup."""
        tile = self.tile(device)
        panel = tile.vectors * device.lanes * self.work.dtype.itemsize
        limits = zip(
            (_MOST_ROWS // tile.rows, _MOST_COLUMN_BYTES // panel), self.counts(device), strict=True
        )
        tiles, panels = (min(most, n) if isinstance(n, int) else most for most, n in limits)
        return tiles, panels

    def grid(self, device: Features) -> tuple[Term, Term]:
        down, across = map(ceil_divide, self.counts(device), self.most(device))
        return down, across + PARTS - 1

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        """More parts keep more threads busy, but each copies the rows."""
        terms = self.formula.extents[BATCH], self.counts(device)[1], *self.grid(device)
        batch, panels, down, least = (algebra.evaluate(x, {**sizes, "parts": 1}) for x in terms)
        cores = device.performance.cores

        def turns(across: int) -> float:
            return -(-batch * down * across // cores) * (panels / across + _COPYING)

        across = min(range(least, min(least + cores, panels + 1)), key=turns)
        return [Option(self.tile(device), across - least + 1)]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        batch, rows, columns, k_size = self.formula.extents
        groups, points = batch * algebra.product(self.grid(device)), batch * rows * columns
        return [
            self._launch(
                device,
                groups,
                lambda group: _Workgroup(self, group).run(),
                "",
                points,
                points * k_size,
            )
        ]


def _share(number: IrValue, parts: Position, count: Term, unit: int, extent: Term) -> Interval:
    """Of `count` tiles of `unit`, shared out evenly."""
    each, rest = pl.size(count) // parts, pl.size(count) % parts
    first, stop = (i * each + earlier(i, rest) for i in (number, number + 1))
    return Interval(first * unit, earlier(stop * unit, pl.size(extent)), unit)


class _Workgroup:
    def __init__(self, template: CpuMatmul, group: IrValue) -> None:
        device, self._work, self._extents = pl.features(), template.work, template.formula.extents
        self._walk = walk = Walk(template.formula)
        self._tile, self._chunk = template.tile(device), template.chunk(walk.width)
        self._held, self._panel = template.held, self._tile.vectors * walk.width
        self._depth = 4 if self._held == INT8 else 1
        (down, across), (tiles, panels) = (
            map(pl.size, template.grid(device)),
            template.counts(device),
        )
        self._position = [walk.index(group // across // down, self._extents[BATCH]), 0, 0, 0]
        self._rows = _share(
            group // across % down, down, tiles, self._tile.rows, self._extents[ROW]
        )
        self._columns = _share(group % across, across, panels, self._panel, self._extents[COLUMN])
        tiles, panels = template.most(device)
        self._height, block = tiles * self._tile.rows, partial(Block, walk, dtype=self._held)
        self._left = block(self._work.left, (ROW, K), (self._height, self._chunk), is_left=True)
        self._right = None
        if not self._work.is_packed:
            self._right = block(
                self._work.right, (COLUMN, K), (self._panel, self._chunk), is_left=False
            )
        self._chunks = ceil_divide(self._extents[K], self._chunk)
        lines = self._tile.rows if self._chunks == 1 else self._height * panels
        self._sums = pl.shared(self._work.dtype, lines * self._panel)

    @pl.function
    def run(self) -> None:
        rows, columns, tile = self._rows, self._columns, self._tile
        for chunk in range(pl.size(self._chunks)):
            span = part(chunk, self._chunk, self._extents[K])
            steps = (span.stop - span.first + (self._depth - 1)) // self._depth
            self._left.fill(self._position, rows, span)
            for column in rolled(columns.first, columns.stop, self._panel):
                right = self._reader(pl.index(column), span)
                start = [pl.constant(0, self._work.dtype)] * tile.vectors
                if adds_offset(self._held):
                    start = [-x for x in offsets(tile, partial(right, 0), steps)]
                for row in rolled(0, rows.stop - rows.first, tile.rows):
                    count = earlier(rows.stop - rows.first - row, tile.rows)
                    line = (column - columns.first) // self._panel * self._height + row
                    line = 0 if self._chunks == 1 else line
                    work = partial(
                        self._accumulate,
                        chunk,
                        row,
                        line,
                        partial(right, row // tile.rows),
                        steps,
                        start,
                    )
                    by_heights(tile, self._extents[ROW], count, work)
                    if chunk == pl.size(self._chunks - 1):
                        self._finish(rows.first + row, count, column, line)

    def _reader(
        self, column: IrValue, span: Interval
    ) -> Callable[[Position, Position, Position], IrValue]:
        """Of a panel. It takes the number of a tile first. Vectors past the end are the last."""
        width, count = self._walk.width, ceil_divide(self._extents[COLUMN], self._walk.width)
        vectors = [column // width + i for i in range(self._tile.vectors)]
        if not algebra.is_multiple(count, self._tile.vectors):
            vectors = [earlier(x, pl.size(count - 1)) for x in vectors]
        if block := self._right:
            block.fill(
                self._position,
                part(column // self._panel, self._panel, self._extents[COLUMN]),
                span,
            )
            starts = [x * width - column for x in vectors]
            return lambda _, i, k: block.read(starts[i] + pl.thread_index(), k)
        slot = cast(Load, self._work.formula.steps[self._work.right]).slot
        strips = pl.tensor(slot, UINT32 if self._depth > 1 else self._work.formula.dtypes[slot])
        length = pl.size(ceil_divide(self._extents[K], self._depth))
        first = self._walk.value(self._position[BATCH] * count) * length + span.first // self._depth

        def read(tile: Position, i: Position, k: Position) -> IrValue:
            if (
                i == 0 and self._height > self._tile.rows
            ):  # each tile asks for a strip of the next panel
                ahead = vectors[0] + self._tile.vectors + tile % self._tile.vectors
                strips.prefetch((ahead * length + first + k) * width)
            return strips.load((vectors[i] * length + first + k) * width + pl.thread_index())[0]

        return read

    def _slot(self, line: Position, vector: Position) -> IrValue:
        return line * self._panel + vector * self._walk.width + pl.thread_index()

    @pl.function
    def _accumulate(
        self,
        chunk: Position,
        row: Position,
        line: Position,
        right: Reader,
        steps: Position,
        start: list[IrValue],
        first: Position,
        tile: Tile,
    ) -> None:
        slots = [
            self._slot(line + first + i, j)
            for i, j in product(*(pl.static(range(n)) for n in tile))
        ]
        sums = multiply(
            tile, lambda i, k: self._left.read(row + first + i, k), right, steps, start * tile.rows
        )
        if chunk != 0:
            sums = [self._sums[slot] + x for slot, x in zip(slots, sums, strict=True)]
        for slot, x in zip(slots, sums, strict=True):
            self._sums[slot] = x

    @pl.function
    def _finish(self, row: Position, count: IrValue, column: Position, line: Position) -> None:
        walk, (_, rows, columns, _), width = self._walk, self._extents, self._walk.width
        is_short = len(self._work.formula.steps) <= _SHORT_EPILOGUE
        first = (
            walk.index(column // self._panel, ceil_divide(columns, self._panel)) * self._panel
            + walk.lane
        )
        for i in rolled(0, count):
            own = walk.index(row + i, rows)
            for j in (
                pl.static(range(self._tile.vectors)) if is_short else rolled(0, self._tile.vectors)
            ):
                at = walk.checked(first + walk.index(j, self._tile.vectors) * width, columns)
                point = walk.point(
                    [self._position[BATCH], own, at, 0], [self._sums[self._slot(line + i, j)]]
                )
                point.write(self._work.epilogue)
