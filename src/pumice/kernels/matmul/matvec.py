"""A few rows times weights in quantised blocks, as a language model has them for each token.

A workgroup takes a few columns through K, a chunk at a time. It computes that chunk of the rows
once, into shared memory, so any formula may lead to them. A team of threads shares some of the
columns, and each thread takes the groups whose codes lie in the same bytes.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product
from operator import add, or_
from typing import cast

from pumice.core import algebra
from pumice.core.algebra import Index, ceil_divide
from pumice.core.blocks import ALL_FORMATS, GROUP, ONES, Quad
from pumice.core.dtypes import FLOAT32, INT32, UINT32
from pumice.core.features import Features
from pumice.core.sizes import Bindings, Size
from pumice.ir.types import VectorType
from pumice.kernels.blocks import BlockReader
from pumice.kernels.formula import Formula, Load, Write
from pumice.kernels.functions import FUNCTIONS
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.matmul.operands import COLUMN, ROW, K
from pumice.kernels.template import KernelPass, Option, is_ragged, launch
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.memory import pack
from pumice.lang.mma.registers import dot
from pumice.lang.threads import alternating_boards
from pumice.lang.value import IrValue, Position

MOST_ROWS, _BESIDE_MATRICES = 16, 4
_TILE_ROWS = 8
_LANES, _THREADS, _LONGEST_CHUNK = 32, 256, 4096
_AHEAD = 4  # a thread's reads of weights that start before the rows are staged
ROUNDING = 1.5 * 2**23  # a sum with it has a whole number in its lowest bits


def suits(rows: Size, device: Features, *, is_half: bool) -> bool:
    """With more rows, a GPU's tiles are faster."""
    most = _BESIDE_MATRICES if is_half and device.subgroup_matrix else MOST_ROWS
    return device.lanes > 0 or rows <= most


@dataclass(frozen=True)
class MatvecVariant:
    rows: int
    columns: int
    """Those of one team."""
    turns: int
    """Those that a team takes over a chunk."""
    threads: int
    in_bytes: bool

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns} for a team" + ", int8" * self.in_bytes


@dataclass(frozen=True)
class MatvecTemplate:
    formula: Formula
    left: int
    right: int
    squared: int | None
    """The sums of its squares along K are the epilogue's second accumulator."""
    epilogue: tuple[Write, ...]
    is_coarse: bool
    """Whether the rows may be rounded to int8."""
    name: str = "matvec"

    @property
    def sharers(self) -> tuple[int, int]:
        return ALL_FORMATS[cast(Load, self.formula.steps[self.right]).format].sharers

    @property
    def k_size(self) -> int:
        return cast(int, self.formula.extents[K])

    def _variant(self, device: Features, rows: int, columns: int) -> MatvecVariant:
        """For so many rows, and so many columns in all."""
        in_bytes, threads = self.is_coarse and device.byte_dots, min(_THREADS, device.max_threads)
        step = _LANES * GROUP * self.sharers[0]
        room = (device.shared_bytes - 2 * 4 * threads) // (2 if in_bytes else 5)
        own = min(1 << (rows - 1).bit_length(), _TILE_ROWS, 1 << (room // step).bit_length() - 1)
        most = min(room // own, _LONGEST_CHUNK) // step
        turns = min(range(1, most + 1), key=lambda n: -(-self.k_size // (n * step)) * (n + 1))
        # More columns share the staging, as long as there are workgroups for all multiprocessors.
        groups = -(-rows // own) * columns / (threads // _LANES)
        wanted = device.performance.cores * (1.5 if own == 1 else 0.9)
        is_roomy = own == 1 or (in_bytes and device.performance.registers > 128)
        shared = next((n for n in ((4, 2) if is_roomy else (2,)) if groups / n >= wanted), 1)
        return MatvecVariant(own, shared, turns, threads, in_bytes)

    def variants(self, device: Features) -> Sequence[MatvecVariant]:
        batch, rows, columns, _ = self.formula.extents
        counts = [rows] if isinstance(rows, int) else range(1, MOST_ROWS + 1)
        wholes = [n] if isinstance(n := batch * columns, int) else [1 << i for i in range(24)]
        return list(dict.fromkeys(self._variant(device, *x) for x in product(counts, wholes)))

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        batch, rows, columns, _ = (algebra.evaluate(x, sizes) for x in self.formula.extents)
        best = self._variant(device, rows, batch * columns)
        smaller = replace(best, turns=1), replace(best, turns=1, columns=1)
        return [*map(Option, dict.fromkeys([best, *smaller]))]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, MatvecVariant)
        batch, rows, columns, _ = self.formula.extents
        down = ceil_divide(rows, variant.rows)
        groups = batch * down * ceil_divide(columns, variant.threads // _LANES * variant.columns)
        main = launch(self.name, variant.threads, groups, device, partial(_multiply, self, variant))
        return [replace(main, points=batch * down * columns * (self.k_size // 4))]


def _multiply(template: MatvecTemplate, variant: MatvecVariant, group: IrValue) -> None:
    _Workgroup(template, variant, group).run()


class _Workgroup:
    """A unit is the groups that one thread takes in a turn."""

    def __init__(self, template: MatvecTemplate, variant: MatvecVariant, group: IrValue) -> None:
        self._own, self._variant, self._formula = template, variant, template.formula
        _, rows, columns, _ = template.formula.extents
        teams, thread = variant.threads // _LANES, pl.thread_index()
        across, down = (
            ceil_divide(columns, teams * variant.columns),
            ceil_divide(rows, variant.rows),
        )
        outer, self._lane = group // pl.size(down), thread % _LANES
        self._team = outer % pl.size(across) * teams + thread // _LANES
        self._batch, self._first_row = (
            outer // pl.size(across),
            group % pl.size(down) * variant.rows,
        )
        self._count, self._stride = template.sharers
        self._units = _LANES * variant.turns
        self._groups = self._units * self._count
        self._vectors = 1 if variant.in_bytes else 4
        slots = variant.rows * self._groups
        element = VectorType(UINT32 if variant.in_bytes else FLOAT32, 4)
        self._staged = pl.shared(element, self._vectors * slots)
        self._facts = pl.shared(VectorType(FLOAT32, 4), slots)
        """For each group, its scale, its sum and the sum of its squares."""
        self._totals = pl.local(FLOAT32, variant.rows * (variant.columns + 1))

    @pl.function
    def run(self) -> None:
        variant, chunks = self._variant, -(-self._own.k_size // (GROUP * self._groups))
        self._totals.assign([pl.constant(0, FLOAT32)] * self._totals.length)
        for chunk in [0] if chunks == 1 else rolled(0, chunks):
            for turn in pl.static(
                range(min(variant.turns, _AHEAD // (variant.rows * variant.columns)))
            ):
                for column in pl.static(range(variant.columns)):
                    self._weights(chunk, turn, column)
            for slot in rolled(pl.thread_index(), variant.rows * self._groups, variant.threads):
                self._stage(chunk, slot // self._groups, slot % self._groups)
            pl.barrier()
            for turn in pl.static(range(variant.turns)):
                self._accumulate(chunk, turn)
            if chunks > 1:
                pl.barrier()
        self._finish()

    def _slot(self, row: Position, member: Position, unit: Position) -> Position:
        """Neighbouring threads read neighbouring slots."""
        return (row * self._count + member) * self._units + unit

    def _stage(self, chunk: Position, row: Position, group: Position) -> None:
        own, rows = self._own, self._formula.extents[ROW]
        edges = (
            False,
            is_ragged(rows, self._variant.rows),
            False,
            own.k_size % (GROUP * self._groups) > 0,
        )
        position = self._batch, self._first_row + row, 0, chunk * self._groups + group
        lanes = Lanes(self._formula, Span(position, K, GROUP, edges))
        values, squares = lanes.values_or(own.left, 0), pl.constant(0, FLOAT32)
        for x in () if own.squared is None else lanes.values_or(own.squared, 0):
            squares = pl.fma(x, x, squares)
        span, scale, total = (
            self._count * self._stride,
            pl.constant(1, FLOAT32),
            reduce(add, values),
        )
        if self._variant.in_bytes:
            values, scale, total = _rounded(values)
        unit = group // span * self._stride + group % self._stride
        slot = self._slot(row, group % span // self._stride, unit)
        for i in range(self._vectors):
            self._staged[i * self._facts.length + slot] = pack(values[4 * i : 4 * i + 4])
        self._facts[slot] = pack([scale, total, squares, squares])

    def _weights(
        self, chunk: Position, turn: int, column: int
    ) -> list[list[tuple[BlockReader, Quad]]]:
        """The quads of each of a unit's groups. Past an edge they are the last, times zeros."""
        columns, units = self._formula.extents[COLUMN], self._own.k_size // (GROUP * self._count)
        unit, at = (
            chunk * self._units + turn * _LANES + self._lane,
            self._team * self._variant.columns + column,
        )
        if units % self._units:
            unit = pl.select(unit < units, unit, units - 1)
        if is_ragged(columns, self._variant.threads // _LANES * self._variant.columns):
            at = pl.select(at < pl.size(columns), at, 0)
        part = Index("part", self._stride)
        start = GROUP * algebra.of(part) if self._stride > 1 else 0
        span = Span(
            (self._batch, 0, at, unit // self._stride),
            K,
            GROUP * self._count * self._stride,
            [False] * 4,
        )
        lanes, given = Lanes(self._formula, span), {part: unit % self._stride}
        firsts = (start + GROUP * self._stride * member for member in range(self._count))
        readers = [
            [lanes.block(self._own.right, x + i, given) for i in range(0, GROUP, 4)] for x in firsts
        ]
        return [[(reader, reader.quad()) for reader in group] for group in readers]

    def _accumulate(self, chunk: Position, turn: int) -> None:
        variant, totals = self._variant, self._totals
        weights = [self._weights(chunk, turn, column) for column in range(variant.columns)]
        for member, row in product(range(self._count), range(variant.rows)):
            slot = self._slot(row, member, turn * _LANES + self._lane)
            (scale, total, squares, _), first = (
                self._facts.lanes(slot, 4),
                row * (variant.columns + 1),
            )
            places = (i * self._facts.length + slot for i in range(self._vectors))
            values = [x for place in places for x in self._staged.lanes(place, 4)]
            for column, unit in enumerate(weights):
                quads, offset = unit[member], unit[member][0][1].offset
                found = self._dot(quads, values, scale, total)
                running = pl.fma(found, quads[0][1].scale, totals[first + column])
                totals[first + column] = (
                    running if offset is None else pl.fma(offset, total, running)
                )
            if self._own.squared is not None:
                totals[first + variant.columns] += squares

    def _dot(
        self,
        quads: Sequence[tuple[BlockReader, Quad]],
        values: Sequence[IrValue],
        scale: IrValue,
        total: IrValue,
    ) -> IrValue:
        """That of a group's codes, less their zero, with a group of a row."""
        if not self._variant.in_bytes:
            pairs = zip(
                (x for reader, quad in quads for x in reader.floats(quad)), values, strict=True
            )
            return reduce(
                lambda found, pair: pl.fma(pair[0], pair[1], found), pairs, pl.constant(0, FLOAT32)
            )
        found = pl.constant(0, INT32)
        for (_, quad), word in zip(quads, values, strict=True):
            found = dot(quad.codes, word, found)
        scaled, zero = found.cast(FLOAT32) * scale, quads[0][1].zero
        return pl.fma(total, pl.constant(-zero, FLOAT32), scaled) if zero else scaled

    @pl.function
    def _finish(self) -> None:
        """The n-th thread of a team writes its n-th result."""
        variant, (_, rows, columns, _) = self._variant, self._formula.extents
        across = partial(
            pl.reduce_lanes, combine=add, lanes=_LANES, stride=1, boards=alternating_boards()
        )
        result = squares = pl.constant(0, FLOAT32)
        row, column = self._lane // variant.columns, self._lane % variant.columns
        for i in pl.static(range(variant.rows)):
            *sums, own = self._totals.lanes(i, variant.columns + 1)
            for j in pl.static(range(variant.columns)):
                result = pl.select(self._lane == i * variant.columns + j, across(sums[j]), result)
            if self._own.squared is not None:
                squares = pl.select(row == i, across(own), squares)
        position = self._batch, self._first_row + row, self._team * variant.columns + column, 0
        if (
            row < variant.rows
            and position[ROW] < pl.size(rows)
            and position[COLUMN] < pl.size(columns)
        ):
            span = Span(position, COLUMN, 1, [False] * 4)
            Lanes(self._formula, span, [[result], [squares]]).write(self._own.epilogue)


def _rounded(values: Sequence[IrValue]) -> tuple[list[IrValue], IrValue, IrValue]:
    """Words of int8, their scale, and the sum that they stand for. A NaN reaches the scale."""
    magnitudes = (x.bitcast(UINT32) & 0x7FFFFFFF for x in values)
    peak = reduce(FUNCTIONS["maximum"], magnitudes).bitcast(FLOAT32)
    factor = pl.select(peak > 2.0**-100, 127.0 / peak, 0.0)
    codes = [
        pl.fma(x, factor, pl.constant(ROUNDING, FLOAT32)).bitcast(UINT32) & 255 for x in values
    ]
    words = [reduce(or_, (codes[i + j] << 8 * j for j in range(4))) for i in range(0, GROUP, 4)]
    count = pl.constant(0, INT32)
    for word in words:
        count = dot(word, pl.constant(ONES, UINT32), count)
    scale = peak * (1 / 127)
    return words, scale, count.cast(FLOAT32) * scale
