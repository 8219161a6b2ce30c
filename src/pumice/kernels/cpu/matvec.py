"""Rows times weights in quantised blocks. Each lane decodes the blocks of one column.

A first kernel computes the rows, and may round them to int8. The second takes a vector of columns
through all rows, a few at a time, so a prompt runs here as a single token does.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import cast

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.blocks import ALL_FORMATS, ONES, Format
from pumice.core.dtypes import FLOAT32, INT8, INT32, UINT32
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.ir.kernel import Bytes
from pumice.kernels.blocks import BlockReader
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.tiles import adds_offset
from pumice.kernels.cpu.walks import At, Walk, across, part
from pumice.kernels.formula import Load
from pumice.kernels.functions import FUNCTIONS
from pumice.kernels.matmul.matvec import ROUNDING, MatvecTemplate
from pumice.kernels.matmul.operands import BATCH, ROW
from pumice.kernels.template import KernelPass, Option, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.mma.registers import dot
from pumice.lang.mma.tiles import fill_with_zeros
from pumice.lang.value import IrValue, earlier

_LONGEST_TURN = 128  # elements. A longer one would read its bytes too far out of order.
_BLOCK_ROWS = 64  # those of a workgroup, which stay in the second-level cache


@dataclass(frozen=True)
class Rows:
    count: int

    def __str__(self) -> str:
        return f"{self.count} at a time"


@dataclass(frozen=True)
class CpuMatvec(CpuTemplate[MatvecTemplate]):
    @property
    def _format(self) -> Format:
        return ALL_FORMATS[cast(Load, self.formula.steps[self.work.right]).format]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        assert device.processor
        rows, most = (
            algebra.evaluate(self.formula.extents[ROW], sizes),
            device.processor.registers // 4,
        )
        return [Option(Rows(1 if rows == 1 else 4 if rows <= 4 else most))]

    def _padded(self, height: int) -> Term:
        return ceil_divide(self.formula.extents[ROW], height) * height

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, Rows)
        (batch, rows, columns, k_size), height = self.formula.extents, variant.count
        lines, points = batch * self._padded(height), batch * rows * columns
        groups = batch * ceil_divide(rows, _BLOCK_ROWS) * ceil_divide(columns, device.lanes)
        work = batch * self._padded(max(height, 4)) * columns * k_size
        return [
            self._launch(
                device, lines, partial(self._stage, height), "rows", lines * (self.work.k_size // 4)
            ),
            self._launch(device, groups, partial(self._multiply, height), "", points, work),
        ]

    @pl.function
    def _stage(self, height: int, line: IrValue) -> None:
        """A span of a row has one scale, and its sum follows that."""
        walk, work, span = Walk(self.formula), self.work, self._format.span
        padded, spans = self._padded(height), work.k_size // span
        lines, squares = self.formula.extents[BATCH] * padded, pl.constant(0, FLOAT32)
        batch = walk.index(line // pl.size(padded), self.formula.extents[BATCH])
        row = walk.checked(walk.index(line % pl.size(padded), padded), self.formula.extents[ROW])
        staged = scratch_out(INT8 if work.is_coarse else FLOAT32, lines * work.k_size, "rows")
        for number in rolled(0, spans):
            first, starts = walk.index(number, spans) * span, pl.static(range(0, span, walk.width))
            points = [walk.point([batch, row, 0, first + x + walk.lane]) for x in starts]
            values = [point.value_or(work.left, 0) for point in points]
            for point in () if work.squared is None else points:
                squares = pl.fma(x := point.value_or(cast(int, work.squared), 0), x, squares)
            if work.is_coarse:
                values, *facts = _rounded(values)
                for i, fact in enumerate(facts):
                    scratch_out(FLOAT32, lines * spans * 2, "facts").store(
                        (line * spans + number) * 2 + i, [fact]
                    )
            for start, value in zip(starts, values, strict=True):
                staged.store(
                    line * work.k_size + number * span + start + pl.thread_index(), [value]
                )
        if work.squared is not None:
            scratch_out(FLOAT32, lines, "squares").store(line, [across(squares, add)])

    def _turn(self, height: int) -> int:
        """Its elements. With blocks that fill whole words, each byte has a known place."""
        elements, length, k_size = self._format.elements, self._format.length, self.work.k_size
        turn = elements * 4 // math.gcd(length, 4)
        turn = turn if k_size % turn == 0 else elements
        return min(turn, _LONGEST_TURN if height == 1 else _LONGEST_TURN // 2)

    @pl.function
    def _multiply(self, height: int, group: IrValue) -> None:
        walk, work, (batches, rows, columns, _) = (
            Walk(self.formula),
            self.work,
            self.formula.extents,
        )
        vectors, blocks = ceil_divide(columns, walk.width), pl.size(ceil_divide(rows, _BLOCK_ROWS))
        outer, turn = group // pl.size(vectors), self._turn(height)
        column = walk.checked(
            walk.index(group % pl.size(vectors), vectors) * walk.width + walk.lane, columns
        )
        batch, span = walk.index(outer // blocks, batches), part(outer % blocks, _BLOCK_ROWS, rows)
        totals, results = pl.local(FLOAT32, height), pl.local(FLOAT32, height)
        for row in rolled(span.first, span.stop, height):
            line = outer // blocks * pl.size(self._padded(height)) + row
            fill_with_zeros(totals)
            for number in rolled(0, work.k_size // turn):
                first = walk.index(number, work.k_size // turn) * turn
                for start in pl.static(range(0, turn, self._format.span)):
                    self._accumulate(walk, [batch, 0, column], first + start, line, totals)
            results.assign(totals.lanes(0, height))
            for i in rolled(0, earlier(span.stop - row, height)):
                squares = (
                    [] if work.squared is None else scratch_in(FLOAT32, "squares").load(line + i)
                )
                position = batch, walk.index(row + i, rows), column, 0
                walk.point(position, [results[i], *squares]).write(work.epilogue)

    def _accumulate(
        self,
        walk: Walk,
        outer: Sequence[At | Term],
        first: Term,
        line: IrValue,
        totals: pl.ScratchArray,
    ) -> None:
        """The span from `first` on, for the rows from `line` on."""
        work, span, rows = self.work, self._format.span, range(totals.length)
        readers = [walk.point([*outer, first + i]).reader(work.right) for i in range(0, span, 4)]

        def place(unit: int, row: int) -> IrValue:
            return (line + row) * (work.k_size // unit) + walk.value(algebra.divide(first, unit)[0])

        if not work.is_coarse:
            for k, weight in enumerate(x for reader in readers for x in reader.values()):
                for i in rows:
                    totals[i] = pl.fma(
                        scratch_in(FLOAT32, "rows").load(place(1, i) + k)[0], weight, totals[i]
                    )
            return
        sums = [pl.constant(0, INT32) for _ in rows]
        for k, reader in enumerate(readers):
            codes, how, zero = _codes(reader)
            words = (scratch_in(UINT32, "rows").load(place(4, i) + k)[0] for i in rows)
            sums = [dot(codes, word, total, how) for word, total in zip(words, sums, strict=True)]
        quad, facts = readers[0].quad(), scratch_in(FLOAT32, "facts")
        offset = (
            quad.offset
            if not zero
            else quad.scale * float(-zero)
            if quad.offset is None
            else pl.fma(quad.scale, float(-zero), quad.offset)
        )
        for i in rows:
            scale, total = (facts.load(place(span, i) * 2 + j)[0] for j in (0, 1))
            running = pl.fma(sums[i].cast(FLOAT32) * scale, quad.scale, totals[i])
            totals[i] = running if offset is None else pl.fma(offset, total, running)


def _codes(reader: BlockReader) -> tuple[IrValue, Bytes, int]:
    """As the processor's dot product takes them best, and their zero."""
    quad = reader.quad()
    if not quad.is_signed:
        return quad.codes, Bytes.SMALL, quad.zero
    if adds_offset(INT8):
        return quad.codes ^ 128 * ONES, Bytes.UNSIGNED, 128
    return quad.codes, Bytes.SIGNED, 0


def _rounded(values: Sequence[IrValue]) -> tuple[list[IrValue], IrValue, IrValue]:
    """Their int8, the scale of those, and the sum that they stand for. A NaN reaches the scale."""
    greater = FUNCTIONS["maximum"]
    peak = across(
        reduce(greater, (x.bitcast(UINT32) & 0x7FFFFFFF for x in values)), greater
    ).bitcast(FLOAT32)
    factor, scale = pl.select(peak > 2.0**-100, 127.0 / peak, 0.0), peak * (1 / 127)
    codes = [
        pl.fma(x, factor, pl.constant(ROUNDING, FLOAT32)).bitcast(INT32).cast(INT8) for x in values
    ]
    total = across(reduce(add, (x.cast(INT32) for x in codes)), add)
    return codes, scale, total.cast(FLOAT32) * scale
