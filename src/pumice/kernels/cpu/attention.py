"""Flash attention. A workgroup takes a block of queries through the keys, a block at a time.

Both products are tiles of registers. Between them, each row of a tile's scores becomes weights.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import add
from typing import cast

from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import FLOAT32, UINT32
from pumice.core.features import Features
from pumice.kernels.attention.softmax import greater, normaliser, shift_for, weight_scale
from pumice.kernels.attention.template import FEATURE, FlashAttentionTemplate
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.tiles import Block, Reader, Tile, by_heights, multiply, tile_for
from pumice.kernels.cpu.walks import At, Interval, Walk, across, part, whole
from pumice.kernels.matmul.operands import BATCH, COLUMN, ROW, K
from pumice.kernels.template import KernelPass
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.math.arithmetic import isnan
from pumice.lang.math.exponentials import fast_exp
from pumice.lang.value import IrValue, Position, earlier, later

_KEYS = 128  # of a block
_MOST_QUERIES, _MOST_FLOATS = 144, 144 * 256  # of a workgroup's queries, and of their sums too


@dataclass(frozen=True)
class CpuAttention(CpuTemplate[FlashAttentionTemplate]):
    def tiles(self, device: Features) -> tuple[Tile, Tile]:
        """Those of the scores and of the sums, which have the same rows."""
        first, second = (
            tile_for(device, FLOAT32, x) for x in (_KEYS, self.formula.extents[FEATURE])
        )
        rows = min(first.rows, second.rows)
        return first._replace(rows=rows), second._replace(rows=rows)

    def queries(self, device: Features) -> int:
        """Those of a workgroup."""
        height, rows = self.tiles(device)[0].rows, self.formula.extents[ROW]
        most = (
            min(_MOST_QUERIES, _MOST_FLOATS // max(cast(tuple[int, ...], self.formula.extents[K:])))
            // height
        )
        tiles = -(-rows // height) if isinstance(rows, int) else most
        return -(-tiles // -(-tiles // most)) * height

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        batch, rows, keys, k_size, features = self.formula.extents
        groups, scores = batch * ceil_divide(rows, self.queries(device)), batch * (rows + 4) * keys
        work = scores * (k_size * (len(self.work.factors) // 2) + features)
        return [
            self._launch(
                device, groups, lambda group: _Workgroup(self, group).run(), "", scores, work
            )
        ]


class _Workgroup:
    def __init__(self, template: CpuAttention, group: IrValue) -> None:
        self._work, self._extents = work, extents = template.work, template.formula.extents
        self._walk = walk = Walk(template.formula)
        self._tiles, count = template.tiles(pl.features()), template.queries(pl.features())
        self._k_size, self._features = k_size, features = cast(tuple[int, int], extents[K:])
        blocks, block = (
            pl.size(ceil_divide(extents[ROW], count)),
            partial(Block, walk, dtype=FLOAT32),
        )
        self._batch = walk.index(group // blocks, extents[BATCH])
        self._rows = part(group % blocks, count, extents[ROW])
        self._queries = [
            block(x, (ROW, K), (count, k_size), is_left=True) for x in work.factors[::2]
        ]
        self._keys = [
            block(x, (COLUMN, K), (_KEYS, k_size), is_left=False) for x in work.factors[1::2]
        ]
        self._values = block(work.values, (FEATURE, COLUMN), (features, _KEYS), is_left=False)
        self._pitch = features + -features % (self._tiles[1].vectors * walk.width)
        self._line = _KEYS + self._tiles[0].vectors * walk.width
        self._scores = [pl.shared(FLOAT32, self._tiles[0].rows * self._line) for _ in self._keys]
        self._sums, self._tops = pl.shared(FLOAT32, count * self._pitch), pl.shared(FLOAT32, count)
        self._totals = pl.shared(FLOAT32, count * walk.width)
        """A row's is the sum of its lanes."""
        self._scale = weight_scale(pl.size(extents[COLUMN]))

    def _at(self, line: Position, pitch: int, first: Position = 0) -> IrValue:
        return line * pitch + first + pl.thread_index()

    @pl.function
    def run(self) -> None:
        rows, width, height = self._rows, self._walk.width, self._tiles[0].rows
        position, count = [self._batch, 0, 0, 0, 0], pl.index(rows.stop - rows.first)
        for queries in self._queries:
            queries.fill(position, rows, whole(self._k_size))
        for row in rolled(0, count):
            self._tops[row], self._totals[self._at(row, width)] = -math.inf, 0.0
            for start in rolled(0, self._pitch, width):
                self._sums[self._at(row, self._pitch, start)] = 0.0
        first, stop = self._needed(0, count)
        for start in range(first // width * width, stop, _KEYS):
            keys = Interval(start, earlier(start + _KEYS, stop))
            for block in self._keys:
                block.fill(position, keys, whole(self._k_size))
            self._values.fill(position, whole(self._features), keys)
            for row in rolled(0, count, height):
                self._attend(row, earlier(count - row, height), keys)
        for row in rolled(0, count):
            self._finish(row)

    def _row(self, row: Position) -> Term:
        return self._walk.index(self._rows.first + row, self._extents[ROW])

    def _range(self, row: Position) -> list[IrValue]:
        point = self._walk.point([self._batch, self._row(row), 0, 0, 0])
        return [point.value(x).cast(UINT32) for x in self._work.ranges]

    @pl.function
    def _needed(self, row: Position, count: IrValue) -> tuple[IrValue, IrValue]:
        """The first key that any of these rows has a weight for, and the end."""
        first, stop = pl.index(0), pl.index(pl.size(self._extents[COLUMN]))
        if self._work.ranges:
            first, stop = stop, first
            for i in rolled(0, count):
                own, _, end = self._range(row + i)
                first, stop = earlier(first, own), later(stop, end)
        return first, earlier(stop, pl.size(self._extents[COLUMN]))

    @pl.function
    def _attend(self, row: Position, count: IrValue, keys: Interval) -> None:
        (scores, sums), width, (first, stop) = (
            self._tiles,
            self._walk.width,
            self._needed(row, count),
        )
        if first < keys.stop and stop > keys.first:
            length = earlier(stop, keys.stop) - keys.first
            for start in rolled(0, length, scores.vectors * width):
                for number in pl.static(range(len(self._keys))):
                    by_heights(
                        scores,
                        self._extents[ROW],
                        count,
                        partial(self._score, number, row, start, length),
                    )
            for i in rolled(0, count):
                self._weigh(row + i, i, pl.index(keys.first), length)
            for start in rolled(0, self._pitch, sums.vectors * width):
                by_heights(sums, self._extents[ROW], count, partial(self._add, row, start, length))

    def _panel(self, block: Block, tile: Tile, start: Position, length: Position) -> Reader:
        """Its vectors past `length` repeat the last."""
        width = self._walk.width
        last = pl.index((length - 1) // width * width)
        starts = [earlier(start + i * width, last) for i in range(tile.vectors)]
        return lambda i, k: block.read(starts[i] + pl.thread_index(), k)

    def _slots(self, tile: Tile, line: Position, pitch: int, start: Position) -> list[IrValue]:
        return [
            self._at(line + i, pitch, start + j * self._walk.width)
            for i, j in product(*map(range, tile))
        ]

    def _score(
        self,
        number: int,
        row: Position,
        start: Position,
        length: IrValue,
        first: Position,
        tile: Tile,
    ) -> None:
        slots, queries = self._slots(tile, first, self._line, start), self._queries[number]
        right, zeros = (
            self._panel(self._keys[number], tile, start, length),
            [pl.constant(0, FLOAT32)] * len(slots),
        )
        sums = multiply(
            tile, lambda i, k: queries.read(row + first + i, k), right, self._k_size, zeros
        )
        for slot, x in zip(slots, sums, strict=True):
            self._scores[number][slot] = x

    def _add(
        self, row: Position, start: Position, length: IrValue, first: Position, tile: Tile
    ) -> None:
        slots, weights = self._slots(tile, row + first, self._pitch, start), self._scores[0]
        right, old = (
            self._panel(self._values, tile, start, self._features),
            [self._sums[x] for x in slots],
        )
        sums = multiply(
            tile, lambda i, k: weights[(first + i) * self._line + k], right, length, old
        )
        for slot, x in zip(slots, sums, strict=True):
            self._sums[slot] = x

    @pl.function
    def _mask(
        self,
        row: Position,
        line: Position,
        first: IrValue,
        length: IrValue,
        ends: Sequence[IrValue],
    ) -> IrValue:
        """Make scores of a row's products, and give the greatest. With `ends`, no mask is read."""
        walk, work, width, columns = self._walk, self._work, self._walk.width, self._extents[COLUMN]
        own, top = self._row(row), pl.constant(-math.inf, FLOAT32)
        for start in rolled(0, length, width):
            slot, key = self._at(line, self._line, start), first + start + pl.thread_index()
            column = (
                walk.index((first + start) // width, ceil_divide(columns, width)) * width
                + walk.lane
            )
            inside = start + pl.thread_index() < length
            point = walk.point(
                [self._batch, own, At(column, inside), 0, 0], [x[slot] for x in self._scores]
            )
            score = point.value(cast(int, work.plain) if ends else work.score)
            if ends:
                inside &= (key >= ends[0]) & (key < ends[1])
            score = pl.select(inside, score, 0.0 if work.zeros is None else -math.inf)
            if work.zeros == "undefined":  # the row will be 0, and must not turn NaN on its way
                spoils, total = isnan(score) | (score == math.inf), self._at(row, width)
                self._totals[total] = pl.select(spoils, math.nan, self._totals[total])
                score = pl.select(spoils, -math.inf, score)
            self._scores[0][slot], top = score, greater(top, score)
        return top

    @pl.function
    def _weigh(self, row: Position, line: Position, first: IrValue, length: IrValue) -> None:
        work, width, top = self._work, self._walk.width, pl.constant(0, FLOAT32)
        mask = partial(self._mask, row, line, first, length)
        if work.ranges and work.plain is not None:
            begin, touched, end = self._range(row)
            if touched >= earlier(end, first + length):  # noqa: SIM108, as that would run both
                top = mask((begin, end))
            else:
                top = mask(())
        else:
            top = mask(())
        if work.zeros is not None:
            before, total = self._tops[row], pl.constant(0, FLOAT32)
            self._tops[row] = top = greater(before, across(top, greater))
            for start in rolled(0, length, width):
                slot = self._at(line, self._line, start)
                self._scores[0][slot] = weight = (
                    fast_exp(self._scores[0][slot] - shift_for(top)) * self._scale
                )
                total += weight
            factor, slot = (
                pl.select(top > before, fast_exp(before - top), 1.0),
                self._at(row, width),
            )
            self._totals[slot] = pl.fma(self._totals[slot], factor, total)
            for start in rolled(0, self._pitch, width):
                self._sums[self._at(row, self._pitch, start)] *= factor

    @pl.function
    def _finish(self, row: Position) -> None:
        walk, work, width, own = self._walk, self._work, self._walk.width, self._row(row)
        factor, vectors = pl.constant(1, FLOAT32), -(-self._features // width)
        if work.zeros is not None:
            factor = normaliser(across(self._totals[self._at(row, width)], add), work.zeros)
            results = [self._tops[row], factor * self._scale]
            walk.point([self._batch, own, 0, 0, 0], results).write(work.statistics)
        for vector in rolled(0, vectors):
            feature = walk.checked(walk.index(vector, vectors) * width + walk.lane, self._features)
            result = self._sums[self._at(row, self._pitch, vector * width)] * factor
            walk.point([self._batch, own, 0, 0, feature], [result]).write(work.epilogue)
