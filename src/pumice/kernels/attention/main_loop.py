"""A workgroup's way through the blocks of keys, and where it keeps its operands meanwhile."""

from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple, cast

from pumice.core.dtypes import FLOAT16, FLOAT32
from pumice.kernels.attention.block_shapes import BlockShape
from pumice.kernels.matmul.operands import MatrixOperand
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled, switch
from pumice.lang.mma import registers, staging, subgroups
from pumice.lang.mma.rows import Layout, MatrixRows, RegisterRows, Rows, ScatteredTile, Shares
from pumice.lang.mma.subgroups import HeldTile, MatrixSharedTile, SubgroupSum
from pumice.lang.mma.tiles import Fetch, Method, Operand, SharedTile, Sum, Tiling
from pumice.lang.mma.warpgroups import RingSharedTile, WarpgroupSum, await_commits
from pumice.lang.value import Position

Weigh = Callable[[Position], Shares]
"""From the number of a block whose products are summed, its weights."""


class Where(NamedTuple):
    """A workgroup's share of the work. All but `batch` count tiles, or blocks."""

    batch: Position
    queries: Position
    features: Position
    part: Position


class _Stream(NamedTuple):
    operand: MatrixOperand
    tile: SharedTile


class MainLoop:
    """`scores` has the rows of each product of queries and keys, and `result` those of the sums."""

    def __init__(
        self, blocks: BlockShape, operands: Sequence[MatrixOperand], method: Method, where: Where
    ) -> None:
        """`method` is the fastest that would be precise enough."""
        self._blocks, self._where, device = blocks, where, pl.features()
        k_major, width = tuple(x.k_major for x in operands), blocks.step or blocks.features
        self._scoring = blocks.tiling(blocks.keys, blocks.step or blocks.head_size, device)
        weighing, whole = (blocks.tiling(x, blocks.keys, device) for x in (width, blocks.features))
        tilings = [self._scoring] * (len(operands) // 2) + [weighing] * blocks.sums_apart + [whole]
        if blocks.method is Method.REGISTERS:
            tiles, sums, rows = self._on_registers(k_major, tilings, method)
        else:
            tiles, sums, rows = self._on_matrices(k_major, tilings)
        *factors, self._values = map(_Stream, operands, tiles)
        self._queries, self._keys, count = factors[::2], factors[1::2], len(operands) // 2
        self._lefts: list[Operand] = [x.tile for x in self._queries]
        self._products, self._weighted, self.sums = sums[:count], sums[count], sums[-1]
        self.scores, self._weighted_rows, self.result = rows[:count], rows[count], rows[-1]
        self.sums.clear()

    def _on_registers(
        self, k_major: tuple[bool, ...], tilings: Sequence[Tiling], method: Method
    ) -> tuple[Sequence[SharedTile], Sequence[Sum], Sequence[Rows]]:
        held = FLOAT16 if method is Method.FP16 else FLOAT32
        self._weights: Operand = registers.RegisterSharedTile(self._blocks.weights, held)
        tiles = [registers.shared_tile(k_tile, held) for k_tile in self._blocks.k_tiles(k_major)]
        sums = [registers.RegisterSum(tiling, FLOAT32) for tiling in tilings]
        return tiles, sums, [*map(RegisterRows, sums)]

    def _on_matrices(
        self, k_major: tuple[bool, ...], tilings: Sequence[Tiling]
    ) -> tuple[Sequence[SharedTile], Sequence[Sum], Sequence[Rows]]:
        blocks, layout = self._blocks, Layout()
        kind = HeldTile if subgroups.matrix_shape().converts else ScatteredTile
        limbs = staging.limb_dtype(blocks.method), staging.limbs(blocks.weighing)
        self._weights = kind(tilings[-1], *limbs)
        shelf = subgroups.shelf(blocks.shelf_bytes(k_major, pl.features()))
        pairs = zip(blocks.k_tiles(k_major), blocks.places(k_major), strict=True)
        tiles = [staging.matrix_tile(x, self._scoring, shelf.after(at.start)) for x, at in pairs]
        sums = [staging.matrix_sum(tiling, shelf, FLOAT32) for tiling in tilings]
        return tiles, sums, [MatrixRows(total, layout) for total in sums]

    def run(self, first: Position, stop: Position, weigh: Weigh) -> None:
        """Afterwards `sums` may be drained. The block `first` exists, even if it is `stop`."""
        whole = self._in_a_ring if self._blocks.stages else self._in_turns
        (self._in_slices if self._blocks.step else whole)(first, stop, weigh)
        pl.barrier()

    @pl.function
    def _in_turns(self, first: Position, stop: Position, weigh: Weigh) -> None:
        """The values are fetched while the keys are in use, and then the other way round."""
        self._fetch_keys(first)
        self._fill_queries(0)
        if self._blocks.holds_queries:
            pl.barrier()
            self._hold_queries()
            pl.barrier()
        _commit(self._keys)
        for block in rolled(first, stop):
            self._values.tile.fetch(self._read_values(block, 0))
            pl.barrier()
            self._clear_products()
            self._multiply()
            self.scores[0].put(weigh(block), self._weights)
            _commit([self._values])
            # Under a branch, the fetched keys would take their registers all the way round.
            self._fetch_keys(pl.select(block + 1 < stop, block + 1, block))
            pl.barrier()
            self._add(0)
            _commit(self._keys)

    @pl.function
    def _in_a_ring(self, first: Position, stop: Position, weigh: Weigh) -> None:
        """The next block arrives in one stage while the other is in use."""
        self._fill_queries(0)
        self._load(first)
        for block in rolled(first, stop):
            await_commits(0)
            pl.barrier()
            self._turn(block)
            self._clear_products()
            self._multiply()
            if block + 1 < stop:
                self._load(block + 1)
            _settle(self._products)
            self.scores[0].put(weigh(block), self._weights)
            self._turn(block)
            self._add(0)
            _settle([self.sums])
        await_commits(0)

    @pl.function
    def _in_slices(self, first: Position, stop: Position, weigh: Weigh) -> None:
        blocks = self._blocks
        for block in rolled(first, stop):
            self._clear_products()
            for number in rolled(0, blocks.head_size // blocks.step):
                self._fill_queries(number)
                for operand, tile in self._keys:
                    tile.fill(operand.reader(tile, self._where.batch, block, number))
                pl.barrier()
                self._multiply()
                pl.barrier()
            self.scores[0].put(weigh(block), self._weights)
            for number in rolled(0, blocks.features // blocks.step):
                self._values.tile.fill(self._read_values(block, number))
                pl.barrier()
                self._add(number)
                pl.barrier()

    def _fill_queries(self, number: Position) -> None:
        for operand, tile in self._queries:
            tile.fill(operand.reader(tile, self._where.batch, self._where.queries, number))

    def _hold_queries(self) -> None:
        row = cast(SubgroupSum, self.sums).row
        tiles = (cast(MatrixSharedTile, x.tile) for x in self._queries)
        self._lefts = [HeldTile.of(tile, self._scoring, row) for tile in tiles]

    def _fetch_keys(self, block: Position) -> None:
        for operand, tile in self._keys:
            tile.fetch(operand.reader(tile, self._where.batch, block, 0))

    def _read_values(self, block: Position, number: Position) -> Fetch:
        (operand, tile), where = self._values, self._where
        slices = self._blocks.features // tile.k_tile.extent
        return operand.reader(tile, where.batch, where.features * slices + number, block)

    def _turn(self, block: Position) -> None:
        for _, tile in (*self._keys, self._values):
            cast(RingSharedTile, tile).stage = block % self._blocks.stages

    def _load(self, block: Position) -> None:
        self._turn(block)
        self._fetch_keys(block)
        self._values.tile.fetch(self._read_values(block, 0))
        _commit([*self._keys, self._values])

    def _clear_products(self) -> None:
        for total in self._products:
            total.clear()

    def _multiply(self) -> None:
        for total, left, keys in zip(self._products, self._lefts, self._keys, strict=True):
            total.add(left, keys.tile)

    def _add(self, number: Position) -> None:
        """The `number`-th slice of the weighted values."""
        if not self._blocks.sums_apart:
            return self.sums.add(self._weights, self._values.tile)
        self._weighted.clear()
        self._weighted.add(self._weights, self._values.tile)
        news = self._weighted_rows.values()

        def take(which: int) -> None:
            part = slice(which * len(news[0]), (which + 1) * len(news[0]))
            pairs = zip(self.result.values(part), news, strict=True)
            self.result.assign([[*map(add, *pair)] for pair in pairs], part)

        return switch(number, self._blocks.features // self._values.tile.k_tile.extent, take)


def _commit(streams: Sequence[_Stream]) -> None:
    for stream in streams:
        stream.tile.commit()


def _settle(sums: Sequence[Sum]) -> None:
    for total in sums:
        cast(WarpgroupSum, total).settle()
