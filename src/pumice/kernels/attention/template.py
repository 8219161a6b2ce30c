"""Flash attention: the scores, their softmax and the weighted sum of values, in one kernel.

A workgroup takes a tile of queries through the keys, a block at a time, so no score goes through
memory. In the domain, rows are queries, columns are keys, K counts the features of both, and the
last axis those of the values. Without the softmax, the same kernel computes attention's gradients.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import FLOAT16, FLOAT32, UINT32
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.attention.block_shapes import BlockShape, Operands, fitting
from pumice.kernels.attention.main_loop import MainLoop, Where
from pumice.kernels.attention.softmax import (
    OnlineSoftmax,
    Zeros,
    greater,
    normaliser,
    shift_for,
    weight_scale,
)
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
from pumice.lang.frontend.decorators import inner
from pumice.lang.math.exponentials import fast_exp
from pumice.lang.mma.rows import Rows, Shares
from pumice.lang.mma.tiles import Method
from pumice.lang.value import Condition, IrValue, Position, earlier, later

FEATURE = 4

_LEAST_PART = 4  # blocks of keys
_BUSY = 8  # the subgroups that a split gives each core
_COMBINE_THREADS = 128
_SLACK = 5.0  # of float16 weights, which then reach 150
_BAND = 16  # heads, whose keys the cache holds together
_HEAD = 4  # the floats before a part's sums: its top and its total
_NEVER = 2**32 - 1


class _Keys(NamedTuple):
    """Of a tile of queries."""

    first: IrValue
    stop: IrValue
    """Of those that any needs."""
    first_plain: IrValue
    stop_plain: IrValue
    """Of those that all need, and no mask touches."""
    changed: IrValue
    """Not 0 if a mask does more for some query than to hide the keys outside its range."""


@dataclass(frozen=True)
class FlashAttentionTemplate:
    formula: Formula
    factors: tuple[int, ...]
    """The queries and the keys of each product."""
    values: int
    score: int
    """It takes the products as its results, as `epilogue` takes the weighted sum."""
    plain: int | None
    """The same where no mask has an effect, if it then needs no position."""
    epilogue: tuple[Write, ...]
    method: Method
    weighing: Method
    """That of the weights, which may need limbs where the other operands are float16."""
    zeros: Zeros | None
    """None if there is no softmax, and the scores are the weights."""
    ranges: tuple[int, ...] = ()
    """A query's first key with any weight, the next that a mask touches, and the end."""
    statistics: tuple[Write, ...] = ()
    """They take a row's top, and the reciprocal of its total, as their results."""
    name: str = "attention"

    @cached_property
    def _operands(self) -> list[MatrixOperand]:
        axes = [(ROW, K), (COLUMN, K)] * (len(self.factors) // 2) + [(FEATURE, COLUMN)]
        pairs = zip((*self.factors, self.values), axes, strict=True)
        return [MatrixOperand(self.formula, x, *pair) for x, pair in pairs]

    # Choosing

    def _fitting(self, device: Features) -> tuple[list[BlockShape], list[BlockShape]]:
        sizes = cast(tuple[int, int], self.formula.extents[K:])
        k_major = tuple(operand.k_major for operand in self._operands)
        return fitting(
            device, Operands(self.method, self.weighing, *sizes, k_major, self.zeros is None)
        )

    def variants(self, device: Features) -> Sequence[BlockShape]:
        matrices, exact = self._fitting(device)
        found, least = (matrices or exact)[:2], (matrices or exact)[-1]
        is_short = algebra.is_below(self.formula.extents[COLUMN], 2 * _LEAST_PART * least.keys)
        if self.zeros is not None and not is_short:
            found.append(replace(least, split=True))
        return [*found, exact[-1]] if found[0].method is Method.BF16X3 else found

    def _tiles(self, blocks: BlockShape) -> tuple[Term, Term, Term]:
        """How many there are of each of `Where`, but for the parts."""
        batch, rows, _, _, features = self.formula.extents
        return batch, ceil_divide(rows, blocks.queries), ceil_divide(features, blocks.features)

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        rows, keys = (algebra.evaluate(x, sizes) for x in self.formula.extents[ROW:K])
        cores, ranked = device.performance.cores, []
        busy = _BUSY * (device.subgroup_size or device.performance.subgroup_size)
        for blocks in self.variants(device):
            groups = algebra.evaluate(algebra.product(self._tiles(blocks)), sizes)
            room = cores * max(busy // blocks.threads, 2) // groups
            parts = min(room, keys // blocks.keys // _LEAST_PART)
            work = (groups, blocks.queries, keys, blocks.head_size)
            is_idle = rows <= blocks.queries or 4 * groups <= cores * busy // blocks.threads
            is_split_useful = parts > 1 and is_idle
            if tile_shapes.is_worthwhile(blocks.method, work) and is_split_useful >= blocks.split:
                is_wasteful = -rows % blocks.queries >= max(blocks.queries // 2, rows // 4)
                is_wasteful |= groups < cores
                # With masks, two warpgroups need so many registers that a core holds one such pair.
                is_wasteful |= bool(blocks.stages and self.ranges)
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
        return replace(blocks, queries=0, threads=0, holds_queries=False), option.parts

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, BlockShape)
        batch, rows, keys, _, features = self.formula.extents
        tiles, parts = algebra.product(self._tiles(variant)), PARTS if variant.split else 1
        scores = tiles * ceil_divide(keys, variant.keys) * (variant.queries * variant.keys)
        depth = variant.head_size * (len(self.factors) // 2) + variant.features
        body = partial(self._attend, variant)
        first = launch(self.name, variant.threads, tiles * parts, device, body)
        first = replace(first, points=scores, multiply_adds=scores * depth)
        if not variant.split:
            return [first]
        groups = ceil_divide(batch * rows * features, _COMBINE_THREADS)
        second = launch(
            "combine", _COMBINE_THREADS, groups, device, partial(self._combine_partials, variant)
        )
        return first, replace(second, points=batch * rows * features * parts)

    # The kernels

    def _locate(self, blocks: BlockShape, group: IrValue) -> Where:
        batch, tiles, slabs = map(pl.size, self._tiles(blocks))
        parts = pl.size(PARTS) if blocks.split else 1
        part, slab, rest = group % parts, group // parts % slabs, group // parts // slabs
        if not self.ranges:
            return Where(rest // tiles, rest % tiles, slab, part)
        # The last tiles of a causal attention take longest, so in each band of heads they go first.
        first, rest = rest // (tiles * _BAND) * _BAND, rest % (tiles * _BAND)
        height = earlier(pl.index(_BAND), batch - first)
        return Where(first + rest % height, tiles - 1 - rest // height, slab, part)

    def _attend(self, blocks: BlockShape, group: IrValue) -> None:
        where, columns = self._locate(blocks, group), self.formula.extents[COLUMN]
        loop = MainLoop(blocks, self._operands, self.method, where)
        first: Position = 0
        stop, keys = pl.size(ceil_divide(columns, blocks.keys)), None
        if blocks.split:
            first, stop = [(where.part + i) * stop // pl.size(PARTS) for i in (0, 1)]
        if self.ranges:
            keys = self._unmasked(blocks, where)
            first = later(pl.index(first), keys.first // blocks.keys)
            stop = earlier(pl.index(stop), (keys.stop + blocks.keys - 1) // blocks.keys)
        score = partial(self._scores, blocks, where, loop.scores, keys)
        if self.zeros is None:
            loop.run(first, stop, score)
        else:
            slack = _SLACK if blocks.method is Method.FP16 else 0.0
            softmax = OnlineSoftmax(loop.result, self.zeros, slack, self._scale(blocks))
            loop.run(first, stop, lambda block: softmax.weights(score(block)))
            self._normalise(blocks, where, loop.result, softmax)
        if blocks.split:
            loop.sums.drain(partial(self._store_partial, blocks, where), 4)
        else:
            width = self.formula.store_width(self.epilogue, FEATURE)
            loop.sums.drain(partial(self._finish, blocks, where), width)

    def _edges(self, blocks: BlockShape, axis: int = ROW) -> list[bool]:
        """Along the rows and `axis`, whether a tile may lie past the end."""
        tile = {COLUMN: blocks.keys, FEATURE: blocks.features, ROW: blocks.queries}
        extents = enumerate(self.formula.extents)
        return [i in (ROW, axis) and is_ragged(extent, tile[i]) for i, extent in extents]

    @pl.function
    def _unmasked(self, blocks: BlockShape, where: Where) -> _Keys:
        """Each subgroup reads the ranges of all the tile's queries, and so needs no barrier."""
        size, columns = pl.features().subgroup_size, self.formula.extents[COLUMN]
        team = min(size, blocks.queries) if size and blocks.threads % size == 0 else 1
        found = [pl.index(x) for x in (pl.size(columns - 1), 0, 0, _NEVER, 0)]
        folds = (earlier, later, later, earlier, later)
        for turn in inner(blocks.queries // team):
            row = where.queries * blocks.queries + turn * team + pl.thread_index() % team
            first, touched, stop, inside = self._range(blocks, where, row)
            own = first, stop, first, earlier(touched, stop), (touched < stop).cast(UINT32)
            each = zip(folds, found, own, strict=True)
            found = [pl.select(inside, fold(old, new), old) for fold, old, new in each]
        return _Keys(*(pl.reduce_lanes(*pair, team, 1) for pair in zip(found, folds, strict=True)))

    def _range(self, blocks: BlockShape, where: Where, row: Position) -> list[IrValue]:
        """A query's `ranges`, and whether it exists."""
        lanes = Lanes(self.formula, Span((where.batch, row, 0, 0, 0), ROW, 1, self._edges(blocks)))
        return [*(lanes.values(x)[0].cast(UINT32) for x in self.ranges), lanes.masks[0]]

    @pl.function
    def _scores(
        self,
        blocks: BlockShape,
        where: Where,
        products: Sequence[Rows],
        keys: _Keys | None,
        block: Position,
    ) -> Shares:
        """Most blocks need no mask. Most others need only each query's range."""
        start, columns = pl.index(block) * blocks.keys, self.formula.extents[COLUMN]
        is_inside: Condition = True
        if keys:
            is_inside = (start >= keys.first_plain) & (start + blocks.keys <= keys.stop_plain)
        elif is_ragged(columns, blocks.keys):
            is_inside = start + blocks.keys <= pl.size(columns)
        shares = [*zip(*(rows.values() for rows in products), strict=True)]
        masked = partial(self._masked_scores, blocks, where, products[0], block, shares)
        if self.plain is None:
            return masked()
        scores = [*map(self._plain_scores, shares)]
        if not is_inside:
            clipped = partial(self._clipped, blocks, where, products[0], start, scores)
            scores = masked() if keys and keys.changed != 0 else clipped()
        return scores

    def _clipped(
        self, blocks: BlockShape, where: Where, rows: Rows, start: IrValue, scores: Shares
    ) -> Shares:
        width, found = rows.width, []
        for (row, vectors), share in zip(rows.places(), scores, strict=True):
            first, stop = pl.index(0), pl.size(self.formula.extents[COLUMN])
            if self.ranges:
                first, _, stop, _ = self._range(blocks, where, where.queries * blocks.queries + row)
            keys = (
                vector * width + i + (start - first) for vector in vectors for i in range(width)
            )
            pairs = zip(keys, share, strict=True)
            found.append([pl.select(key < stop - first, x, -math.inf) for key, x in pairs])
        return found

    def _plain_scores(self, products: Sequence[list[IrValue]]) -> list[IrValue]:
        span = Span((0,) * 5, COLUMN, len(products[0]), (False,) * 5, is_whole=True)
        return Lanes(self.formula, span, products).values(cast(int, self.plain))

    def _masked_scores(
        self,
        blocks: BlockShape,
        where: Where,
        rows: Rows,
        block: Position,
        shares: Sequence[Sequence[list[IrValue]]],
    ) -> Shares:
        width, edges, found = rows.width, self._edges(blocks, COLUMN), []
        first, outside = block * (blocks.keys // width), 0 if self.zeros is None else -math.inf
        for (row, vectors), products in zip(rows.places(), shares, strict=True):
            row, scores = where.queries * blocks.queries + row, []
            for i, vector in enumerate(vectors):
                span = Span((where.batch, row, first + vector, 0, 0), COLUMN, width, edges)
                own = [values[i * width :][:width] for values in products]
                scores += Lanes(self.formula, span, own).values_or(self.score, outside)
            found.append(scores)
        return found

    def _scale(self, blocks: BlockShape) -> IrValue | None:
        """Float16 values are too small to need one, and float16 weights would lose bits."""
        on_matrices = blocks.method is not Method.REGISTERS
        if self.method is Method.FP16 or (on_matrices and pl.features().limb_dtype == FLOAT16):
            return None
        return weight_scale(pl.size(self.formula.extents[COLUMN]))

    @pl.function
    def _normalise(
        self, blocks: BlockShape, where: Where, result: Rows, softmax: OnlineSoftmax
    ) -> None:
        """A part leaves that to `_combine_partials`."""
        totals = softmax.totals()
        if not blocks.split:
            result.scale([normaliser(total, self.zeros or "") for total in totals])
        if blocks.split or self.statistics:
            for (row, vectors), top, total in zip(
                result.places(), softmax.tops, totals, strict=True
            ):
                row = where.queries * blocks.queries + row
                if (vectors[0] + where.features == 0) & (row < pl.size(self.formula.extents[ROW])):
                    if blocks.split:
                        self._partials(blocks).store(
                            self._line(blocks, where, row) * 2, [top, total]
                        )
                    else:
                        self._write_statistics(blocks, where.batch, row, top, total)

    def _write_statistics(
        self, blocks: BlockShape, batch: Position, row: Position, top: IrValue, total: IrValue
    ) -> None:
        factor, scale = normaliser(total, self.zeros or ""), self._scale(blocks)
        results = [[top], [factor if scale is None else factor * scale]]
        span = Span((batch, row, 0, 0, 0), ROW, 1, (False,) * 5)
        Lanes(self.formula, span, results).write(self.statistics)

    def _finish(
        self, blocks: BlockShape, where: Where, row: Position, vector: Position, sums: list[IrValue]
    ) -> None:
        vector = where.features * (blocks.features // len(sums)) + vector
        position = (where.batch, where.queries * blocks.queries + row, 0, 0, vector)
        span = Span(position, FEATURE, len(sums), self._edges(blocks, FEATURE))
        Lanes(self.formula, span, [sums]).write(self.epilogue)

    # A split stores a line for each row and part

    def _pitch(self, blocks: BlockShape) -> int:
        return _HEAD + cast(int, self._tiles(blocks)[2]) * blocks.features

    def _partials(self, blocks: BlockShape) -> pl.GlobalTensor:
        lines = self.formula.extents[BATCH] * self.formula.extents[ROW] * PARTS
        return scratch_out(FLOAT32, lines * self._pitch(blocks))

    def _line(self, blocks: BlockShape, where: Where, row: Position) -> Position:
        """Its start, in vectors of four."""
        line = (where.batch * pl.size(self.formula.extents[ROW]) + row) * pl.size(
            PARTS
        ) + where.part
        return line * (self._pitch(blocks) // 4)

    @pl.function
    def _store_partial(
        self, blocks: BlockShape, where: Where, row: Position, vector: Position, sums: list[IrValue]
    ) -> None:
        row, first = where.queries * blocks.queries + row, where.features * (blocks.features // 4)
        if row < pl.size(self.formula.extents[ROW]):
            self._partials(blocks).store(self._line(blocks, where, row) + 1 + first + vector, sums)

    @pl.function
    def _combine_partials(self, blocks: BlockShape, group: IrValue) -> None:
        batch, rows, _, _, features = map(pl.size, self.formula.extents)
        index, parts = group * _COMBINE_THREADS + pl.thread_index(), pl.size(PARTS)
        row, feature = index // features, index % features
        scratch, pitch = scratch_in(FLOAT32), self._pitch(blocks)
        if row < batch * rows:
            top, total, result = [pl.constant(x, FLOAT32) for x in (-math.inf, 0.0, 0.0)]
            for line in range(row * parts, (row + 1) * parts):
                top = greater(top, scratch.load(line * pitch)[0])
            for line in range(row * parts, (row + 1) * parts):
                own, weight = scratch.load(line * (pitch // 2), 2)
                factor = fast_exp(own - shift_for(top))
                total = pl.fma(weight, factor, total)
                result = pl.fma(scratch.load(line * pitch + _HEAD + feature)[0], factor, result)
            span = Span((row // rows, row % rows, 0, 0, feature), FEATURE, 1, (False,) * 5)
            result *= normaliser(total, self.zeros or "")
            Lanes(self.formula, span, [[result]]).write(self.epilogue)
            if self.statistics and feature == 0:
                self._write_statistics(blocks, row // rows, row % rows, top, total)
