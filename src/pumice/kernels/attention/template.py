"""The attention template: scores, their softmax and the weighted sum of values, in one kernel.

A workgroup takes a tile of queries through the keys, a block at a time. It keeps each row's
greatest score so far, and rescales its sums when that grows, so no score goes through memory. In
the domain, rows are queries, columns are keys, and depth counts the features of both and of values.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import product
from operator import add
from typing import Literal, NamedTuple

from pumice.core import algebra
from pumice.core.algebra import ceil_divide
from pumice.core.dtypes import FLOAT16, FLOAT32, UINT32
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.attention.block_shapes import Blocks, board_bytes, fitting
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.matmul import tile_shapes
from pumice.kernels.matmul.operands import BATCH, COLUMN, DEPTH, ROW, Operand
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
from pumice.lang.frontend.decorators import rolled, switch
from pumice.lang.math import arithmetic
from pumice.lang.math.exponentials import fast_exp
from pumice.lang.mma import registers, staging, subgroups
from pumice.lang.mma.tiles import Method, Panel, Share, Slab, Sum, fill_with_zeros
from pumice.lang.value import Position, Value

Where = tuple[Position, Position, Position]
"""The batch, the tile of queries, and a block or a part of the keys."""

_LEAST_PART = 4  # blocks of keys
_JOIN_THREADS = 128


class _Running(NamedTuple):
    """For a thread's rows: the top score, and its share of the sums of weights and of values."""

    tops: pl.Array
    weights: pl.Array
    values: pl.Array


class _Sweep(NamedTuple):
    """A workgroup's way through the blocks of keys from `first` to before `stop`."""

    batch: Position
    tile: Position
    first: Position
    stop: Position
    queries: Panel
    keys: Panel
    values: Panel
    scores: Sum
    weigh: Callable[[Position], list[Value]]
    """Turns a block's scores into weights. Returns a factor for each row's sums so far."""
    add: Callable[[Position, Sequence[Value]], None]
    """Adds a slice of the weighted values to the running sums."""


@dataclass(frozen=True)
class Attention:
    formula: Formula
    operands: tuple[int, int, int]
    """The queries, the keys and the values."""
    score: int
    """It takes a query's product with a key as its result, as `writes` take the weighted sum."""
    writes: tuple[Write, ...]
    method: Method
    weighing: Method
    """That of the weights, which may need pieces where the other operands are float16."""
    zeros: Literal["", "masked", "undefined"]
    """The rows whose weights are 0: those with no score above -inf, or all that would be NaN."""
    name: str = "attention"

    @cached_property
    def _operands(self) -> list[Operand]:
        axes = ((ROW, DEPTH), (COLUMN, DEPTH), (DEPTH, COLUMN))
        return [
            Operand(self.formula, x, *pair) for x, pair in zip(self.operands, axes, strict=True)
        ]

    @property
    def _along_depth(self) -> tuple[bool, ...]:
        return tuple(operand.along_depth for operand in self._operands)

    def _fitting(self, device: Features) -> list[list[Blocks]]:
        depth = self.formula.extents[DEPTH]
        assert isinstance(depth, int)
        return fitting(device, self.method, self.weighing, depth, self._along_depth)

    def variants(self, device: Features) -> Sequence[Blocks]:
        matrices, exact = self._fitting(device)
        found = list(matrices or exact)
        if not algebra.is_below(self.formula.extents[COLUMN], 2 * _LEAST_PART * found[-1].keys):
            found.append(replace(found[-1], split=True))
        return [*found, exact[-1]] if found[0].method is Method.PIECES else found

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        extents = [algebra.evaluate(extent, sizes) for extent in self.formula.extents]
        (batch, rows, keys, _), cores, ranked = extents, device.performance.cores, []
        for blocks in self.variants(device):
            groups = batch * -(-rows // blocks.queries)
            parts = min(2 * cores // groups, keys // blocks.keys // _LEAST_PART)
            work = (groups, blocks.queries, keys, blocks.depth)
            if tile_shapes.is_worthwhile(blocks.method, work) and (parts > 1 or not blocks.split):
                is_wasteful = 2 * rows <= blocks.queries or 2 * groups < cores
                is_slow = blocks.method is Method.REGISTERS
                rank = (is_slow, not blocks.split, blocks.queries if is_wasteful else 0)
                ranked.append((rank, Option(blocks, parts if blocks.split else 1)))
        options = [option for _, option in sorted(ranked, key=lambda pair: pair[0])]
        last_resort = Option(self._fitting(device)[1][-1])
        return options if last_resort in options else [*options, last_resort]

    def rounding(self, option: Option, sizes: Bindings) -> Hashable:
        """Equal for options that give the same bits: rows do not depend on one another."""
        blocks = option.variant
        assert isinstance(blocks, Blocks)
        return blocks.method, blocks.keys, blocks.depth, blocks.team, option.parts

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        assert isinstance(variant, Blocks)
        batch, rows, keys, depth = self.formula.extents
        tiles, parts = batch * ceil_divide(rows, variant.queries), PARTS if variant.split else 1
        scores = tiles * ceil_divide(keys, variant.keys) * (variant.queries * variant.keys)
        body = partial(self._attend, variant)
        first = launch(self.name, variant.threads, tiles * parts, device, body)
        first = replace(first, points=scores, products=scores * (2 * variant.depth))
        if not variant.split:
            return [first]
        groups = ceil_divide(batch * rows * depth, _JOIN_THREADS)
        second = launch("join", _JOIN_THREADS, groups, device, partial(self._join, variant))
        return first, replace(second, points=batch * rows * depth * parts)

    def _stage(self, blocks: Blocks) -> tuple[list[Panel], list[Sum]]:
        device, slabs, method = pl.features(), blocks.slabs(self._along_depth), blocks.method
        sizes = ((blocks.keys, blocks.step), (blocks.slice, blocks.keys))
        tiles = [blocks.tiling(*size, device) for size in sizes]
        if method is Method.REGISTERS:
            held = FLOAT16 if self.method is Method.HALVES else FLOAT32
            sums: list[Sum] = [registers.RegisterSum(tiling, FLOAT32) for tiling in tiles]
            fetched = [registers.panel(slab, held) for slab in slabs[:3]]
            return [*fetched, registers.RegisterPanel(slabs[3], held)], sums

        def panel(slab: Slab, own: Method) -> Panel:
            shelf = subgroups.shelf(staging.panel_bytes(slab, own))
            kind = (staging.piece_dtype(method), staging.pieces(own))
            return subgroups.MatrixPanel(slab, *kind, shelf)

        board = subgroups.shelf(board_bytes(blocks, device))
        panels = list(map(panel, slabs, [method, method, method, blocks.weighing]))
        return panels, [subgroups.SubgroupSum(tiling, board) for tiling in tiles]

    def _attend(self, blocks: Blocks, group: Value) -> None:
        (queries, keys, values, weights), (scores, weighted) = self._stage(blocks)
        _, rows, columns, _ = self.formula.extents
        tiles = pl.size(ceil_divide(rows, blocks.queries))
        parts = pl.size(PARTS) if blocks.split else 1
        part, tile, batch = group % parts, group // parts % tiles, group // parts // tiles
        own = blocks.queries * scores.team // blocks.threads
        counts = (own, own, blocks.queries * blocks.depth // blocks.threads)
        running = _Running(*(pl.local(FLOAT32, count) for count in counts))
        fill_with_zeros(running.weights)
        fill_with_zeros(running.values)
        for i in range(own):
            running.tops[i] = -math.inf

        count = pl.size(ceil_divide(columns, blocks.keys))
        first, stop = [(part + i) * count // parts for i in (0, 1)] if blocks.split else (0, count)

        def weigh(block: Position) -> list[Value]:
            where = (batch, tile, block)
            each = partial(self._weigh, blocks, where, scores.team, running, weights)
            return [each(*numbered) for numbered in enumerate(scores.shares())]

        def take(number: Position, factors: Sequence[Value]) -> None:
            weighted.clear()
            weighted.add(weights, values)
            switch(number, blocks.slices, partial(_accumulate, running, factors, weighted.shares()))

        sweep = self._whole if blocks.slices == 1 else partial(self._in_slices, blocks)
        sweep(_Sweep(batch, tile, first, stop, queries, keys, values, scores, weigh, take))
        self._finish(blocks, (batch, tile, part), weighted, running)

    @pl.function
    def _whole(self, sweep: _Sweep) -> None:
        """The queries stay in their panel, and each block is fetched while the last is used."""
        sweep.queries.fetch(self._operands[0].reader(sweep.queries, sweep.batch, sweep.tile, 0))
        self._fetch(sweep.keys, sweep.values, sweep.batch, sweep.first)
        sweep.queries.commit()
        for block in rolled(sweep.first, sweep.stop):
            sweep.keys.commit()
            sweep.values.commit()
            pl.barrier()
            if block + 1 < sweep.stop:
                self._fetch(sweep.keys, sweep.values, sweep.batch, block + 1)
            sweep.scores.clear()
            sweep.scores.add(sweep.queries, sweep.keys)
            factors = sweep.weigh(block)
            pl.barrier()
            sweep.add(0, factors)
            pl.barrier()

    @pl.function
    def _in_slices(self, blocks: Blocks, sweep: _Sweep) -> None:
        queries, keys, values = self._operands
        for block in rolled(sweep.first, sweep.stop):
            sweep.scores.clear()
            for number in rolled(0, blocks.depth // blocks.step):
                sweep.queries.fill(queries.reader(sweep.queries, sweep.batch, sweep.tile, number))
                sweep.keys.fill(keys.reader(sweep.keys, sweep.batch, block, number))
                pl.barrier()
                sweep.scores.add(sweep.queries, sweep.keys)
                pl.barrier()
            factors = sweep.weigh(block)
            for number in rolled(0, blocks.slices):
                sweep.values.fill(values.reader(sweep.values, sweep.batch, number, block))
                pl.barrier()
                sweep.add(number, factors)
                pl.barrier()

    def _fetch(self, keys: Panel, values: Panel, batch: Position, block: Position) -> None:
        keys.fetch(self._operands[1].reader(keys, batch, block, 0))
        values.fetch(self._operands[2].reader(values, batch, 0, block))

    def _weigh(
        self,
        blocks: Blocks,
        where: Where,
        team: int,
        running: _Running,
        panel: Panel,
        number: int,
        share: Share,
    ) -> Value:
        """Put a row's weights in `panel`. Returns the factor for what was summed before them."""
        (batch, tile, block), (_, rows, columns, _) = where, self.formula.extents
        edges = (False, is_ragged(rows, blocks.queries), is_ragged(columns, blocks.keys), False)
        row, first = tile * blocks.queries + share.row, block * panel.per_line
        scores = []
        for vector, products in share.vectors:
            span = Span((batch, row, first + vector, 0), COLUMN, panel.width, edges)
            scores.append(Lanes(self.formula, span, [products]).values_or(self.score, -math.inf))

        before = running.tops[number]
        top = reduce(_greater, (score for run in scores for score in run), before)
        running.tops[number] = top = pl.reduce_lanes(top, _greater, team, 1)
        shift = _shift(top)
        factor = fast_exp(before - shift)
        total = running.weights[number] * factor
        for (vector, _), run in zip(share.vectors, scores, strict=True):
            weights = [self._scaled(blocks, fast_exp(score - shift)) for score in run]
            total += reduce(add, weights)
            panel.put(share.row, vector, list(map(self._defined, weights)))
        running.weights[number] = total
        return self._defined(factor)

    def _scaled(self, blocks: Blocks, weight: Value) -> Value:
        """By a power of two, so that a row's weights sum to at most 1, and no sum overflows.

        Float16 values are too small for that, and float16 weights would lose their last bits.
        """
        on_matrices = blocks.method is not Method.REGISTERS
        if self.method is Method.HALVES or (on_matrices and pl.features().matrix_pieces == FLOAT16):
            return weight
        count = pl.index(pl.size(self.formula.extents[COLUMN])).cast(FLOAT32).bitcast(UINT32)
        return weight * (0x7E800000 - (count & 0x7F800000)).bitcast(FLOAT32)

    def _defined(self, weight: Value) -> Value:
        """A row that will be 0 must not turn NaN on its way, unless a value is."""
        return (
            pl.select(arithmetic.isnan(weight), 0.0, weight)
            if self.zeros == "undefined"
            else weight
        )

    def _normaliser(self, total: Value) -> Value:
        factor = arithmetic.divide(pl.constant(1.0, FLOAT32), total)
        return pl.select(total == 0.0, 0.0, self._defined(factor)) if self.zeros else factor

    @pl.function
    def _finish(self, blocks: Blocks, where: Where, weighted: Sum, running: _Running) -> None:
        (batch, tile, part), (_, rows, _, depth) = where, self.formula.extents
        edges = (False, is_ragged(rows, blocks.queries), False, is_ragged(depth, blocks.depth))
        shares = weighted.shares()  # only for their places
        for number, share in enumerate(shares):
            row = tile * blocks.queries + share.row
            total = pl.reduce_lanes(running.weights[number], add, weighted.team, 1)
            for piece, (i, (vector, lanes)) in product(
                range(blocks.slices), enumerate(share.vectors)
            ):
                taken = (piece * len(shares) + number) * len(share.vectors) + i
                sums = running.values.lanes(taken, len(lanes))
                vector += piece * blocks.slice // len(lanes)
                if not blocks.split:
                    span = Span((batch, row, 0, vector), DEPTH, len(sums), edges)
                    results = [x * self._normaliser(total) for x in sums]
                    Lanes(self.formula, span, [results]).write(self.writes)
                elif row < pl.size(rows):
                    line = (batch * pl.size(rows) + row) * pl.size(PARTS) + part
                    self._park(blocks, line, vector, sums, [running.tops[number], total])

    @pl.function
    def _park(
        self,
        blocks: Blocks,
        line: Position,
        vector: Position,
        sums: list[Value],
        scale: list[Value],
    ) -> None:
        """A line for each row and part: its top score and weight in four places, then its sums."""
        lines = self.formula.extents[BATCH] * self.formula.extents[ROW] * PARTS
        scratch, pitch = scratch_out(FLOAT32, lines * (4 + blocks.depth)), 1 + blocks.depth // 4
        first = line * pitch + 1 + vector * (len(sums) // 4)
        for i in pl.static(range(len(sums) // 4)):
            scratch.store(first + i, sums[4 * i : 4 * i + 4])
        if vector == 0:
            scratch.store(line * pitch * 2, scale)

    @pl.function
    def _join(self, blocks: Blocks, group: Value) -> None:
        batch, rows, _, depth = map(pl.size, self.formula.extents)
        index, parts = group * _JOIN_THREADS + pl.thread_index(), pl.size(PARTS)
        row, feature = index // depth, index % depth
        scratch, pitch = scratch_in(FLOAT32), 4 + blocks.depth
        if row < batch * rows:
            top, total, result = [pl.constant(x, FLOAT32) for x in (-math.inf, 0.0, 0.0)]
            for line in range(row * parts, (row + 1) * parts):
                top = _greater(top, scratch.load(line * pitch)[0])
            for line in range(row * parts, (row + 1) * parts):
                own, weight = scratch.load(line * (pitch // 2), 2)
                factor = fast_exp(own - _shift(top))
                total = pl.fma(weight, factor, total)
                (parked,) = scratch.load(line * pitch + 4 + feature)
                result = pl.fma(parked, self._defined(factor), result)
            span = Span((row // rows, row % rows, 0, feature), DEPTH, 1, (False,) * 4)
            Lanes(self.formula, span, [[result * self._normaliser(total)]]).write(self.writes)


def _shift(top: Value) -> Value:
    """What is taken from scores. While all are masked, their weights are 0 and not NaN."""
    return pl.select(top == -math.inf, 0.0, top)


def _greater(a: Value, b: Value) -> Value:
    """A NaN may get lost here: its weight is NaN all the same."""
    return pl.select(b > a, b, a)


def _accumulate(
    running: _Running, factors: Sequence[Value], shares: Sequence[Share], piece: int
) -> None:
    pairs = zip(factors, shares, strict=True)
    news = [(factor, x) for factor, share in pairs for _, lanes in share.vectors for x in lanes]
    for i, (factor, new) in enumerate(news, piece * len(news)):
        running.values[i] = pl.fma(running.values[i], factor, new)
