"""Lets threads work on the rows of a tile's sums where those lie, as a softmax must.

A thread has a *share* of some rows. Sums that differ only in their columns give it the same rows.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from pumice.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, UINT16, UINT32, DType
from pumice.core.features import MatrixShape
from pumice.ir.kernel import Op
from pumice.ir.types import Matrix, MatrixRole, ThreadScope
from pumice.lang.frontend.decorators import function
from pumice.lang.memory import ScratchArray, shared
from pumice.lang.mma import registers, subgroups
from pumice.lang.mma.subgroups import HeldTile, Limbs, SubgroupSum, load_matrix, matrix_shape
from pumice.lang.mma.tiles import Operand, Tiling
from pumice.lang.threads import barrier, reduce_lanes, shuffle, thread_index
from pumice.lang.tracing import builder
from pumice.lang.value import Condition, IrValue, Position

Shares = list[list[IrValue]]
Combine = Callable[[IrValue, IrValue], IrValue]

_QUADS = ((0, 1, 4, 5), (2, 3, 6, 7))  # a thread's elements in each of its two rows
_WHOLE = 2.0**23  # a whole number that is added to it lies in its last bits
_PADDING = 8  # of a line of 16-bit elements, against bank conflicts


class Place(NamedTuple):
    """Where a share lies in its tile."""

    row: Position
    vectors: list[Position]


class Rows:
    width: int
    """Of a vector: so many of a share's values at a time are neighbours."""
    count: int
    """A thread's shares."""

    def values(self, part: slice = slice(None)) -> Shares:
        """`part` counts along each share, whose values go from left to right."""
        raise NotImplementedError

    def assign(self, shares: Shares, part: slice = slice(None)) -> None:
        raise NotImplementedError

    def places(self) -> list[Place]:
        raise NotImplementedError

    def across(self, values: Sequence[IrValue], combine: Combine) -> list[IrValue]:
        """From a value for each share, the total of its row. All of a subgroup must call this."""
        raise NotImplementedError

    def may_hold(self, condition: IrValue) -> Condition:
        """It is equal for threads that share rows, and true if `condition` is for any of them."""
        return True

    def put(self, shares: Shares, target: Operand) -> None:
        """Make them the left operand of a matmul. A barrier must follow, unless that is held."""
        raise NotImplementedError

    def scale(self, factors: Sequence[IrValue]) -> None:
        pairs = zip(self.values(), factors, strict=True)
        self.assign([[x * factor for x in share] for share, factor in pairs])


class RegisterRows(Rows):
    width = registers.WIDTH

    def __init__(self, total: registers.RegisterSum) -> None:
        self._total, self.count = total, total.tiling.part_rows
        length = total.tiling.part_columns
        self._slots = [range(row * length, (row + 1) * length) for row in range(self.count)]

    def values(self, part: slice = slice(None)) -> Shares:
        return [[self._total.totals[i] for i in slots[part]] for slots in self._slots]

    def assign(self, shares: Shares, part: slice = slice(None)) -> None:
        for slots, share in zip(self._slots, shares, strict=True):
            for i, value in zip(slots[part], share, strict=True):
                self._total.totals[i] = value

    def places(self) -> list[Place]:
        blocks, place = range(len(self._slots[0]) // self.width), self._total.place
        vectors = [place(0, block)[1] for block in blocks]
        return [Place(place(row, 0)[0], vectors) for row in range(self.count)]

    def across(self, values: Sequence[IrValue], combine: Combine) -> list[IrValue]:
        return [reduce_lanes(value, combine, self._total.team, 1) for value in values]

    def put(self, shares: Shares, target: Operand) -> None:
        assert isinstance(target, registers.RegisterSharedTile)
        for (row, vectors), share in zip(self.places(), shares, strict=True):
            for i, vector in enumerate(vectors):
                target.put(row, vector, share[i * self.width :][: self.width])


def layout_bytes(threads: int, shape: MatrixShape) -> int:
    """The shared memory of a `Layout`."""
    boards = threads // shape.threads * shape.rows * (shape.columns + 1)
    return 0 if shape.in_quads else 4 * (shape.rows * shape.columns + boards)


class Layout:
    """Which elements of a matrix of sums a thread holds.

    Vulkan leaves that to the driver. So a kernel finds out, by loading a matrix of their numbers,
    and takes each element for the share of another row.
    """

    def __init__(self) -> None:
        shape = self._shape = matrix_shape()
        self.type = Matrix(FLOAT32, shape.rows, shape.columns, MatrixRole.SUM)
        self.elements = shape.rows * shape.columns // shape.threads
        self.shares = _QUADS if shape.in_quads else tuple((i,) for i in range(self.elements))
        self.width = 2 if shape.in_quads else 1
        if not shape.in_quads:
            self._numbers = shared(FLOAT32, shape.rows * shape.columns)
            lines = builder().threads // shape.threads * shape.rows
            self._board = shared(FLOAT32, lines * (shape.columns + 1))
            self._number()

    @function
    def _number(self) -> None:
        for i in range(thread_index(), self._numbers.length, builder().threads):
            self._numbers[i] = i.cast(FLOAT32) + _WHOLE  # type: ignore[attr-defined]
        barrier()

    def unpack(self, matrix: IrValue) -> list[IrValue]:
        make, whole = builder().pure, matrix.instruction
        return [
            IrValue(make(Op.EXTRACT, FLOAT32, whole, attribute=i)) for i in range(self.elements)
        ]

    def pack(self, elements: Sequence[IrValue]) -> IrValue:
        return IrValue(builder().pure(Op.PACK, self.type, *(x.instruction for x in elements)))

    def places(self) -> list[tuple[IrValue, IrValue]]:
        """Each element's row and vector. They are loaded at each call, and take no registers."""
        shape, lane = self._shape, thread_index() % self._shape.threads
        if shape.in_quads:
            return [(lane // 4 + i // 2 % 2 * 8, lane % 4 + i // 4 * 4) for i in range(8)]
        found = self.unpack(load_matrix(self.type, self._numbers, 0, shape.columns))
        numbers = [x.bitcast(UINT32) for x in found]
        return [(x // shape.columns % shape.rows, x % shape.columns) for x in numbers]

    def across(self, values: Sequence[IrValue], combine: Combine) -> list[IrValue]:
        """For one row of matrices."""
        shape, thread = self._shape, thread_index()
        if shape.in_quads:
            return [reduce_lanes(value, combine, 4, 1) for value in values]
        places, first, pitch = (
            self.places(),
            thread // shape.threads * shape.rows,
            shape.columns + 1,
        )
        barrier(ThreadScope.SUBGROUP)
        for (row, column), value in zip(places, values, strict=True):
            self._board[(first + row) * pitch + column] = value
        barrier(ThreadScope.SUBGROUP)
        line = (first + thread % shape.rows) * pitch
        total = reduce(combine, (self._board[line + i] for i in range(shape.columns)))
        return [shuffle(total, row) for row, _ in places]


def scattered_bytes(rows: int, k_size: int, limbs: int) -> int:
    return 2 * rows * (limbs * k_size + _PADDING)


class ScatteredTile(Limbs):
    """A left operand in shared memory, which threads fill element by element."""

    def __init__(self, tiling: Tiling, dtype: DType, limbs: int) -> None:
        self.limb, self.limbs, self._length = dtype, limbs, tiling.k_size
        self._pitch = limbs * tiling.k_size + _PADDING
        self._array = shared(UINT16 if dtype == BFLOAT16 else FLOAT16, tiling.rows * self._pitch)

    def put(self, row: Position, column: Position, limbs: Sequence[IrValue]) -> None:
        for limb, x in enumerate(limbs):
            is_upper = self.limb == BFLOAT16
            stored = (x.bitcast(UINT32) >> 16).cast(UINT16) if is_upper else x.cast(FLOAT16)
            self._array[row * self._pitch + column + limb * self._length] = stored

    def left(self, first: Position, down: int, step: Position) -> list[IrValue]:
        shape = matrix_shape()
        type_ = Matrix(self.limb, shape.rows, shape.k_size, MatrixRole.LEFT)
        start = (first + down * shape.rows) * self._pitch + step * shape.k_size
        starts = (start + limb * self._length for limb in range(self.limbs))
        return [load_matrix(type_, self._array, index, self._pitch) for index in starts]


def _limbs(x: IrValue, target: Limbs) -> Sequence[IrValue]:
    """Those of bfloat16 need no more rounding, which drivers would do in different ways."""
    if target.limbs == 1:
        return [x]
    high, low = subgroups.split(x, target.limb)
    is_cut = target.limb == BFLOAT16
    return high, (low.bitcast(UINT32) & 0xFFFF0000).bitcast(FLOAT32) if is_cut else low


class MatrixRows(Rows):
    """Each subgroup has whole rows."""

    def __init__(self, total: SubgroupSum, layout: Layout) -> None:
        self._total, self._layout, self.width = total, layout, layout.width
        self._across = total.tiling.columns // layout.type.columns
        self._down = total.totals.length // self._across
        self._slots = [
            [(down * self._across + j, i) for j, i in product(range(self._across), elements)]
            for down, elements in product(range(self._down), layout.shares)
        ]
        """For each of a share's values, its matrix and its place in that."""
        self.count = len(self._slots)

    def values(self, part: slice = slice(None)) -> Shares:
        totals: ScratchArray = self._total.totals
        numbers = dict.fromkeys(number for slots in self._slots for number, _ in slots[part])
        matrices = {number: self._layout.unpack(totals[number]) for number in numbers}
        return [[matrices[number][i] for number, i in slots[part]] for slots in self._slots]

    def _matrices(self, shares: Shares, part: slice = slice(None)) -> dict[int, list[IrValue]]:
        found: dict[int, dict[int, IrValue]] = defaultdict(dict)
        for slots, share in zip(self._slots, shares, strict=True):
            for (number, i), value in zip(slots[part], share, strict=True):
                found[number][i] = value
        return {number: [own[i] for i in sorted(own)] for number, own in found.items()}

    def assign(self, shares: Shares, part: slice = slice(None)) -> None:
        for number, elements in self._matrices(shares, part).items():
            self._total.totals[number] = self._layout.pack(elements)

    def places(self) -> list[Place]:
        own, type_, found = self._layout.places(), self._layout.type, []
        for slots in self._slots:
            (number, i), vectors = slots[0], slots[:: self.width]
            row = self._total.row + own[i][0] + number // self._across * type_.rows
            length = type_.columns // self.width
            found.append(Place(row, [own[i][1] + j % self._across * length for j, i in vectors]))
        return found

    def across(self, values: Sequence[IrValue], combine: Combine) -> list[IrValue]:
        count = len(self._layout.shares)
        runs = (values[i : i + count] for i in range(0, len(values), count))
        return [total for run in runs for total in self._layout.across(run, combine)]

    def may_hold(self, condition: IrValue) -> Condition:
        return IrValue(builder().emit(Op.ANY, BOOL, condition.instruction))

    def put(self, shares: Shares, target: Operand) -> None:
        if isinstance(target, ScatteredTile):
            for (row, vectors), share in zip(self.places(), shares, strict=True):
                for i, x in enumerate(share):
                    column = vectors[i // self.width] * self.width + i % self.width
                    target.put(row, column, _limbs(x, target))
            return
        assert isinstance(target, HeldTile)
        for number, elements in self._matrices(shares).items():
            sums = map(self._layout.pack, zip(*(_limbs(x, target) for x in elements), strict=True))
            limbs = [IrValue(builder().pure(Op.CAST, target.type, x.instruction)) for x in sums]
            target.hold(*divmod(number, self._across), limbs)
