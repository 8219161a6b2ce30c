"""The tile-level matrix product, on registers, subgroup matrices or workgroup matrices.

A workgroup multiplies slabs of its two operands into one of three kinds of sum. For the first two,
`Panel`s stage the slabs in shared memory. Workgroup matrices load theirs from `Window`s.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

from pumice.core.dtypes import FLOAT16, FLOAT32, UINT32, DType
from pumice.core.features import Features, MatrixShape
from pumice.ir.kernel import Op, TileAccess
from pumice.ir.types import Matrix, Role, Scope, Vector
from pumice.lang.frontend import function, static, unrolled
from pumice.lang.memory import Array, Tensor, local, pack, shared, unpack, word
from pumice.lang.threads import barrier, thread_index
from pumice.lang.tracing import builder, features
from pumice.lang.value import Position, Value, fma

Fetch = Callable[[Position, Position], list[Value]]
"""Reads a vector at (row or column of the tile, depth), counting in vectors along its axis."""
Drain = Callable[[Position, Position, list[Value]], None]
"""Takes a vector of sums at (row of the tile, vector along that row)."""

STAGES = 2


class Method(Enum):
    REGISTERS = "registers"
    SUBGROUP = "subgroup matrices"
    WORKGROUP = "workgroup matrices"


@dataclass(frozen=True)
class Tiling:
    """A workgroup's tile of the result, and how its threads or subgroups divide it."""

    method: Method
    rows: int
    columns: int
    depth: int
    threads: int
    part_rows: int = 0
    part_columns: int = 0

    @property
    def width(self) -> int:
        """The elements in 16 bytes of a panel."""
        return 4 if self.method is Method.REGISTERS else 8

    def panel_bytes(self, extent: int, along_depth: bool) -> int:
        lines, length = (self.depth, extent)
        if along_depth and self.method is not Method.REGISTERS:
            lines, length = length, lines
        return STAGES * lines * (length // self.width + 1) * 16

    def sum_bytes(self, device: Features) -> int:
        """The shared memory that the sum needs, beside the panels."""
        if self.method is Method.SUBGROUP and (shape := device.subgroup_matrix):
            return self.threads // shape.threads * shape.rows * shape.columns * 4
        return device.workgroup_matrix_bytes if self.method is Method.WORKGROUP else 0


class Panel:
    """Slabs of one operand, `extent` by the tiling's depth, on their way through shared memory.

    `fetch` reads a slab into registers while the last is still being multiplied, and `commit`
    moves it to one of two stages. Lines are padded by one vector against bank conflicts.
    """

    def __init__(self, tiling: Tiling, extent: int, along_depth: bool, dtype: DType) -> None:
        self.tiling, self.extent, self.along_depth = tiling, extent, along_depth
        width, on_registers = tiling.width, tiling.method is Method.REGISTERS
        self.dtype = dtype if on_registers else FLOAT16
        self.per_line = (tiling.depth if along_depth else extent) // width
        self.vectors = extent * tiling.depth // width
        self.held = local(Vector(self.dtype, width), -(-self.vectors // tiling.threads))
        # Register tiles want each depth's values side by side, so those panels turn on the way in.
        self.turned = along_depth and on_registers
        self.pitch = (extent // width if self.turned else self.per_line) + 1
        self.stage_size = tiling.panel_bytes(extent, along_depth) // 16 // STAGES
        if self.turned:
            self.memory = shared(self.dtype, STAGES * self.stage_size * width)
        else:
            self.memory = shared(Vector(self.dtype, width), STAGES * self.stage_size)

    @function
    def _each(self, action: Callable[[int, Value, Value], None]) -> None:
        for turn, first in enumerate(range(0, self.vectors, self.tiling.threads)):
            index = thread_index() + first
            if first + self.tiling.threads <= self.vectors or index < self.vectors:
                action(turn, index // self.per_line, index % self.per_line)

    def fetch(self, read: Fetch) -> None:
        def hold(turn: int, line: Value, vector: Value) -> None:
            lanes = read(line, vector) if self.along_depth else read(vector, line)
            self.held[turn] = pack([lane.cast(self.dtype) for lane in lanes])

        self._each(hold)

    def commit(self, stage: Position) -> None:
        start, width = stage * self.stage_size, self.tiling.width

        def put(turn: int, line: Value, vector: Value) -> None:
            if not self.turned:
                self.memory[start + line * self.pitch + vector] = self.held[turn]
                return
            for i, lane in enumerate(unpack(self.held[turn])):
                self.memory[(start + (vector * width + i) * self.pitch) * width + line] = lane

        self._each(put)

    def scalars(self, stage: Position, depth: Position, vector: Position) -> list[Value]:
        start = stage * self.stage_size + depth * self.pitch + vector
        return self.memory.lanes(start, self.tiling.width)

    def matrix(self, type_: Matrix, stage: Position, offset: Position, depth: Position) -> Value:
        line, within = (offset, depth) if self.along_depth else (depth, offset)
        index = stage * self.stage_size + line * self.pitch + within // self.tiling.width
        by_columns = self.along_depth == (type_.role is Role.RIGHT)
        operands = (self.memory.memory, word(index), word(self.pitch))
        return Value(builder().emit(Op.MATRIX_LOAD, type_, *operands, attribute=by_columns))


def _matrices(shape: MatrixShape | Tiling, scope: Scope) -> tuple[Matrix, Matrix, Matrix]:
    return (
        Matrix(FLOAT16, shape.rows, shape.depth, Role.LEFT, scope),
        Matrix(FLOAT16, shape.depth, shape.columns, Role.RIGHT, scope),
        Matrix(FLOAT32, shape.rows, shape.columns, Role.SUM, scope),
    )


def _multiply_add(left: Value, right: Value, total: Value) -> Value:
    operands = (left.instruction, right.instruction, total.instruction)
    return Value(builder().emit(Op.MATRIX_PRODUCT, total.instruction.type, *operands))


@function
def _zeros(element: DType | Matrix, count: int) -> Array:
    array = local(element, count)
    for i in unrolled(count):
        array[i] = Value(builder().constant(0, element))
    return array


class RegisterSum:
    """Each thread sums blocks of 4x4, spread over the tile so that its loads do not conflict."""

    def __init__(self, tiling: Tiling, dtype: DType) -> None:
        self.tiling = tiling
        self.across = tiling.columns // tiling.part_columns
        self.down = tiling.rows // tiling.part_rows
        self.y, self.x = thread_index() // self.across, thread_index() % self.across
        self.totals = _zeros(dtype, tiling.part_rows * tiling.part_columns)

    @function
    def add(self, left: Panel, right: Panel, stage: Position) -> None:
        rows, columns = self.tiling.part_rows, self.tiling.part_columns
        ys = [self.y + block * self.down for block in range(rows // 4)]
        xs = [self.x + block * self.across for block in range(columns // 4)]
        for depth in unrolled(self.tiling.depth):
            a = [value for y in ys for value in left.scalars(stage, depth, y)]
            b = [value for x in xs for value in right.scalars(stage, depth, x)]
            for i in static(range(rows * columns)):
                self.totals[i] = fma(a[i // columns], b[i % columns], self.totals[i])

    @function
    def drain(self, write: Drain) -> None:
        blocks = self.tiling.part_columns // 4
        for i in unrolled(self.tiling.part_rows * blocks):
            row = (i // blocks // 4 * self.down + self.y) * 4 + i // blocks % 4
            write(row, i % blocks * self.across + self.x, self.totals.lanes(i, 4))


class SubgroupSum:
    """Each subgroup sums its part of the tile as a grid of the device's small matrices."""

    def __init__(self, tiling: Tiling) -> None:
        shape = features().subgroup_matrix
        assert shape is not None
        self.tiling, self.shape = tiling, shape
        self.left, self.right, sum_ = _matrices(shape, Scope.SUBGROUP)
        self.down, self.across = (
            tiling.part_rows // shape.rows,
            tiling.part_columns // shape.columns,
        )
        self.subgroup, parts = (
            thread_index() // shape.threads,
            tiling.columns // tiling.part_columns,
        )
        self.row = self.subgroup // parts * tiling.part_rows
        self.column = self.subgroup % parts * tiling.part_columns
        self.totals = _zeros(sum_, self.down * self.across)

    @function
    def add(self, left: Panel, right: Panel, stage: Position) -> None:
        shape = self.shape
        rows = [self.row + i * shape.rows for i in range(self.down)]
        for step in unrolled(self.tiling.depth // shape.depth):
            a = [left.matrix(self.left, stage, row, step * shape.depth) for row in rows]
            for j in static(range(self.across)):
                column = self.column + j * shape.columns
                b = right.matrix(self.right, stage, column, step * shape.depth)
                for i in static(range(self.down)):
                    at = i * self.across + j
                    self.totals[at] = _multiply_add(a[i], b, self.totals[at])

    @function
    def drain(self, write: Drain) -> None:
        """A matrix hides which thread holds which element, so each goes through shared memory."""
        shape = self.shape
        size = shape.rows * shape.columns
        width = min(8, size // shape.threads)
        per_row, lane = shape.columns // width, thread_index() % shape.threads
        board = shared(Vector(FLOAT32, 4), self.tiling.threads // shape.threads * size // 4)
        place = (board.memory, word(self.subgroup * (size // 4)), word(shape.columns // 4))
        for i in unrolled(self.down * self.across):
            row = self.row + i // self.across * shape.rows
            column = self.column + i % self.across * shape.columns
            barrier(Scope.SUBGROUP)
            builder().emit(Op.MATRIX_STORE, None, *place, self.totals[i].instruction)
            barrier(Scope.SUBGROUP)
            for turn in unrolled(size // width // shape.threads):
                index = turn * shape.threads + lane
                lanes = board.lanes(self.subgroup * (size // width) + index, width)
                write(row + index // per_row, column // width + index % per_row, lanes)


@dataclass(frozen=True)
class Window:
    """A row-major matrix in a tensor, from which workgroup matrices load and store directly.

    The offset and the stride are multiples of 16 bytes.
    """

    tensor: Tensor
    offset: Position
    rows: Position
    columns: Position
    stride: Position
    transposed: bool = False

    def access(
        self, op: Op, matrix: Matrix | Value, row: Position, column: Position, clamped: bool
    ) -> Value:
        numbers = [self.offset, self.rows, self.columns, self.stride, row, column]
        if self.transposed:
            numbers = [self.offset, self.columns, self.rows, self.stride, column, row]
        operands = [self.tensor.buffer, *map(word, numbers)]
        how = TileAccess(self.transposed, clamped)
        if isinstance(matrix, Matrix):
            return Value(builder().emit(op, matrix, *operands, attribute=how))
        return Value(builder().emit(op, None, *operands, matrix.instruction, attribute=how))


class WorkgroupSum:
    """The whole tile is one matrix, which the driver spreads over the workgroup."""

    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.left, self.right, self.sum = _matrices(tiling, Scope.WORKGROUP)
        self.total = _zeros(self.sum, 1)

    def add(
        self, left: Window, right: Window, at: tuple[Position, Position, Position], clamped: bool
    ) -> None:
        row, column, depth = at
        a = left.access(Op.TILE_LOAD, self.left, row, depth, clamped)
        b = right.access(Op.TILE_LOAD, self.right, depth, column, clamped)
        self.total[0] = _multiply_add(a, b, self.total[0])

    def store(
        self,
        target: Window,
        at: tuple[Position, Position],
        finish: Callable[[Value, Value, Value], Value],
    ) -> None:
        """Store `finish(row, column, sum)` for every element of the tile."""
        build, sum_ = builder(), self.sum
        tile = build.emit(Op.TILE_MAP, sum_, self.total[0].instruction)
        with build.inside(tile):
            kinds = enumerate((UINT32, UINT32, FLOAT32))
            element = [Value(build.emit(Op.ELEMENT, dtype, attribute=i)) for i, dtype in kinds]
            build.emit(Op.YIELD, None, finish(*element).instruction)
        if target.tensor.dtype != FLOAT32:
            narrow = Matrix(target.tensor.dtype, sum_.rows, sum_.columns, Role.SUM, sum_.scope)
            tile = build.emit(Op.CAST, narrow, tile)
        target.access(Op.TILE_STORE, Value(tile), *at, clamped=False)
