"""The tile matmul on registers, which every device can run."""

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT32, DType
from pumice.core.features import Features
from pumice.ir.kernel import Bytes, Op
from pumice.ir.types import VECTOR_BYTES, VectorType
from pumice.lang.frontend.decorators import function, inner, static, switch
from pumice.lang.memory import local, pack, shared, unpack
from pumice.lang.mma.tiles import (
    Drain,
    Fetch,
    KTile,
    Method,
    Operand,
    SharedTile,
    Tiling,
    fill_with_zeros,
)
from pumice.lang.threads import thread_index
from pumice.lang.tracing import builder, features
from pumice.lang.value import IrValue, Position, fma

WIDTH = 4


PACKINGS = {1: "", 2: ", paired", 4: ", int8"}
"""How reports name them."""


def packing(method: Method, device: Features) -> int:
    """How many operands share a word, where registers stand in for `method`."""
    takes_pairs = device.half_dots or device.performance.packs_float16
    if method is Method.FP16 and FLOAT16 not in device.emulated and takes_pairs:
        return 2
    return 4 if method is Method.INT8 else 1


def shared_tile_bytes(k_tile: KTile) -> int:
    """Each line is padded by one vector, against bank conflicts."""
    return k_tile.k_size // k_tile.packing * (k_tile.extent // WIDTH + 1) * VECTOR_BYTES


class RegisterSharedTile(SharedTile):
    """It has a row of cells for each position along K, so a K-major operand is transposed.

    A cell is one number or, in a packed K-tile, a word with those of several positions along K.
    A K-tile of int8 is K-major.
    """

    def __init__(
        self, k_tile: KTile, dtype: DType, width: int = WIDTH, *, turns: bool = False
    ) -> None:
        """One that `turns` does so in registers, a square at a time, and so stores vectors.

        They are read as vectors too. Where a driver merges single loads, that is a tenth slower.
        """
        self.together = (WIDTH if turns else 1) if k_tile.k_major else k_tile.packing
        super().__init__(k_tile, dtype, width)
        self._cell = UINT32 if k_tile.packing > 1 else dtypes.working(dtype)
        self._pitch = k_tile.extent // WIDTH + 1
        count = k_tile.k_size // k_tile.packing * self._pitch
        if k_tile.k_major and not turns:
            self._memory = shared(self._cell, count * WIDTH)
        else:
            self._memory = shared(VectorType(self._cell, WIDTH), count)

    def _cells(self, lanes: list[IrValue]) -> list[IrValue]:
        if (packing := self.k_tile.packing) == 1:
            return [lane.cast(self._cell) for lane in lanes]
        narrow = pack([lane.cast(FLOAT16 if packing == 2 else INT8) for lane in lanes])
        return unpack(narrow.bitcast(VectorType(UINT32, len(lanes) // packing)))

    def put(self, line: Position, vector: Position, lanes: list[IrValue]) -> None:
        """Only along K."""
        cells = self._cells(lanes)
        for i, cell in enumerate(cells):
            self._memory[(vector * len(cells) + i) * self._pitch * WIDTH + line] = cell

    def store(self, line: IrValue, vector: IrValue, lines: list[list[IrValue]]) -> None:
        if not self.k_tile.k_major:
            cells = self._cells([x for column in zip(*lines, strict=True) for x in column])
            self._memory[line // self.k_tile.packing * self._pitch + vector] = pack(cells)
        elif self.together == 1:
            self.put(line, vector, *lines)
        else:
            for i, column in enumerate(zip(*map(self._cells, lines), strict=True)):
                self._memory[(vector * WIDTH + i) * self._pitch + line // WIDTH] = pack(column)

    def cells(self, line: Position, vectors: list[IrValue]) -> list[IrValue]:
        runs = (self._memory.lanes(line * self._pitch + vector, WIDTH) for vector in vectors)
        return [cell for run in runs for cell in run]

    def numbers(self, turn: Position, step: int, vectors: list[IrValue]) -> list[list[IrValue]]:
        """Those of each of the `turn`-th `step` depths."""
        if self.k_tile.packing == 1:
            return [self.cells(turn * step + i, vectors) for i in range(step)]
        if self.dtype == INT8:
            cells = [cell.bitcast(INT32) for cell in self.cells(turn, vectors)]
            return [[cell << shift >> 24 for cell in cells] for shift in (24, 16, 8, 0)]
        words = (pack(self.cells(turn, [vector])) for vector in vectors)
        lanes = [x for run in words for x in unpack(run.bitcast(VectorType(FLOAT16, 2 * WIDTH)))]
        return [[lane.cast(FLOAT32) for lane in lanes[i::2]] for i in (0, 1)]


def shared_tile(k_tile: KTile, dtype: DType) -> RegisterSharedTile:
    """One that is filled only with what its threads read."""
    width = WIDTH * (k_tile.packing if k_tile.k_major else 1)
    return RegisterSharedTile(k_tile, dtype, width, turns=features().checks_indices)


def dot(a: IrValue, b: IrValue, total: IrValue, left: Bytes = Bytes.SIGNED) -> IrValue:
    """Of two words, which hold int8 for a total of int32, and otherwise float16."""
    operands = (x.instruction for x in (a, b, total))
    return IrValue(builder().pure(Op.DOT, total.dtype, *operands, attribute=left))


class RegisterSum:
    """Each thread sums blocks of 4x4, spread over the tile so that its loads do not conflict."""

    def __init__(self, tiling: Tiling, dtype: DType) -> None:
        self.tiling, self._dtype = tiling, dtype
        self.team = tiling.columns // tiling.part_columns
        self._down = tiling.rows // tiling.part_rows
        self._y, self._x = thread_index() // self.team, thread_index() % self.team
        self.totals = local(dtype, tiling.part_rows * tiling.part_columns)

    def clear(self) -> None:
        fill_with_zeros(self.totals)

    @function
    def add(self, left: Operand, right: Operand) -> None:
        assert isinstance(left, RegisterSharedTile) and isinstance(right, RegisterSharedTile)
        rows, columns = self.tiling.part_rows, self.tiling.part_columns
        ys = [self._y + block * self._down for block in range(rows // WIDTH)]
        xs = [self._x + block * self.team for block in range(columns // WIDTH)]
        step = max(left.k_tile.packing, right.k_tile.packing)
        offered = features().byte_dots if self._dtype == INT32 else features().half_dots
        has_dots = offered and min(left.k_tile.packing, right.k_tile.packing) > 1
        multiply = dot if has_dots else fma
        for turn in inner(self.tiling.k_size // step, step * rows * columns, self._dtype):
            if has_dots:
                operands = [(left.cells(turn, ys), right.cells(turn, xs))]
            else:
                each = left.numbers(turn, step, ys), right.numbers(turn, step, xs)
                operands = list(zip(*each, strict=True))
            for a, b in operands:
                for i in static(range(rows * columns)):
                    self.totals[i] = multiply(a[i // columns], b[i % columns], self.totals[i])

    def place(self, row: Position, block: Position) -> tuple[Position, Position]:
        """The tile's row and vector for a thread's own `row` and `block` of columns."""
        first = (row // WIDTH * self._down + self._y) * WIDTH
        return first + row % WIDTH, block * self.team + self._x

    @function
    def drain(self, write: Drain, width: int, prefetch: Fetch | None = None) -> None:
        blocks, sums = self.tiling.part_columns // WIDTH, local(self._dtype, WIDTH)
        fill_with_zeros(sums)
        count = self.tiling.part_rows * blocks
        for i in inner(count, 1, self._dtype):
            switch(i, count, lambda number: sums.assign(self.totals.lanes(number, WIDTH)))
            write(*self.place(i // blocks, i % blocks), sums.lanes(0, WIDTH))
