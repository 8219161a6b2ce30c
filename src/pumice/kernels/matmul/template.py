"""A tiled GEMM with a fused epilogue, and split-K where the tiles would not fill the device."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import FLOAT16, INT8, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.matmul import tile_shapes
from pumice.kernels.matmul.operands import BATCH, COLUMN, ROW, K, MatrixOperand
from pumice.kernels.matmul.tile_shapes import MatmulVariant
from pumice.kernels.template import (
    PARTS,
    KernelPass,
    Option,
    is_ragged,
    launch,
    scratch_in,
    scratch_out,
)
from pumice.lang import bare as pl
from pumice.lang.mma import main_loop, staging
from pumice.lang.mma.tiles import Method, SharedTile, Sum, Tiling
from pumice.lang.value import IrValue, Position

_BAND = 8  # tiles are walked in bands of this many rows, so that neighbours share the cache
_LEAST_SPLIT_DEPTH = 512
_LEAST_PACKED_REUSE = 512
_LEAST_PACKED_SIDE = 65  # with less, one tile reads an operand, and a copy saves nothing
_MOST_PACKED_BYTES = 256 << 20
_LONGEST_DRIFT = 1024  # over this K, tensor cores' rounding adds a third to the limbs' error
_COMBINE_THREADS = 128


@dataclass(frozen=True)
class Tile:
    """Where a workgroup works. `row` and `column` count tiles."""

    tiling: Tiling
    batch: Position
    row: Position
    column: Position
    part: Position


@dataclass(frozen=True)
class MatmulTemplate:
    formula: Formula
    left: int
    right: int
    epilogue: tuple[Write, ...]
    dtype: DType
    """That of the sums: a float or a signed integer, of 32 or 64 bits."""
    method: Method
    """The fastest that is precise enough. Not every device has it."""
    name: str
    is_packed: bool = False
    """Whether the right operand lies in strips for a CPU: [batch, vector, step of K, lane]."""

    @cached_property
    def _operands(self) -> tuple[MatrixOperand, MatrixOperand]:
        make = partial(MatrixOperand, self.formula, summed=K, of_bytes=self.method is Method.INT8)
        return make(self.left, ROW), make(self.right, COLUMN)

    @property
    def _k_major(self) -> tuple[bool, bool]:
        return self._operands[0].k_major, self._operands[1].k_major

    @property
    def _held(self) -> DType:
        return {Method.FP16: FLOAT16, Method.INT8: INT8}.get(self.method, self.dtype)

    @property
    def _words(self) -> int:
        return self.dtype.itemsize // 4

    # Choosing

    @cached_property
    def _worth_packing(self) -> list[MatrixOperand]:
        reuses = (self.formula.extents[COLUMN], self.formula.extents[ROW])
        return [
            operand
            for operand, reuse in zip(self._operands, reuses, strict=True)
            if not operand.is_plain and not algebra.is_below(reuse, _LEAST_PACKED_REUSE)
        ]

    def variants(self, device: Features) -> Sequence[MatmulVariant]:
        has_blocks = self._operands[1].is_in_blocks
        found = tile_shapes.candidates(
            device, self.method, self._k_major, self._words, has_blocks=has_blocks
        )
        choices = [MatmulVariant(candidate) for candidate in found]
        if not algebra.is_below(self.formula.extents[K], _LEAST_SPLIT_DEPTH):
            choices += [
                MatmulVariant(candidate, split=True) for candidate in found if candidate.splits
            ]
        if found[0].tiling.method is Method.BF16X3:
            choices.append(self._without_matrices(device))
        if self._worth_packing:
            choices.append(MatmulVariant(found[0], packed=True))
        return choices

    def _without_matrices(self, device: Features) -> MatmulVariant:
        packing = 4 if self.method is Method.INT8 else 1
        return MatmulVariant(tile_shapes.on_registers(device, packing, self._k_major)[-1])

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
            if not choice.packed
            or (packed <= most and min(extents[ROW], extents[COLUMN]) >= _LEAST_PACKED_SIDE)
            for clocks, parts in tile_shapes.estimates(
                choice, extents, slows[choice.packed], packed, own
            )
        ]
        ranked = [option for _, option in sorted(costs, key=itemgetter(0))]
        if self._held != self.dtype and device.subgroup_matrix:  # should no matrices compile
            ranked.append(Option(self._without_matrices(device)))
        return ranked

    def rounding(self, option: Option, sizes: Bindings) -> Hashable:
        """Equal for options that give the same bits: every tile sums its K in order."""
        assert isinstance(option.variant, MatmulVariant)
        if self.dtype.kind != "f":
            return None
        tiling = option.variant.candidate.tiling
        # Padding adds +0 to a sum, which may have been -0.
        is_padded = algebra.evaluate(self.formula.extents[K], sizes) % tiling.k_size > 0
        k_tile = tiling.k_size if option.variant.split else 0
        return tiling.method, tiling.stages > 0, is_padded, k_tile, option.parts

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, MatmulVariant)
        tiling, (batch, rows, columns, k_size) = variant.candidate.tiling, self.formula.extents
        tiles = batch * ceil_divide(rows, tiling.rows) * ceil_divide(columns, tiling.columns)
        parts, body = PARTS if variant.split else 1, partial(self._multiply, variant)
        k_tiles, points = tiles * ceil_divide(k_size, tiling.k_size), batch * rows * columns * parts
        multiply_adds = k_tiles * (tiling.rows * tiling.columns * tiling.k_size)
        main = launch(self.name, tiling.threads, tiles * parts, device, body)
        main = replace(main, points=points, multiply_adds=multiply_adds)
        if not variant.split:
            return [
                *(x.pack(device, self._held) for x in self._worth_packing if variant.packed),
                main,
            ]
        groups = ceil_divide(batch * rows * self._scratch_pitch, _COMBINE_THREADS)
        return main, replace(
            launch("combine", _COMBINE_THREADS, groups, device, self._combine_partials),
            points=points,
        )

    # The kernels

    @pl.function
    def _locate(self, choice: MatmulVariant, group: IrValue) -> Tile:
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
    def _multiply(self, choice: MatmulVariant, group: IrValue) -> None:
        tile, k_size = self._locate(choice, group), self.formula.extents[K]
        tiling = tile.tiling
        shared_tiles, total = staging.stage(tiling, self._k_major, self._held)
        first: Position = 0
        stop = pl.size(ceil_divide(k_size, tiling.k_size))
        if choice.split:
            first, stop = [(tile.part + i) * stop // pl.size(PARTS) for i in (0, 1)]
        is_long = tiling.method is Method.BF16X3 and not algebra.is_below(
            k_size - 1, _LONGEST_DRIFT
        )
        fetch = partial(self._fetch, choice, tile, shared_tiles)
        period = _LONGEST_DRIFT // tiling.k_size if is_long else 0
        main_loop.accumulate(tiling, shared_tiles, total, fetch, (first, stop), period)
        if choice.split:
            total.drain(partial(self._store_partial, tile), 4)
        else:
            self._finish(tile, total)

    def _fetch(
        self,
        choice: MatmulVariant,
        tile: Tile,
        shared_tiles: Sequence[SharedTile],
        k_tile: Position,
    ) -> None:
        numbers = (tile.row, tile.column)
        for operand, shared_tile, number in zip(self._operands, shared_tiles, numbers, strict=True):
            packed = choice.packed and operand in self._worth_packing
            shared_tile.fetch(
                operand.reader(shared_tile, tile.batch, number, k_tile, packed=packed)
            )

    def _finish(self, tile: Tile, total: Sum) -> None:
        tiling, (_, rows, columns, _) = tile.tiling, self.formula.extents
        edges = (False, is_ragged(rows, tiling.rows), is_ragged(columns, tiling.columns), False)
        width, reads = (
            self.formula.store_width(self.epilogue, COLUMN),
            self.formula.early_reads(self.epilogue),
        )

        def lanes(row: Position, vector: Position, count: int, *sums: list[IrValue]) -> Lanes:
            row, first = tile.row * tiling.rows + row, tile.column * (tiling.columns // count)
            return Lanes(
                self.formula, Span((tile.batch, row, first + vector, 0), COLUMN, count, edges), sums
            )

        def prefetch(row: Position, vector: Position) -> list[IrValue]:
            own = lanes(row, vector, width)
            return [x for read in reads for x in own.values(read)]

        def write(row: Position, vector: Position, sums: list[IrValue]) -> None:
            lanes(row, vector, len(sums), sums).write(self.epilogue)

        total.drain(write, width, prefetch if reads else None)

    @property
    def _scratch_pitch(self) -> Term:
        """Split-K stores its partial sums as [part, batch, row, vector of four columns]."""
        return ceil_divide(self.formula.extents[COLUMN], 4)

    @pl.function
    def _store_partial(
        self, tile: Tile, row: Position, vector: Position, sums: list[IrValue]
    ) -> None:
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

    def _load_partial(self, vector: IrValue) -> list[IrValue]:
        scratch, runs = scratch_in(self.dtype), self._words
        return [x for run in range(runs) for x in scratch.load(vector * runs + run, 4 // runs)]

    @pl.function
    def _combine_partials(self, group: IrValue) -> None:
        batch, rows, _, _ = self.formula.extents
        index, pitch = group * _COMBINE_THREADS + pl.thread_index(), pl.size(self._scratch_pitch)
        count = pl.size(batch * rows * self._scratch_pitch)
        if index < count:
            sums = [pl.constant(0, self.dtype)] * 4
            for part in range(pl.size(PARTS)):
                partial_sum = self._load_partial(part * count + index)
                sums = [a + b for a, b in zip(sums, partial_sum, strict=True)]
            line = index // pitch
            position = (line // pl.size(rows), line % pl.size(rows), index % pitch, 0)
            Lanes(self.formula, Span(position, COLUMN, 4, (False,) * 4), [sums]).write(
                self.epilogue
            )
