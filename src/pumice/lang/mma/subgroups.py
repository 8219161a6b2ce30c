"""The tile matmul on subgroup matrices: of float16, or of float32 in two 16-bit limbs."""

from dataclasses import dataclass

import ml_dtypes

from pumice.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT32, DType
from pumice.core.features import MatrixShape
from pumice.ir.kernel import Op
from pumice.ir.types import VECTOR_BYTES, Matrix, MatrixRole, ThreadScope, VectorType
from pumice.lang.frontend.decorators import function, inner, rolled, static, switch
from pumice.lang.memory import ScratchArray, local, pack, rounded, shared, unpack, word
from pumice.lang.mma.tiles import Drain, KTile, Share, SharedTile, Tiling, fill_with_zeros
from pumice.lang.threads import barrier, thread_index
from pumice.lang.tracing import builder, features
from pumice.lang.value import IrValue, Position, apply, select

WIDTH = 8
_WORDS = VectorType(UINT32, 4)
_PRODUCT_WORK = 16  # the multiply-adds on registers that take as much code as one on matrices
_NUDGE = 1 + 2**-8.5  # a third to two thirds of a bfloat16's step: that rounds, and keeps NaN


@dataclass(frozen=True)
class Shelf:
    """Shared memory from `start` on, in vectors. Shared tiles and a board take turns in it."""

    array: ScratchArray
    start: int = 0

    def after(self, size: int) -> "Shelf":
        return Shelf(self.array, self.start + size // VECTOR_BYTES)


def shelf(size: int) -> Shelf:
    return Shelf(shared(_WORDS, size // VECTOR_BYTES))


def shared_tile_bytes(k_tile: KTile, limbs: int) -> int:
    """A line holds its limbs end to end, and one more vector against bank conflicts."""
    return k_tile.lines * (limbs * k_tile.length // WIDTH + 1) * VECTOR_BYTES


def _words(lanes: list[IrValue], dtype: DType) -> IrValue:
    """Eight 16-bit floats. A bfloat16 is the upper half of its float32."""
    if dtype == FLOAT16:
        return pack([lane.cast(FLOAT16) for lane in lanes]).bitcast(_WORDS)
    bits = [lane.bitcast(UINT32) for lane in lanes]
    return pack([a >> 16 | b & 0xFFFF0000 for a, b in zip(bits[::2], bits[1::2], strict=True)])


def _split(x: IrValue, dtype: DType) -> tuple[IrValue, IrValue]:
    """Two 16-bit floats whose sum is nearly `x`.

    The first is finite. So an infinity is only in the second, which meets only the first limb of
    the other operand, and that has the right sign.
    """
    most = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    bounded = apply(Op.CLAMP, x, -most, most)
    if dtype != BFLOAT16:
        return (high := rounded(bounded, dtype)), x - high
    high = (bounded.bitcast(UINT32) + 0x8000 & 0xFFFF0000).bitcast(FLOAT32)
    return high, (x - high) * _NUDGE


class MatrixSharedTile(SharedTile):
    """It holds each element as one or two `limbs` of `dtype`."""

    def __init__(self, k_tile: KTile, dtype: DType, limbs: int, place: Shelf) -> None:
        super().__init__(k_tile, FLOAT16 if limbs == 1 else FLOAT32, WIDTH)
        self.limb, self.limbs, self.place = dtype, limbs, place
        self._pitch = limbs * self.per_line + 1

    def _index(self, line: Position, vector: Position, limb: int) -> Position:
        return line * self._pitch + vector + (self.place.start + limb * self.per_line)

    def put(self, line: Position, vector: Position, lanes: list[IrValue]) -> None:
        limbs = [(x,) if self.limbs == 1 else _split(x, self.limb) for x in lanes]
        for limb, part in enumerate(zip(*limbs, strict=True)):
            self._store(self._index(line, vector, limb), _words(list(part), self.limb))

    def _store(self, position: Position, words: IrValue) -> None:
        self.place.array[position] = words

    def matrices(
        self, role: MatrixRole, extent: int, offset: Position, k_size: Position
    ) -> list[IrValue]:
        """One for each limb, of `extent` rows or columns from `offset`."""
        sizes = (extent, _shape().k_size) if role is MatrixRole.LEFT else (_shape().k_size, extent)
        type_ = Matrix(self.limb, *sizes, role)
        line, within = (offset, k_size) if self.k_tile.k_major else (k_size, offset)
        by_columns = self.k_tile.k_major == (role is MatrixRole.RIGHT)

        def load(limb: int) -> IrValue:
            index = self._index(line, within // WIDTH, limb)
            operands = (self.place.array.memory, word(index), word(self._pitch))
            return IrValue(builder().emit(Op.MATRIX_LOAD, type_, *operands, attribute=by_columns))

        return [load(limb) for limb in range(self.limbs)]


def _shape() -> MatrixShape:
    shape = features().subgroup_matrix
    assert shape is not None
    return shape


def _on_matrices(op: Op, *operands: IrValue) -> IrValue:
    instructions = [operand.instruction for operand in operands]
    return IrValue(builder().emit(op, instructions[-1].type, *instructions))


def least_strip(shape: MatrixShape) -> int:
    """The fewest columns of a row of matrices that give each thread a whole vector."""
    return max(shape.columns, WIDTH * shape.threads // shape.rows)


def board_bytes(threads: int, strip: int, shape: MatrixShape) -> int:
    return threads // shape.threads * shape.rows * (strip // 4 + 1) * VECTOR_BYTES


class SubgroupSum:
    """Each subgroup sums its part of the tile as a grid of the device's small matrices.

    A matrix hides which thread holds which element. So sums leave through a board in shared
    memory, in strips that are as wide as it has room for.
    """

    def __init__(self, tiling: Tiling, board: Shelf) -> None:
        self._tiling, self._board, self._shape = tiling, board, _shape()
        shape, room = self._shape, (board.array.length - board.start) * VECTOR_BYTES
        self._down = tiling.part_rows // shape.rows
        self._across = tiling.part_columns // shape.columns
        self._strip = tiling.part_columns & -tiling.part_columns
        while board_bytes(tiling.threads, self._strip, shape) > room:
            self._strip //= 2
        self.team = self._strip // WIDTH
        subgroup, parts = thread_index() // shape.threads, tiling.columns // tiling.part_columns
        self._row = subgroup // parts * tiling.part_rows
        self._column = subgroup % parts * tiling.part_columns
        self._pitch = self._strip // 4 + 1
        self._start = subgroup * (shape.rows * self._pitch) + board.start
        self._type = Matrix(FLOAT32, shape.rows, shape.columns, MatrixRole.SUM)
        self._totals = local(self._type, self._down * self._across)

    def clear(self) -> None:
        fill_with_zeros(self._totals)

    @staticmethod
    def pairs(left: MatrixSharedTile, right: MatrixSharedTile) -> list[tuple[int, int]]:
        """The limbs that meet. The product of two second limbs is too small to matter."""
        return [(m, n) for m in range(left.limbs) for n in range(right.limbs) if m + n < 2]

    @function
    def add(self, left: SharedTile, right: SharedTile) -> None:
        assert isinstance(left, MatrixSharedTile) and isinstance(right, MatrixSharedTile)
        shape, totals = self._shape, self._totals
        rows = [self._row + i * shape.rows for i in range(self._down)]
        work = self._totals.length * len(self.pairs(left, right)) * _PRODUCT_WORK
        for step in inner(self._tiling.k_size // shape.k_size, work):
            a = [
                left.matrices(MatrixRole.LEFT, shape.rows, row, step * shape.k_size) for row in rows
            ]
            for j in static(range(self._across)):
                column = self._column + j * shape.columns
                b = right.matrices(MatrixRole.RIGHT, shape.columns, column, step * shape.k_size)
                for m, n, i in [
                    (*x, i) for x in self.pairs(left, right) for i in range(self._down)
                ]:
                    at = i * self._across + j
                    totals[at] = _on_matrices(Op.MATRIX_PRODUCT, a[i][m], b[n], totals[at])

    def reserve(self) -> ScratchArray:
        """Room for `set_aside`."""
        fill_with_zeros(aside := local(self._type, self._totals.length))
        return aside

    def set_aside(self, aside: ScratchArray) -> None:
        """Tensor cores round their sums towards zero, so a long sum drifts. This rounds well."""
        for i in range(aside.length):
            aside[i] = _on_matrices(Op.ADD, aside[i], self._totals[i])
        self.clear()

    def take_back(self, aside: ScratchArray) -> None:
        for i in range(aside.length):
            self._totals[i] = _on_matrices(Op.ADD, aside[i], self._totals[i])

    def _post(self, strip: Position) -> None:
        """Strips are counted along each row of matrices, and then down."""
        count = self._strip // self._shape.columns

        def store(number: int) -> None:
            for j in range(count):
                index = self._start + j * self._shape.columns // 4
                place = (self._board.array.memory, word(index), word(self._pitch))
                total = self._totals[number * count + j].instruction
                builder().emit(Op.MATRIX_STORE, None, *place, total)

        barrier(ThreadScope.SUBGROUP)
        switch(strip, self._totals.length // count, store)
        barrier(ThreadScope.SUBGROUP)

    def _take(
        self, down: Position, strip: Position, turn: Position, width: int
    ) -> tuple[Position, Position, list[IrValue]]:
        """This thread's `turn`-th vector of the strip that is posted."""
        shape, per_row = self._shape, self._strip // width
        index = turn * shape.threads + thread_index() % shape.threads
        row, vector = index // per_row, index % per_row
        first = self._start + row * self._pitch + vector * width // 4
        words = [x for i in range(-(-width // 4)) for x in unpack(self._board.array[first + i])]
        for bit in (2, 1) if width == 1 else ():
            pairs = zip(words[:bit], words[bit:], strict=True)
            words = [select((vector & bit) == 0, *pair) for pair in pairs]
        row += self._row + down * shape.rows
        vector += self._column // width + strip * per_row
        return row, vector, [x.bitcast(FLOAT32) for x in words]

    def _turns(self, width: int) -> int:
        return self._shape.rows * self._strip // width // self._shape.threads

    @function
    def drain(self, write: Drain, width: int) -> None:
        strips, turns = self._tiling.part_columns // self._strip, self._turns(width)
        for i in inner(self._down * strips):
            self._post(i)
            for turn in rolled(0, turns):  # unrolled, GELU outgrows the instruction cache
                write(*self._take(i // strips, i % strips, turn, width))

    def shares(self) -> list[Share]:
        found: dict[tuple[int, int], Share] = {}
        strips = self._tiling.part_columns // self._strip
        for down in range(self._down):
            for strip in range(strips):
                self._post(down * strips + strip)
                for turn in range(self._turns(WIDTH)):
                    row, vector, sums = self._take(down, strip, turn, WIDTH)
                    found.setdefault((down, turn), Share(row, [])).vectors.append((vector, sums))
        return list(found.values())
