"""The tile product on registers, which every device can run."""

from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.ir.types import VECTOR_BYTES, Vector
from pumice.lang.frontend import function, inner, static, unrolled
from pumice.lang.memory import local, pack, shared
from pumice.lang.threads import thread_index
from pumice.lang.tiles import Drain, Panel, Share, Slab, Tiling, fill_with_zeros
from pumice.lang.tracing import features
from pumice.lang.value import Position, Value, fma

WIDTH = 4


def panel_bytes(slab: Slab) -> int:
    """Each depth's line is padded by one vector, against bank conflicts."""
    return slab.depth * (slab.extent // WIDTH + 1) * VECTOR_BYTES


class RegisterPanel(Panel):
    """It holds each depth's values side by side, so a slab along the depth turns on its way in."""

    def __init__(self, slab: Slab, dtype: DType) -> None:
        super().__init__(slab, dtype, WIDTH)
        self._wide, self._pitch = dtypes.working(dtype), slab.extent // WIDTH + 1
        if slab.along_depth and self.together == 1:
            self._memory = shared(self._wide, slab.depth * self._pitch * WIDTH)
        else:
            self._memory = shared(Vector(self._wide, WIDTH), slab.depth * self._pitch)

    def put(self, line: Position, vector: Position, lanes: list[Value]) -> None:
        lanes = [lane.cast(self._wide) for lane in lanes]
        if not self.slab.along_depth:
            self._memory[line * self._pitch + vector] = pack(lanes)
            return
        for i, lane in enumerate(lanes):
            self._memory[(vector * WIDTH + i) * self._pitch * WIDTH + line] = lane

    def scalars(self, depth: Position, vector: Position) -> list[Value]:
        return self._memory.lanes(depth * self._pitch + vector, WIDTH)


class TurningPanel(RegisterPanel):
    """For a slab along the depth: a thread turns a square in registers, and so stores vectors.

    They are read as vectors too. Where a driver merges single loads, this is a tenth slower.
    """

    together = WIDTH

    def commit(self) -> None:
        def store(first: int, line: Value, vector: Value) -> None:
            square = zip(*(self._lanes(first + i) for i in range(WIDTH)), strict=True)
            for i, lanes in enumerate(square):
                position = (vector * WIDTH + i) * self._pitch + line // WIDTH
                self._memory[position] = pack([lane.cast(self._wide) for lane in lanes])

        self._each(store)


def panel(slab: Slab, dtype: DType) -> RegisterPanel:
    """One that is filled only by `fetch` and `commit`."""
    turns = slab.along_depth and features().checks_indices
    return (TurningPanel if turns else RegisterPanel)(slab, dtype)


class RegisterSum:
    """Each thread sums blocks of 4x4, spread over the tile so that its loads do not conflict."""

    def __init__(self, tiling: Tiling, dtype: DType) -> None:
        self._tiling = tiling
        self.team = tiling.columns // tiling.part_columns
        self._down = tiling.rows // tiling.part_rows
        self._y, self._x = thread_index() // self.team, thread_index() % self.team
        self._totals = local(dtype, tiling.part_rows * tiling.part_columns)

    def clear(self) -> None:
        fill_with_zeros(self._totals)

    @function
    def add(self, left: Panel, right: Panel) -> None:
        assert isinstance(left, RegisterPanel) and isinstance(right, RegisterPanel)
        rows, columns = self._tiling.part_rows, self._tiling.part_columns
        ys = [self._y + block * self._down for block in range(rows // WIDTH)]
        xs = [self._x + block * self.team for block in range(columns // WIDTH)]
        for depth in inner(self._tiling.depth):
            a = [value for y in ys for value in left.scalars(depth, y)]
            b = [value for x in xs for value in right.scalars(depth, x)]
            for i in static(range(rows * columns)):
                self._totals[i] = fma(a[i // columns], b[i % columns], self._totals[i])

    def _row(self, number: Position) -> Position:
        return (number // WIDTH * self._down + self._y) * WIDTH + number % WIDTH

    def _vector(self, row: Position, block: Position) -> tuple[Position, list[Value]]:
        first = row * (self._tiling.part_columns // WIDTH) + block
        return block * self.team + self._x, self._totals.lanes(first, WIDTH)

    @function
    def drain(self, write: Drain, width: int) -> None:
        blocks = self._tiling.part_columns // WIDTH
        for i in unrolled(self._tiling.part_rows * blocks):
            write(self._row(i // blocks), *self._vector(i // blocks, i % blocks))

    def shares(self) -> list[Share]:
        blocks = range(self._tiling.part_columns // WIDTH)
        return [
            Share(self._row(row), [self._vector(row, block) for block in blocks])
            for row in range(self._tiling.part_rows)
        ]
