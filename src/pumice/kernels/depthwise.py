"""Convolutions whose groups have few channels. A thread slides its window along a run of pixels.

So it reads each input once for the whole run, and each weight too. In the domain, lines and columns
are the result's, a window has rows of taps, and depth counts the input channels of a group.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple, cast

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import KernelPass, Option, is_ragged, launch
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import inner
from pumice.lang.mma.tiles import fill_with_zeros
from pumice.lang.value import IrValue, Position

LINE, COLUMN, TAP_ROW, TAP, DEPTH, CHANNEL = range(6)
MOST_CHANNELS, MOST_TAPS = 8, 11
"""Of a group, and of a window's row. With more, a matmul or a reduction serves better."""

_WIDTH, _THREADS = 4, 128
_BUSY = 512  # the threads that keep a multiprocessor busy


class Run(NamedTuple):
    pixels: int

    def __str__(self) -> str:
        return f"runs of {self.pixels}"


_LONG, _SINGLE = Run(4), Run(1)
_Place = tuple[Position, Position, Position]
"""A line, the first column of a run, and a vector of channels."""


@dataclass(frozen=True)
class DepthwiseTemplate:
    formula: Formula
    picture: int
    weight: int
    epilogue: tuple[Write, ...]
    dtype: DType
    stride: int
    dilation: int
    """Both are along a line."""
    features: int
    """Those of a group."""
    name: str = "depthwise"

    @property
    def _width(self) -> int:
        return min(_WIDTH, self.formula.widest(CHANNEL))

    @property
    def _deep(self) -> int:
        """The input channels that a thread reads at once. All its features then share a group."""
        is_whole = algebra.is_multiple(self.formula.extents[DEPTH], _WIDTH)
        return _WIDTH if is_whole and self.features % self._width == 0 else 1

    def _counts(self, run: Run) -> tuple[Term, Term, Term]:
        lines, columns, *_, channels = self.formula.extents
        return lines, ceil_divide(columns, run.pixels), ceil_divide(channels, self._width)

    def variants(self, device: Features) -> Sequence[Run]:
        return [_LONG, _SINGLE]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        threads = algebra.evaluate(algebra.product(self._counts(_LONG)), sizes)
        columns = algebra.evaluate(self.formula.extents[COLUMN], sizes)
        is_large = threads >= _BUSY * device.performance.cores and columns > 2
        return [*map(Option, (_LONG, _SINGLE) if is_large else (_SINGLE, _LONG))]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, Run)
        threads = min(_THREADS, device.max_threads)
        groups = ceil_divide(algebra.product(self._counts(variant)), threads)
        return [launch(self.name, threads, groups, device, partial(self._slide, variant, threads))]

    @pl.function
    def _slide(self, run: Run, threads: int, group: IrValue) -> None:
        lines, runs, vectors = map(pl.size, self._counts(run))
        index, width = group * threads + pl.thread_index(), self._width
        line, first = index // vectors // runs, index // vectors % runs * run.pixels
        place = line, first, index % vectors
        _, _, rows, taps, depth, _ = cast(tuple[int, ...], self.formula.extents)
        if line < lines:
            sums, steps = pl.local(self.dtype, run.pixels * width), depth // self._deep
            fill_with_zeros(sums)
            for turn in inner(rows * steps, taps * run.pixels * width * self._deep):
                self._add_row(run, place, turn // steps, turn % steps, sums)
            for pixel in pl.static(range(run.pixels)):
                position = line, first + pixel, 0, 0, 0, place[2]
                span = Span(position, CHANNEL, width, self._edges(run))
                Lanes(self.formula, span, [sums.lanes(pixel, width)]).write(self.epilogue)

    def _edges(self, run: Run) -> tuple[bool, ...]:
        return False, is_ragged(self.formula.extents[COLUMN], run.pixels), *[False] * 4

    def _add_row(
        self, run: Run, place: _Place, row: Position, step: Position, sums: pl.ScratchArray
    ) -> None:
        """One row of the window, for the `step`-th few of a group's input channels."""
        (line, first, vector), width, deep = place, self._width, self._deep
        taps = range(cast(int, self.formula.extents[TAP]))
        # An input is read for the first pixel that needs it, which is inside if any is.
        pairs = reversed([*product(range(run.pixels), taps)])
        readers = {pixel * self.stride + tap * self.dilation: (pixel, tap) for pixel, tap in pairs}
        inputs: dict[int, list[list[IrValue]]] = {}

        def read(pixel: int, tap: int) -> list[list[IrValue]]:
            """For each input channel, what each of the thread's features multiplies."""
            at, edges = (line, first + pixel, row, tap, step), self._edges(run)
            if deep == 1:
                span = Span((*at, vector), CHANNEL, width, edges)
                return [Lanes(self.formula, span).values(self.picture)]
            span = Span((*at, vector * width), DEPTH, deep, edges)
            return [[x] * width for x in Lanes(self.formula, span).values(self.picture)]

        for tap, channel in product(taps, range(deep)):
            position = line, 0, row, tap, step * deep + channel, vector
            span = Span(position, CHANNEL, width, (False,) * 6)
            weights = Lanes(self.formula, span).values(self.weight)
            for pixel in range(run.pixels):
                if (offset := pixel * self.stride + tap * self.dilation) not in inputs:
                    inputs[offset] = read(*readers[offset])
                for lane, pair in enumerate(zip(inputs[offset][channel], weights, strict=True)):
                    sums[pixel * width + lane] = pl.fma(*pair, sums[pixel * width + lane])
