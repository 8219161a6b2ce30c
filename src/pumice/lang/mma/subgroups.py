"""The tile matmul on subgroup matrices: of float16, of int8, or of float32 in two 16-bit limbs."""

from dataclasses import dataclass, replace
from itertools import product
from typing import cast

import ml_dtypes

from pumice.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, UINT32, DType
from pumice.core.features import MatrixShape
from pumice.ir.kernel import Op
from pumice.ir.types import VECTOR_BYTES, Matrix, MatrixRole, ThreadScope, VectorType
from pumice.lang.frontend.decorators import function, inner, rolled, static, switch
from pumice.lang.memory import ScratchArray, local, pack, rounded, shared, unpack, word
from pumice.lang.mma.tiles import Drain, Fetch, KTile, Operand, SharedTile, Tiling, fill_with_zeros
from pumice.lang.threads import barrier, thread_index
from pumice.lang.tracing import builder, features
from pumice.lang.value import IrValue, Position, apply, select

_LEAST_RUN = 8  # sums that a thread takes from the board
_IN_FLIGHT = 4  # the vectors of an epilogue whose reads overlap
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


def shared_tile_bytes(k_tile: KTile, itemsize: int) -> int:
    """A line holds its limbs end to end, and one more vector against bank conflicts."""
    return k_tile.lines * (k_tile.length * itemsize + VECTOR_BYTES)


def _words(lanes: list[IrValue], dtype: DType) -> IrValue:
    """A vector of `dtype`. A bfloat16 is the upper half of its float32."""
    if dtype != BFLOAT16:
        return pack([lane.cast(dtype) for lane in lanes]).bitcast(_WORDS)
    bits = [lane.bitcast(UINT32) for lane in lanes]
    return pack([a >> 16 | b & 0xFFFF0000 for a, b in zip(bits[::2], bits[1::2], strict=True)])


def split(x: IrValue, dtype: DType) -> tuple[IrValue, IrValue]:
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


class Limbs(Operand):
    """It holds each element as one or two `limbs` of the dtype `limb`."""

    limb: DType
    limbs: int

    def left(self, first: Position, down: int, step: Position) -> list[IrValue]:
        """For each limb, the `down`-th matrix from the row `first`, at the `step`-th K."""
        raise NotImplementedError


class HeldTile(Limbs):
    """A subgroup's rows of a left operand, in its registers."""

    def __init__(self, tiling: Tiling, dtype: DType, limbs: int) -> None:
        shape, self.limb, self.limbs = matrix_shape(), dtype, limbs
        self.down, self.steps = tiling.part_rows // shape.rows, tiling.k_size // shape.k_size
        self.type = Matrix(dtype, shape.rows, shape.k_size, MatrixRole.LEFT)
        self.arrays = [local(self.type, self.down * self.steps) for _ in range(limbs)]

    @classmethod
    def of(cls, tile: Limbs, tiling: Tiling, first: Position) -> "HeldTile":
        """The rows of `tile` from `first` on."""
        held = cls(tiling, tile.limb, tile.limbs)
        for down, step in product(range(held.down), range(held.steps)):
            held.hold(down, step, tile.left(first, down, step))
        return held

    def hold(self, down: int, step: int, limbs: list[IrValue]) -> None:
        for array, matrix in zip(self.arrays, limbs, strict=True):
            array[down * self.steps + step] = matrix

    def left(self, first: Position, down: int, step: Position) -> list[IrValue]:
        return [array[down * self.steps + step] for array in self.arrays]


class MatrixSharedTile(SharedTile, Limbs):
    def __init__(self, k_tile: KTile, dtype: DType, limbs: int, place: Shelf) -> None:
        super().__init__(k_tile, dtype if limbs == 1 else FLOAT32, VECTOR_BYTES // dtype.itemsize)
        self.limb, self.limbs, self.place = dtype, limbs, place
        self._pitch = limbs * self.per_line + 1

    def _index(self, line: Position, vector: Position, limb: int) -> Position:
        return line * self._pitch + vector + (self.place.start + limb * self.per_line)

    def put(self, line: Position, vector: Position, lanes: list[IrValue]) -> None:
        limbs = [(x,) if self.limbs == 1 else split(x, self.limb) for x in lanes]
        for limb, part in enumerate(zip(*limbs, strict=True)):
            self._store(self._index(line, vector, limb), _words(list(part), self.limb))

    def _store(self, position: Position, words: IrValue) -> None:
        self.place.array[position] = words

    def left(self, first: Position, down: int, step: Position) -> list[IrValue]:
        return self.matrices(MatrixRole.LEFT, first + down * matrix_shape().rows, step)

    def matrices(self, role: MatrixRole, offset: Position, step: Position) -> list[IrValue]:
        """One for each limb, of the rows or columns from `offset`, at the `step`-th K."""
        shape = matrix_shape(self.limb)
        is_left, k = role is MatrixRole.LEFT, step * shape.k_size
        sizes = (shape.rows, shape.k_size) if is_left else (shape.k_size, shape.columns)
        type_ = Matrix(self.limb, *sizes, role)
        line, within = (offset, k) if self.k_tile.k_major else (k, offset)
        by_columns = self.k_tile.k_major == (role is MatrixRole.RIGHT)

        def load(limb: int) -> IrValue:
            index = self._index(line, within // self.width, limb)
            return load_matrix(type_, self.place.array, index, self._pitch, by_columns=by_columns)

        return [load(limb) for limb in range(self.limbs)]


def load_matrix(
    type_: Matrix, array: ScratchArray, index: Position, pitch: int, *, by_columns: bool = False
) -> IrValue:
    operands = (array.memory, word(index), word(pitch))
    return IrValue(builder().emit(Op.MATRIX_LOAD, type_, *operands, attribute=by_columns))


def matrix_shape(dtype: DType = FLOAT16) -> MatrixShape:
    shape = features().subgroup_matrix
    assert shape is not None
    return replace(shape, k_size=shape.byte_k_size) if dtype == INT8 else shape


def on_matrices(op: Op, *operands: IrValue) -> IrValue:
    instructions = [operand.instruction for operand in operands]
    return IrValue(builder().emit(op, instructions[-1].type, *instructions))


def least_strip(shape: MatrixShape) -> int:
    """The fewest columns of a row of matrices that give each thread a whole vector."""
    return max(shape.columns, _LEAST_RUN * shape.threads // shape.rows)


def board_bytes(threads: int, strip: int, shape: MatrixShape) -> int:
    return threads // shape.threads * shape.rows * (strip // 4 + 1) * VECTOR_BYTES


class SubgroupSum:
    """Each subgroup sums its part of the tile as a grid of the device's small matrices.

    A thread's elements are no neighbours. So sums leave through a board in shared memory, in strips
    that are as wide as it has room for.
    """

    def __init__(self, tiling: Tiling, board: Shelf, dtype: DType = FLOAT32) -> None:
        self.tiling, self._board, self._shape = tiling, board, matrix_shape()
        shape, room = self._shape, (board.array.length - board.start) * VECTOR_BYTES
        self._down = tiling.part_rows // shape.rows
        self._across = tiling.part_columns // shape.columns
        self._strip = tiling.part_columns & -tiling.part_columns
        while board_bytes(tiling.threads, self._strip, shape) > room:
            self._strip //= 2
        subgroup, parts = thread_index() // shape.threads, tiling.columns // tiling.part_columns
        self.row = subgroup // parts * tiling.part_rows
        self._column = subgroup % parts * tiling.part_columns
        self._pitch = self._strip // 4 + 1
        self._start = subgroup * (shape.rows * self._pitch) + board.start
        self._type = Matrix(dtype, shape.rows, shape.columns, MatrixRole.SUM)
        self.totals = local(self._type, self._down * self._across)

    def clear(self) -> None:
        fill_with_zeros(self.totals)

    @staticmethod
    def pairs(left: Limbs, right: Limbs) -> list[tuple[int, int]]:
        """The limbs that meet. The product of two second limbs is too small to matter."""
        return [(m, n) for m in range(left.limbs) for n in range(right.limbs) if m + n < 2]

    @function
    def add(self, left: Operand, right: Operand) -> None:
        assert isinstance(left, Limbs) and isinstance(right, MatrixSharedTile)
        shape, totals = matrix_shape(left.limb), self.totals
        work = self.totals.length * len(self.pairs(left, right)) * _PRODUCT_WORK
        steps = self.tiling.k_size // shape.k_size
        for step in static(range(steps)) if isinstance(left, HeldTile) else inner(steps, work):
            a = [left.left(self.row, i, step) for i in range(self._down)]
            for j in static(range(self._across)):
                column = self._column + j * shape.columns
                b = right.matrices(MatrixRole.RIGHT, column, step)
                for m, n, i in [
                    (*x, i) for x in self.pairs(left, right) for i in range(self._down)
                ]:
                    at = i * self._across + j
                    totals[at] = on_matrices(Op.MATRIX_PRODUCT, a[i][m], b[n], totals[at])

    def reserve(self) -> ScratchArray:
        """Room for `set_aside`."""
        fill_with_zeros(aside := local(self._type, self.totals.length))
        return aside

    def set_aside(self, aside: ScratchArray) -> None:
        """Tensor cores round their sums towards zero, so a long sum drifts. This rounds well."""
        for i in range(aside.length):
            aside[i] = on_matrices(Op.ADD, aside[i], self.totals[i])
        self.clear()

    def take_back(self, aside: ScratchArray) -> None:
        for i in range(aside.length):
            self.totals[i] = on_matrices(Op.ADD, aside[i], self.totals[i])

    def _post(self, strip: Position) -> None:
        """Strips are counted along each row of matrices, and then down."""
        count = self._strip // self._shape.columns

        def store(number: int) -> None:
            for j in range(count):
                index = self._start + j * self._shape.columns // 4
                place = (self._board.array.memory, word(index), word(self._pitch))
                total = self.totals[number * count + j].instruction
                builder().emit(Op.MATRIX_STORE, None, *place, total)

        barrier(ThreadScope.SUBGROUP)
        switch(strip, self.totals.length // count, store)
        barrier(ThreadScope.SUBGROUP)

    def _spot(self, turn: Position, width: int) -> tuple[Position, Position]:
        """The row and the vector that this thread takes from a strip, in its `turn`-th turn."""
        threads, per_row = self._shape.threads, self._strip // width
        lane = thread_index() % threads
        if per_row <= threads:
            return turn * (threads // per_row) + lane // per_row, lane % per_row
        return turn // (per_row // threads), turn % (per_row // threads) * threads + lane

    def _take(self, row: Position, vector: Position, width: int) -> list[IrValue]:
        """From the strip that is posted."""
        first = self._start + row * self._pitch + vector * width // 4
        words = [x for i in range(-(-width // 4)) for x in unpack(self._board.array[first + i])]
        for bit in (2, 1) if width == 1 else ():
            pairs = zip(words[:bit], words[bit:], strict=True)
            words = [select((vector & bit) == 0, *pair) for pair in pairs]
        return [x.bitcast(self._type.dtype) for x in words]

    @function
    def drain(self, write: Drain, width: int, prefetch: Fetch | None = None) -> None:
        """Its loops stay rolled, or a GELU would outgrow the instruction cache."""
        shape, strips = self._shape, self.tiling.part_columns // self._strip
        turns = shape.rows * self._strip // width // shape.threads
        together = min(turns, _IN_FLIGHT if prefetch else 1)
        for i in rolled(0, self._down * strips):
            self._post(i)
            top = self.row + i // strips * shape.rows
            left = self._column // width + i % strips * (self._strip // width)
            for turn in rolled(0, turns, together):
                spots = [self._spot(turn + n, width) for n in range(together)]
                for row, vector in spots if prefetch else ():
                    cast(Fetch, prefetch)(top + row, left + vector)
                for row, vector in spots:
                    write(top + row, left + vector, self._take(row, vector, width))
