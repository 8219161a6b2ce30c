"""The product template: a tiled matrix product, which is also convolution as an implicit GEMM.

The domain is (batch, row, column, depth).
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from pumice import lang as pl
from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import FLOAT16, FLOAT32, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.ir.types import VECTOR_BYTES
from pumice.kernels import tilings
from pumice.kernels.formula import Formula, Read, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import PARTS, Launch, is_ragged, launch, scratch_in, scratch_out
from pumice.kernels.tilings import Choice
from pumice.lang.frontend import rolled
from pumice.lang.tiles import (
    STAGES,
    Method,
    Panel,
    RegisterSum,
    SubgroupSum,
    Tiling,
    Window,
    WorkgroupSum,
)
from pumice.lang.value import Position, Value

BATCH, ROW, COLUMN, DEPTH = range(4)
_INSIDE = (False,) * 4
_BAND = 8  # tiles are walked in bands of this many rows, so that neighbours share the cache
_LEAST_SPLIT_DEPTH = 256
_UNROLLED_SLABS = 4
_JOIN_THREADS = 128


@dataclass(frozen=True)
class Strided:
    """A matrix whose offset is `start + stride * one index + the other index`."""

    slot: int
    start: Term
    stride: Term
    transposed: bool


@dataclass(frozen=True)
class Tile:
    """Where a workgroup works. `row` and `column` count tiles."""

    tiling: Tiling
    batch: Position
    row: Position
    column: Position
    part: Position


@dataclass(frozen=True)
class Product:
    formula: Formula
    left: int
    right: int
    writes: tuple[Write, ...]
    dtype: DType
    """That of the sums: float32 or int32."""
    half: bool
    """Whether the operands may be rounded to float16, as tensor cores need."""
    name: str

    # Choosing

    @cached_property
    def _along_depth(self) -> tuple[bool, bool]:
        runs_along = self.formula.runs_along
        return not runs_along(self.left, ROW), not runs_along(self.right, COLUMN)

    def _strided(self, slot: int, offset: Term, rows: int, columns: int) -> Strided | None:
        domain, dtype = self.formula.domain, self.formula.dtypes[slot]
        strides = dict(algebra.by_position(offset))
        down, across = (strides.get((domain[axis],), 0) for axis in (rows, columns))
        start = offset - down * algebra.of(domain[rows]) - across * algebra.of(domain[columns])
        stride = across if down == 1 else down
        if (
            1 in (down, across)
            and stride != 0
            and algebra.is_nonnegative(stride)
            and algebra.indices(start) <= {domain[BATCH]}
            and all(algebra.is_multiple(t, VECTOR_BYTES // dtype.itemsize) for t in (start, stride))
            and dtype in (FLOAT16, FLOAT32)
        ):
            return Strided(slot, start, stride, transposed=down == 1)
        return None

    @cached_property
    def _targets(self) -> list[Strided] | None:
        """The outputs as workgroup matrices store them, if they all can be."""
        found = [self._strided(w.slot, w.offset, ROW, COLUMN) for w in self.writes]
        return None if None in found else [strided for strided in found if strided]

    @cached_property
    def _sources(self) -> list[Strided] | None:
        """The operands as workgroup matrices load them, if both can be."""
        found = [
            self._strided(step.slot, step.offset, *axes)
            for root, axes in ((self.left, (ROW, DEPTH)), (self.right, (DEPTH, COLUMN)))
            if isinstance(step := self.formula.steps[root], Read)
            and step.mask is None
            and self.formula.dtypes[step.slot] == FLOAT16
        ]
        return None if None in found or len(found) < 2 else [s for s in found if s]

    def _suits(self, tiling: Tiling, extents: Sequence[Term]) -> bool:
        """A tile that the driver stages must lie within the result."""
        if tiling.method is not Method.WORKGROUP:
            return True
        pairs = ((extents[ROW], tiling.rows), (extents[COLUMN], tiling.columns))
        return not any(isinstance(extent, int) and extent < tile for extent, tile in pairs)

    def variants(self, device: Features) -> Sequence[Choice]:
        whole = staged = []
        if self.half:
            staged = tilings.candidates(device, Method.SUBGROUP, self._along_depth)
        if staged and self._targets and self._sources:
            whole = tilings.candidates(device, Method.WORKGROUP, None)
        staged = staged or tilings.candidates(device, Method.REGISTERS, self._along_depth)
        whole = [c for c in whole if self._suits(c.tiling, self.formula.extents)]
        choices = [Choice(c, split=False) for c in ([*whole, *staged[-1:]] if whole else staged)]
        depth = self.formula.extents[DEPTH]
        if isinstance(depth, int) and depth >= _LEAST_SPLIT_DEPTH:
            choices += [Choice(candidate, split=True) for candidate in staged if candidate.splits]
        return choices

    def choose(self, device: Features, sizes: Bindings) -> tuple[Hashable, int]:
        extents = tuple(algebra.evaluate(extent, sizes) for extent in self.formula.extents)
        costs = [
            (*tilings.estimate(choice, extents, device), choice)
            for choice in self.variants(device)
            if self._suits(choice.candidate.tiling, extents)
        ]
        _, parts, choice = min(costs, key=lambda cost: cost[0])
        return choice, parts

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        assert isinstance(variant, Choice)
        tiling, (batch, rows, columns, _) = variant.candidate.tiling, self.formula.extents
        tiles = batch * ceil_divide(rows, tiling.rows) * ceil_divide(columns, tiling.columns)
        body = partial(self._direct if tiling.method is Method.WORKGROUP else self._staged, variant)
        if not variant.split:
            return [launch(self.name, tiling.threads, tiles, device, body)]
        vectors = batch * rows * self._scratch_pitch
        return (
            launch(self.name, tiling.threads, tiles * PARTS, device, body),
            launch("join", _JOIN_THREADS, ceil_divide(vectors, _JOIN_THREADS), device, self._join),
        )

    # The kernels

    @pl.function
    def _locate(self, choice: Choice, group: Value) -> Tile:
        tiling, (batch, rows, columns, _) = choice.candidate.tiling, self.formula.extents
        down, across = ceil_divide(rows, tiling.rows), ceil_divide(columns, tiling.columns)
        tiles, batches = pl.size(down * across), pl.size(batch)
        outer, index = (group // tiles, group % tiles) if choice.split or batch != 1 else (0, group)
        row, column = index // pl.size(across), index % pl.size(across)
        if not isinstance(across, int) or across > _BAND:
            first, rest = row // _BAND * _BAND, index % pl.size(across * _BAND)
            height = pl.select(first + _BAND <= pl.size(down), _BAND, pl.size(down) - first)
            row, column = first + rest % height, rest // height
        if choice.split:
            return Tile(tiling, outer % batches, row, column, outer // batches)
        return Tile(tiling, outer, row, column, 0)

    def _edges(self, tiling: Tiling, *axes: int) -> list[bool]:
        tile = {ROW: tiling.rows, COLUMN: tiling.columns, DEPTH: tiling.depth}
        extents = enumerate(self.formula.extents)
        return [axis in axes and is_ragged(extent, tile[axis]) for axis, extent in extents]

    def _fetch(self, tile: Tile, panels: tuple[Panel, Panel], slab: Position) -> None:
        tiling = tile.tiling
        sides = ((self.left, ROW, tile.row), (self.right, COLUMN, tile.column))

        def read(panel: Panel, side: int, line: Position, depth: Position) -> list[Value]:
            root, axis, number = sides[side]
            widths = (1, tiling.width) if panel.along_depth else (tiling.width, 1)
            position = [tile.batch, 0, 0, slab * (tiling.depth // widths[1]) + depth]
            position[axis] = number * (panel.extent // widths[0]) + line
            along = DEPTH if panel.along_depth else axis
            span = Span(position, along, tiling.width, self._edges(tiling, axis, DEPTH))
            return Lanes(self.formula, span).values_or(root, 0)

        for side, panel in enumerate(panels):
            panel.fetch(partial(read, panel, side))

    @pl.function
    def _staged(self, choice: Choice, group: Value) -> None:
        tile = self._locate(choice, group)
        tiling = tile.tiling
        left = Panel(tiling, tiling.rows, self._along_depth[0], self.dtype)
        right = Panel(tiling, tiling.columns, self._along_depth[1], self.dtype)
        total = (
            SubgroupSum(tiling)
            if tiling.method is Method.SUBGROUP
            else RegisterSum(tiling, self.dtype)
        )
        slabs = ceil_divide(self.formula.extents[DEPTH], tiling.depth)
        first: Position = 0
        stop = pl.size(slabs)
        if choice.split:
            first, stop = [(tile.part + i) * stop // pl.size(PARTS) for i in (0, 1)]

        self._fetch(tile, (left, right), first)
        for slab in rolled(first, stop):
            stage = slab % STAGES
            left.commit(stage)
            right.commit(stage)
            pl.barrier()
            if slab + 1 < stop:
                self._fetch(tile, (left, right), slab + 1)
            total.add(left, right, stage)
        total.drain(partial(self._park if choice.split else self._finish, tile))

    def _finish(self, tile: Tile, row: Position, vector: Position, sums: list[Value]) -> None:
        tiling, width = tile.tiling, len(sums)
        row, vector = tile.row * tiling.rows + row, tile.column * (tiling.columns // width) + vector
        span = Span((tile.batch, row, vector, 0), COLUMN, width, self._edges(tiling, ROW, COLUMN))
        Lanes(self.formula, span, [sums]).write(self.writes)

    @property
    def _scratch_pitch(self) -> Term:
        """A split product parks its parts as [part, batch, row, vector of four columns]."""
        return ceil_divide(self.formula.extents[COLUMN], 4)

    @pl.function
    def _park(self, tile: Tile, row: Position, vector: Position, sums: list[Value]) -> None:
        batch, rows, _, _ = map(pl.size, self.formula.extents)
        row, pitch = tile.row * tile.tiling.rows + row, pl.size(self._scratch_pitch)
        lines = self.formula.extents[BATCH] * self.formula.extents[ROW] * PARTS
        scratch = scratch_out(self.dtype, lines * self._scratch_pitch * 4)
        line = (tile.part * batch + tile.batch) * rows + row
        for i in pl.static(range(len(sums) // 4)):
            column = tile.column * (tile.tiling.columns // 4) + vector * (len(sums) // 4) + i
            if row < rows and column < pitch:
                scratch.store(line * pitch + column, sums[4 * i : 4 * i + 4])

    @pl.function
    def _join(self, group: Value) -> None:
        batch, rows, _, _ = self.formula.extents
        index, pitch = group * _JOIN_THREADS + pl.thread_index(), pl.size(self._scratch_pitch)
        count = pl.size(batch * rows * self._scratch_pitch)
        if index < count:
            sums = [pl.constant(0, self.dtype)] * 4
            for part in range(pl.size(PARTS)):
                parked = scratch_in(self.dtype).load(part * count + index, 4)
                sums = [a + b for a, b in zip(sums, parked, strict=True)]
            line = index // pitch
            position = (line // pl.size(rows), line % pl.size(rows), index % pitch, 0)
            Lanes(self.formula, Span(position, COLUMN, 4, _INSIDE), [sums]).write(self.writes)

    def _window(self, tile: Tile, strided: Strided, rows: int, columns: int) -> Window:
        dtype, extents = self.formula.dtypes[strided.slot], self.formula.extents
        terms = (strided.start, extents[rows], extents[columns], strided.stride)
        start, height, width, stride = (self._evident(tile, term) for term in terms)
        return Window(
            pl.tensor(strided.slot, dtype), start, height, width, stride, strided.transposed
        )

    @pl.function
    def _direct(self, choice: Choice, group: Value) -> None:
        """The driver stages the operands.

        Clamping is many times slower, so a tile that would cross an edge moves back to end on it.
        Two workgroups then store the same values where they overlap.
        """
        assert self._sources
        tile = self._locate(choice, group)
        tiling, total, depth = tile.tiling, WorkgroupSum(tile.tiling), self.formula.extents[DEPTH]
        left = self._window(tile, self._sources[0], ROW, DEPTH)
        right = self._window(tile, self._sources[1], DEPTH, COLUMN)
        top = self._start(tile, ROW, tile.row, tiling.rows)
        side = self._start(tile, COLUMN, tile.column, tiling.columns)
        slabs = algebra.divide(depth, tiling.depth)[0]
        rounds = pl.size(algebra.divide(slabs, _UNROLLED_SLABS)[0])
        for turn in rolled(0, rounds):
            for step in pl.unrolled(_UNROLLED_SLABS):
                at = (turn * _UNROLLED_SLABS + step) * tiling.depth
                total.add(left, right, (top, side, at), clamped=False)
        for slab in range(rounds * _UNROLLED_SLABS, pl.size(slabs)):
            total.add(left, right, (top, side, slab * tiling.depth), clamped=False)
        rest = pl.size(slabs * tiling.depth)
        if is_ragged(depth, tiling.depth) and rest < pl.size(depth):
            total.add(left, right, (top, side, rest), clamped=True)
        self._store(tile, total, top, side)

    def _evident(self, tile: Tile, term: Term) -> Value:
        """Drivers use wide accesses only where they can see that a number is a multiple."""
        lanes = Lanes(self.formula, Span((tile.batch, 0, 0, 0), BATCH, 1, _INSIDE))
        step = next(step for step in (8, 4, 1) if algebra.is_multiple(term, step))
        return lanes.position(algebra.divide(term, step)[0]) * step

    def _start(self, tile: Tile, axis: int, number: Position, length: int) -> Position:
        extent = self.formula.extents[axis]
        if not is_ragged(extent, length):
            return number * length
        step = next(step for step in (8, 4, 1) if algebra.is_multiple(extent, step))
        last, start = pl.size(algebra.divide(extent - length, step)[0]), number * (length // step)
        return pl.select(start < last, start, last) * step

    def _store(self, tile: Tile, total: WorkgroupSum, top: Position, side: Position) -> None:
        assert self._targets

        def finish(write: Write, row: Value, column: Value, sum_: Value) -> Value:
            span = Span((tile.batch, top + row, side + column, 0), COLUMN, 1, _INSIDE)
            return Lanes(self.formula, span, [[sum_]]).values(write.value)[0]

        for write, target in zip(self.writes, self._targets, strict=True):
            total.store(
                self._window(tile, target, ROW, COLUMN), (top, side), partial(finish, write)
            )
