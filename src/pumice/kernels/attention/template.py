"""Flash attention: the scores, their softmax and the weighted sum of values, in one kernel.

A workgroup takes a tile of queries through the keys, a block at a time. It keeps each row's
greatest score so far, and rescales its sums when that grows, so no score goes through memory. In
the domain, rows are queries, columns are keys, and K counts the features of both and of values.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Literal, NamedTuple

from pumice.core import algebra
from pumice.core.algebra import ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import FLOAT16, FLOAT32, UINT32
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.attention.block_shapes import BlockShape, board_bytes, fitting
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.matmul import tile_shapes
from pumice.kernels.matmul.operands import BATCH, COLUMN, ROW, K, MatrixOperand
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
from pumice.lang.frontend.decorators import rolled, switch
from pumice.lang.math import arithmetic
from pumice.lang.math.exponentials import fast_exp
from pumice.lang.mma import registers, staging, subgroups
from pumice.lang.mma.tiles import KTile, Method, Share, SharedTile, Sum, fill_with_zeros
from pumice.lang.value import IrValue, Position

Where = tuple[Position, Position, Position]
"""The batch, the tile of queries, and a block or a part of the keys."""

_LEAST_PART = 4  # blocks of keys
_COMBINE_THREADS = 128
_RANGES_AT_ONCE = 8


class _Running(NamedTuple):
    """For a thread's rows: the top score, and its share of the sums of weights and of values."""

    tops: pl.ScratchArray
    weights: pl.ScratchArray
    values: pl.ScratchArray


class _MainLoop(NamedTuple):
    """A workgroup's way through the blocks of keys from `first` to before `stop`."""

    batch: Position
    tile: Position
    first: Position
    stop: Position
    queries: SharedTile
    keys: SharedTile
    values: SharedTile
    scores: Sum
    weigh: Callable[[Position], list[IrValue]]
    """Turns a block's scores into weights. Returns a factor for each row's sums so far."""
    add: Callable[[Position, Sequence[IrValue]], None]
    """Adds a slice of the weighted values to the running sums."""


@dataclass(frozen=True)
class FlashAttentionTemplate:
    formula: Formula
    operands: tuple[int, int, int]
    """The queries, the keys and the values."""
    score: int
    """It takes a query's product with a key as its result, as `epilogue` takes the weighted sum."""
    epilogue: tuple[Write, ...]
    method: Method
    weighing: Method
    """That of the weights, which may need limbs where the other operands are float16."""
    zeros: Literal["", "masked", "undefined"]
    """The rows whose weights are 0: those with no score above -inf, or all that would be NaN."""
    ranges: tuple[int, ...] = ()
    """If there are masks, the first key that they leave a query, and the end of those keys."""
    name: str = "attention"

    @cached_property
    def _operands(self) -> list[MatrixOperand]:
        axes = ((ROW, K), (COLUMN, K), (K, COLUMN))
        return [
            MatrixOperand(self.formula, x, *pair)
            for x, pair in zip(self.operands, axes, strict=True)
        ]

    @property
    def _k_major(self) -> tuple[bool, ...]:
        return tuple(operand.k_major for operand in self._operands)

    def _fitting(self, device: Features) -> list[list[BlockShape]]:
        head_size = self.formula.extents[K]
        assert isinstance(head_size, int)
        return fitting(device, self.method, self.weighing, head_size, self._k_major)

    def variants(self, device: Features) -> Sequence[BlockShape]:
        matrices, exact = self._fitting(device)
        found = list(matrices or exact)
        if not algebra.is_below(self.formula.extents[COLUMN], 2 * _LEAST_PART * found[-1].keys):
            found.append(replace(found[-1], split=True))
        return [*found, exact[-1]] if found[0].method is Method.BF16X3 else found

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        extents = [algebra.evaluate(extent, sizes) for extent in self.formula.extents]
        (batch, rows, keys, _), cores, ranked = extents, device.performance.cores, []
        for blocks in self.variants(device):
            groups = batch * -(-rows // blocks.queries)
            parts = min(2 * cores // groups, keys // blocks.keys // _LEAST_PART)
            work = (groups, blocks.queries, keys, blocks.head_size)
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
        assert isinstance(blocks, BlockShape)
        return blocks.method, blocks.keys, blocks.head_size, blocks.team, option.parts

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, BlockShape)
        batch, rows, keys, head_size = self.formula.extents
        tiles, parts = batch * ceil_divide(rows, variant.queries), PARTS if variant.split else 1
        scores = tiles * ceil_divide(keys, variant.keys) * (variant.queries * variant.keys)
        body = partial(self._attend, variant)
        first = launch(self.name, variant.threads, tiles * parts, device, body)
        first = replace(first, points=scores, multiply_adds=scores * (2 * variant.head_size))
        if not variant.split:
            return [first]
        groups = ceil_divide(batch * rows * head_size, _COMBINE_THREADS)
        second = launch(
            "combine", _COMBINE_THREADS, groups, device, partial(self._combine_partials, variant)
        )
        return first, replace(second, points=batch * rows * head_size * parts)

    def _stage(self, blocks: BlockShape) -> tuple[list[SharedTile], list[Sum]]:
        device, k_tiles, method = pl.features(), blocks.k_tiles(self._k_major), blocks.method
        sizes = ((blocks.keys, blocks.step), (blocks.slice, blocks.keys))
        tiles = [blocks.tiling(*size, device) for size in sizes]
        if method is Method.REGISTERS:
            held = FLOAT16 if self.method is Method.FP16 else FLOAT32
            sums: list[Sum] = [registers.RegisterSum(tiling, FLOAT32) for tiling in tiles]
            fetched = [registers.shared_tile(k_tile, held) for k_tile in k_tiles[:3]]
            return [*fetched, registers.RegisterSharedTile(k_tiles[3], held)], sums

        def shared_tile(k_tile: KTile, own: Method) -> SharedTile:
            shelf = subgroups.shelf(staging.shared_tile_bytes(k_tile, own))
            kind = (staging.limb_dtype(method), staging.limbs(own))
            return subgroups.MatrixSharedTile(k_tile, *kind, shelf)

        board = subgroups.shelf(board_bytes(blocks, device))
        shared_tiles = list(map(shared_tile, k_tiles, [method, method, method, blocks.weighing]))
        return shared_tiles, [subgroups.SubgroupSum(tiling, board) for tiling in tiles]

    def _attend(self, blocks: BlockShape, group: IrValue) -> None:
        (queries, keys, values, weights), (scores, weighted) = self._stage(blocks)
        _, rows, columns, _ = self.formula.extents
        tiles = pl.size(ceil_divide(rows, blocks.queries))
        parts = pl.size(PARTS) if blocks.split else 1
        part, tile, batch = group % parts, group // parts % tiles, group // parts // tiles
        # The last tiles of a causal attention take longest, so they go first.
        tile = tiles - 1 - tile if self.ranges else tile
        own = blocks.queries * scores.team // blocks.threads
        counts = (own, own, blocks.queries * blocks.head_size // blocks.threads)
        running = _Running(*(pl.local(FLOAT32, count) for count in counts))
        fill_with_zeros(running.weights)
        fill_with_zeros(running.values)
        for i in range(own):
            running.tops[i] = -math.inf

        count = pl.size(ceil_divide(columns, blocks.keys))
        first, stop = [(part + i) * count // parts for i in (0, 1)] if blocks.split else (0, count)
        if self.ranges:
            first, stop = self._unmasked(blocks, (batch, tile, first), stop)

        def weigh(block: Position) -> list[IrValue]:
            where = (batch, tile, block)
            each = partial(self._weigh, blocks, where, scores.team, running, weights)
            return [each(*numbered) for numbered in enumerate(scores.shares())]

        def take(number: Position, factors: Sequence[IrValue]) -> None:
            weighted.clear()
            weighted.add(weights, values)
            switch(number, blocks.slices, partial(_accumulate, running, factors, weighted.shares()))

        run = self._whole if blocks.slices == 1 else partial(self._in_slices, blocks)
        run(_MainLoop(batch, tile, first, stop, queries, keys, values, scores, weigh, take))
        self._finish(blocks, (batch, tile, part), weighted, running)

    @pl.function
    def _unmasked(
        self, blocks: BlockShape, where: Where, stop: Position
    ) -> tuple[IrValue, IrValue]:
        """Of the blocks from `where` to before `stop`, those that the tile's queries need."""
        (batch, tile, first), (_, rows, columns, _) = where, self.formula.extents
        edges = (False, is_ragged(rows, blocks.queries), False, False)
        least, most = pl.index(pl.size(columns - 1)), pl.index(0)
        for start in rolled(0, blocks.queries, _RANGES_AT_ONCE):
            for row in pl.static(range(_RANGES_AT_ONCE)):
                span = Span((batch, tile * blocks.queries + start + row, 0, 0), ROW, 1, edges)
                lanes = Lanes(self.formula, span)
                low, high = (lanes.values(x)[0].cast(UINT32) for x in self.ranges)
                least = pl.select(lanes.masks[0] & (low < least), low, least)
                most = pl.select(lanes.masks[0] & (high > most), high, most)
        least, most = least // blocks.keys, (most + blocks.keys - 1) // blocks.keys
        first, stop = pl.index(first), pl.index(stop)
        return pl.select(least > first, least, first), pl.select(most < stop, most, stop)

    @pl.function
    def _whole(self, loop: _MainLoop) -> None:
        """The queries stay in shared memory, and each block is fetched while the last is used."""
        loop.queries.fetch(self._operands[0].reader(loop.queries, loop.batch, loop.tile, 0))
        self._fetch(loop.keys, loop.values, loop.batch, loop.first)
        loop.queries.commit()
        for block in rolled(loop.first, loop.stop):
            loop.keys.commit()
            loop.values.commit()
            pl.barrier()
            if block + 1 < loop.stop:
                self._fetch(loop.keys, loop.values, loop.batch, block + 1)
            loop.scores.clear()
            loop.scores.add(loop.queries, loop.keys)
            factors = loop.weigh(block)
            pl.barrier()
            loop.add(0, factors)
            pl.barrier()

    @pl.function
    def _in_slices(self, blocks: BlockShape, loop: _MainLoop) -> None:
        queries, keys, values = self._operands
        for block in rolled(loop.first, loop.stop):
            loop.scores.clear()
            for number in rolled(0, blocks.head_size // blocks.step):
                loop.queries.fill(queries.reader(loop.queries, loop.batch, loop.tile, number))
                loop.keys.fill(keys.reader(loop.keys, loop.batch, block, number))
                pl.barrier()
                loop.scores.add(loop.queries, loop.keys)
                pl.barrier()
            factors = loop.weigh(block)
            for number in rolled(0, blocks.slices):
                loop.values.fill(values.reader(loop.values, loop.batch, number, block))
                pl.barrier()
                loop.add(number, factors)
                pl.barrier()

    def _fetch(
        self, keys: SharedTile, values: SharedTile, batch: Position, block: Position
    ) -> None:
        keys.fetch(self._operands[1].reader(keys, batch, block, 0))
        values.fetch(self._operands[2].reader(values, batch, 0, block))

    def _weigh(
        self,
        blocks: BlockShape,
        where: Where,
        team: int,
        running: _Running,
        shared_tile: SharedTile,
        number: int,
        share: Share,
    ) -> IrValue:
        """Put a row's weights in `shared_tile`. Returns the factor for the earlier sums."""
        (batch, tile, block), (_, rows, columns, _) = where, self.formula.extents
        edges = (False, is_ragged(rows, blocks.queries), is_ragged(columns, blocks.keys), False)
        row, first = tile * blocks.queries + share.row, block * shared_tile.per_line
        scores = []
        for vector, products in share.vectors:
            span = Span((batch, row, first + vector, 0), COLUMN, shared_tile.width, edges)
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
            shared_tile.put(share.row, vector, list(map(self._defined, weights)))
        running.weights[number] = total
        return self._defined(factor)

    def _scaled(self, blocks: BlockShape, weight: IrValue) -> IrValue:
        """By a power of two, so that a row's weights sum to at most 1, and no sum overflows.

        Float16 values are too small for that, and float16 weights would lose their last bits.
        """
        on_matrices = blocks.method is not Method.REGISTERS
        if self.method is Method.FP16 or (on_matrices and pl.features().limb_dtype == FLOAT16):
            return weight
        count = pl.index(pl.size(self.formula.extents[COLUMN])).cast(FLOAT32).bitcast(UINT32)
        return weight * (0x7E800000 - (count & 0x7F800000)).bitcast(FLOAT32)

    def _defined(self, weight: IrValue) -> IrValue:
        """A row that will be 0 must not turn NaN on its way, unless a value is."""
        return (
            pl.select(arithmetic.isnan(weight), 0.0, weight)
            if self.zeros == "undefined"
            else weight
        )

    def _normaliser(self, total: IrValue) -> IrValue:
        factor = arithmetic.divide(pl.constant(1.0, FLOAT32), total)
        return pl.select(total == 0.0, 0.0, self._defined(factor)) if self.zeros else factor

    @pl.function
    def _finish(self, blocks: BlockShape, where: Where, weighted: Sum, running: _Running) -> None:
        (batch, tile, part), (_, rows, _, head_size) = where, self.formula.extents
        edges = (
            False,
            is_ragged(rows, blocks.queries),
            False,
            is_ragged(head_size, blocks.head_size),
        )
        shares = weighted.shares()  # only for their places
        for number, share in enumerate(shares):
            row = tile * blocks.queries + share.row
            total = pl.reduce_lanes(running.weights[number], add, weighted.team, 1)
            for limb, (i, (vector, lanes)) in product(
                range(blocks.slices), enumerate(share.vectors)
            ):
                taken = (limb * len(shares) + number) * len(share.vectors) + i
                sums = running.values.lanes(taken, len(lanes))
                vector += limb * blocks.slice // len(lanes)
                if not blocks.split:
                    span = Span((batch, row, 0, vector), K, len(sums), edges)
                    results = [x * self._normaliser(total) for x in sums]
                    Lanes(self.formula, span, [results]).write(self.epilogue)
                elif row < pl.size(rows):
                    line = (batch * pl.size(rows) + row) * pl.size(PARTS) + part
                    self._store_partial(blocks, line, vector, sums, [running.tops[number], total])

    @pl.function
    def _store_partial(
        self,
        blocks: BlockShape,
        line: Position,
        vector: Position,
        sums: list[IrValue],
        scale: list[IrValue],
    ) -> None:
        """A line for each row and part: its top score and weight in four places, then its sums."""
        lines = self.formula.extents[BATCH] * self.formula.extents[ROW] * PARTS
        scratch, pitch = (
            scratch_out(FLOAT32, lines * (4 + blocks.head_size)),
            1 + blocks.head_size // 4,
        )
        first = line * pitch + 1 + vector * (len(sums) // 4)
        for i in pl.static(range(len(sums) // 4)):
            scratch.store(first + i, sums[4 * i : 4 * i + 4])
        if vector == 0:
            scratch.store(line * pitch * 2, scale)

    @pl.function
    def _combine_partials(self, blocks: BlockShape, group: IrValue) -> None:
        batch, rows, _, head_size = map(pl.size, self.formula.extents)
        index, parts = group * _COMBINE_THREADS + pl.thread_index(), pl.size(PARTS)
        row, feature = index // head_size, index % head_size
        scratch, pitch = scratch_in(FLOAT32), 4 + blocks.head_size
        if row < batch * rows:
            top, total, result = [pl.constant(x, FLOAT32) for x in (-math.inf, 0.0, 0.0)]
            for line in range(row * parts, (row + 1) * parts):
                top = _greater(top, scratch.load(line * pitch)[0])
            for line in range(row * parts, (row + 1) * parts):
                own, weight = scratch.load(line * (pitch // 2), 2)
                factor = fast_exp(own - _shift(top))
                total = pl.fma(weight, factor, total)
                (partial_sum,) = scratch.load(line * pitch + 4 + feature)
                result = pl.fma(partial_sum, self._defined(factor), result)
            span = Span((row // rows, row % rows, 0, feature), K, 1, (False,) * 4)
            Lanes(self.formula, span, [[result * self._normaliser(total)]]).write(self.epilogue)


def _shift(top: IrValue) -> IrValue:
    """What is taken from scores. While all are masked, their weights are 0 and not NaN."""
    return pl.select(top == -math.inf, 0.0, top)


def _greater(a: IrValue, b: IrValue) -> IrValue:
    """A NaN may get lost here: its weight is NaN all the same."""
    return pl.select(b > a, b, a)


def _accumulate(
    running: _Running, factors: Sequence[IrValue], shares: Sequence[Share], limb: int
) -> None:
    pairs = zip(factors, shares, strict=True)
    news = [(factor, x) for factor, share in pairs for _, lanes in share.vectors for x in lanes]
    for i, (factor, new) in enumerate(news, limb * len(news)):
        running.values[i] = pl.fma(running.values[i], factor, new)
