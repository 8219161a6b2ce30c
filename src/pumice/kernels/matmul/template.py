"""The product template: a tiled matrix product, which is also convolution as an implicit GEMM."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import FLOAT16, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.matmul import tile_shapes
from pumice.kernels.matmul.operands import BATCH, COLUMN, DEPTH, ROW, Operand
from pumice.kernels.matmul.tile_shapes import Choice
from pumice.kernels.template import (
    PARTS,
    Launch,
    Option,
    is_ragged,
    launch,
    scratch_in,
    scratch_out,
)
from pumice.lang import bare as pl
from pumice.lang.mma import main_loop, staging
from pumice.lang.mma.tiles import Method, Panel, Tiling
from pumice.lang.value import Position, Value

_BAND = 8  # tiles are walked in bands of this many rows, so that neighbours share the cache
_LEAST_SPLIT_DEPTH = 512
_LEAST_PACKED_REUSE = 512
_MOST_PACKED_BYTES = 256 << 20
_LONGEST_DRIFT = 1024  # over this depth, tensor cores' rounding adds a third to the pieces' error
_JOIN_THREADS = 128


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
    """That of the sums: a float or a signed integer, of 32 or 64 bits."""
    method: Method
    """The fastest that is precise enough. Not every device has it."""
    name: str

    @cached_property
    def _operands(self) -> tuple[Operand, Operand]:
        formula = self.formula
        return Operand(formula, self.left, ROW, DEPTH), Operand(formula, self.right, COLUMN, DEPTH)

    @property
    def _along_depth(self) -> tuple[bool, bool]:
        return self._operands[0].along_depth, self._operands[1].along_depth

    @property
    def _held(self) -> DType:
        return FLOAT16 if self.method is Method.HALVES else self.dtype

    @property
    def _words(self) -> int:
        return self.dtype.itemsize // 4

    # Choosing

    @cached_property
    def _worth_packing(self) -> list[Operand]:
        reuses = (self.formula.extents[COLUMN], self.formula.extents[ROW])
        return [
            operand
            for operand, reuse in zip(self._operands, reuses, strict=True)
            if not operand.is_plain and not algebra.is_below(reuse, _LEAST_PACKED_REUSE)
        ]

    def variants(self, device: Features) -> Sequence[Choice]:
        along_depth = self._along_depth
        found = tile_shapes.candidates(device, self.method, along_depth, self._words)
        choices = [Choice(candidate) for candidate in found]
        if not algebra.is_below(self.formula.extents[DEPTH], _LEAST_SPLIT_DEPTH):
            choices += [Choice(candidate, split=True) for candidate in found if candidate.splits]
        if found[0].tiling.method is Method.PIECES:
            exact = tile_shapes.candidates(device, Method.REGISTERS, along_depth)
            choices.append(Choice(exact[-1]))
        if self._worth_packing:
            choices.append(Choice(found[0], packed=True))
        return choices

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        extents = tuple(algebra.evaluate(extent, sizes) for extent in self.formula.extents)
        counts = (algebra.evaluate(operand.packed_count, sizes) for operand in self._worth_packing)
        packed = sum(counts) * self._held.itemsize
        slow = sum(not operand.is_plain for operand in self._operands)
        slows = (slow, slow - len(self._worth_packing))
        own, most = device.performance, min(_MOST_PACKED_BYTES, device.max_allocation)
        costs = [
            (clocks, Option(choice, parts))
            for choice in self.variants(device)
            if tile_shapes.is_worthwhile(choice.candidate.tiling.method, extents)
            if not choice.packed or packed <= most
            for clocks, parts in tile_shapes.estimates(
                choice, extents, slows[choice.packed], packed, own
            )
        ]
        ranked = [option for _, option in sorted(costs, key=itemgetter(0))]
        if self.method is Method.HALVES and device.subgroup_matrix:  # should no matrices compile
            exact = tile_shapes.candidates(device, Method.REGISTERS, self._along_depth)
            ranked.append(Option(Choice(exact[-1])))
        return ranked

    def rounding(self, option: Option, sizes: Bindings) -> Hashable:
        """Equal for options that give the same bits: every tile sums its depth in order."""
        assert isinstance(option.variant, Choice)
        tiling = option.variant.candidate.tiling
        # Padding adds +0 to a sum, which may have been -0.
        is_padded = algebra.evaluate(self.formula.extents[DEPTH], sizes) % tiling.depth > 0
        slab = tiling.depth if option.variant.split else 0
        return tiling.method, tiling.stages > 1, is_padded, slab, option.parts

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        assert isinstance(variant, Choice)
        tiling, (batch, rows, columns, depth) = variant.candidate.tiling, self.formula.extents
        tiles = batch * ceil_divide(rows, tiling.rows) * ceil_divide(columns, tiling.columns)
        parts, body = PARTS if variant.split else 1, partial(self._multiply, variant)
        slabs, points = tiles * ceil_divide(depth, tiling.depth), batch * rows * columns * parts
        products = slabs * (tiling.rows * tiling.columns * tiling.depth)
        main = launch(self.name, tiling.threads, tiles * parts, device, body)
        main = replace(main, points=points, products=products)
        if not variant.split:
            return [
                *(x.pack(device, self._held) for x in self._worth_packing if variant.packed),
                main,
            ]
        groups = ceil_divide(batch * rows * self._scratch_pitch, _JOIN_THREADS)
        return main, replace(
            launch("join", _JOIN_THREADS, groups, device, self._join), points=points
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

    @pl.function
    def _multiply(self, choice: Choice, group: Value) -> None:
        tile, depth = self._locate(choice, group), self.formula.extents[DEPTH]
        tiling = tile.tiling
        panels, total = staging.stage(tiling, self._along_depth, self._held)
        first: Position = 0
        stop = pl.size(ceil_divide(depth, tiling.depth))
        if choice.split:
            first, stop = [(tile.part + i) * stop // pl.size(PARTS) for i in (0, 1)]
        is_long = tiling.method is Method.PIECES and not algebra.is_below(depth - 1, _LONGEST_DRIFT)
        fetch = partial(self._fetch, choice, tile, panels)
        period = _LONGEST_DRIFT // tiling.depth if is_long else 0
        main_loop.sweep(tiling, panels, total, fetch, (first, stop), period)
        if choice.split:
            total.drain(partial(self._park, tile), 4)
        else:
            total.drain(partial(self._finish, tile), self.formula.store_width(self.writes, COLUMN))

    def _fetch(self, choice: Choice, tile: Tile, panels: Sequence[Panel], slab: Position) -> None:
        numbers = (tile.row, tile.column)
        for operand, panel, number in zip(self._operands, panels, numbers, strict=True):
            packed = choice.packed and operand in self._worth_packing
            panel.fetch(operand.reader(panel, tile.batch, number, slab, packed=packed))

    def _finish(self, tile: Tile, row: Position, vector: Position, sums: list[Value]) -> None:
        tiling, width, (_, rows, columns, _) = tile.tiling, len(sums), self.formula.extents
        row, vector = tile.row * tiling.rows + row, tile.column * (tiling.columns // width) + vector
        edges = (False, is_ragged(rows, tiling.rows), is_ragged(columns, tiling.columns), False)
        span = Span((tile.batch, row, vector, 0), COLUMN, width, edges)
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
        column = tile.column * (tile.tiling.columns // 4) + vector
        if row < rows and column < pitch:
            runs = self._words
            for run in pl.static(range(runs)):
                scratch.store((line * pitch + column) * runs + run, sums[2 * run :][: 4 // runs])

    def _parked(self, vector: Value) -> list[Value]:
        scratch, runs = scratch_in(self.dtype), self._words
        return [x for run in range(runs) for x in scratch.load(vector * runs + run, 4 // runs)]

    @pl.function
    def _join(self, group: Value) -> None:
        batch, rows, _, _ = self.formula.extents
        index, pitch = group * _JOIN_THREADS + pl.thread_index(), pl.size(self._scratch_pitch)
        count = pl.size(batch * rows * self._scratch_pitch)
        if index < count:
            sums = [pl.constant(0, self.dtype)] * 4
            for part in range(pl.size(PARTS)):
                parked = self._parked(part * count + index)
                sums = [a + b for a, b in zip(sums, parked, strict=True)]
            line = index // pitch
            position = (line // pl.size(rows), line % pl.size(rows), index % pitch, 0)
            Lanes(self.formula, Span(position, COLUMN, 4, (False,) * 4), [sums]).write(self.writes)
