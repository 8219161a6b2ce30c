"""The operands of tiled templates, whose domain begins with (batch, row, column, K)."""

from dataclasses import dataclass, replace

from pumice.core.algebra import Term, ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.ir.types import VECTOR_BYTES
from pumice.kernels.formula import Formula, Load
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import KernelPass, is_ragged, launch, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang.mma.tiles import Fetch, KTile, SharedTile
from pumice.lang.value import IrValue, Position

BATCH, ROW, COLUMN, K = range(4)
_LINE = 64  # a packed line is a multiple of this many elements, so it starts a cache line
_THREADS = 128


@dataclass(frozen=True)
class MatrixOperand:
    """A matrix for each of the batch. Its matmul keeps the axis `kept`, and sums over `summed`."""

    formula: Formula
    root: int
    kept: int
    summed: int
    of_bytes: bool = False
    """Then it is staged along K however it lies, since no instruction transposes bytes."""

    @cached_property
    def k_major(self) -> bool:
        return self.of_bytes or not self.formula.runs_along(self.root, self.kept)

    @property
    def _axes(self) -> tuple[int, int]:
        """That which counts its lines, and that along them."""
        return (self.kept, self.summed) if self.k_major else (self.summed, self.kept)

    @property
    def is_in_blocks(self) -> bool:
        return isinstance(step := self.formula.steps[self.root], Load) and bool(step.format)

    @cached_property
    def is_plain(self) -> bool:
        """Whether it is read as it lies, in whole vectors."""
        step, formula = self.formula.steps[self.root], self.formula
        return (
            isinstance(step, Load)
            and not step.format
            and formula.is_aligned(
                step.offset, self._axes[1], VECTOR_BYTES // formula.dtypes[step.slot].itemsize
            )
        )

    def k_tile(self, extent: int, k_size: int) -> KTile:
        return KTile(extent, k_size, self.k_major)

    def reader(
        self,
        shared_tile: SharedTile,
        batch: Position,
        tile: Position,
        k_tile: Position,
        *,
        packed: bool = False,
    ) -> Fetch:
        """Of the `k_tile`-th K-tile of the `tile`-th tile. What lies past an edge is 0."""
        down, along = (tile, k_tile) if self.k_major else (k_tile, tile)

        def read(line: Position, vector: Position) -> list[IrValue]:
            at = (
                batch,
                down * shared_tile.k_tile.lines + line,
                along * shared_tile.per_line + vector,
            )
            if packed:
                return self._read_packed(shared_tile, *at)
            tiles = (shared_tile.k_tile.lines, shared_tile.k_tile.length)
            return self._read(*at, shared_tile.width, tiles)

        return read

    def _read(
        self, batch: Position, line: Position, vector: Position, width: int, tiles: tuple[int, int]
    ) -> list[IrValue]:
        rank = len(self.formula.domain)
        position, ragged = [batch, *[0] * (rank - 1)], [False] * rank
        for axis, at, tile in zip(self._axes, (line, vector), tiles, strict=True):
            position[axis], ragged[axis] = at, is_ragged(self.formula.extents[axis], tile)
        span = Span(position, self._axes[1], width, ragged)
        return Lanes(self.formula, span).values_or(self.root, 0)

    # A copy in plain lines, for an operand that many tiles would read slowly

    @property
    def _lines(self) -> Term:
        return self.formula.extents[self._axes[0]]

    def _pitch(self, width: int) -> Term:
        return ceil_divide(self.formula.extents[self._axes[1]], _LINE) * (_LINE // width)

    @property
    def packed_count(self) -> Term:
        return self.formula.extents[BATCH] * self._lines * self._pitch(1)

    def pack(self, device: Features, dtype: DType) -> KernelPass:
        width = VECTOR_BYTES // dtype.itemsize
        vectors = self.formula.extents[BATCH] * self._lines * self._pitch(width)

        @pl.function
        def body(group: IrValue) -> None:
            index, pitch = group * _THREADS + pl.thread_index(), pl.size(self._pitch(width))
            line, lines = index // pitch, pl.size(self._lines)
            if index < pl.size(vectors):
                lanes = self._read(line // lines, line % lines, index % pitch, width, (1, _LINE))
                scratch_out(dtype, self.packed_count, self._name).store(index, lanes)

        packing = launch("pack", _THREADS, ceil_divide(vectors, _THREADS), device, body)
        return replace(packing, points=self.packed_count)

    @property
    def _name(self) -> str:
        return f"packed {self.kept}"

    def _read_packed(
        self, shared_tile: SharedTile, batch: Position, line: Position, vector: Position
    ) -> list[IrValue]:
        lines, pitch = pl.size(self._lines), pl.size(self._pitch(shared_tile.width))
        inside = line < lines if is_ragged(self._lines, shared_tile.k_tile.lines) else True
        if is_ragged(self._pitch(1), shared_tile.k_tile.length):
            inside &= vector < pitch
        width = min(shared_tile.width, VECTOR_BYTES // shared_tile.dtype.itemsize)
        runs, scratch = shared_tile.width // width, scratch_in(shared_tile.dtype, self._name)
        first = ((batch * lines + line) * pitch + vector) * runs
        return [lane for i in range(runs) for lane in scratch.load(first + i, width, inside)]
