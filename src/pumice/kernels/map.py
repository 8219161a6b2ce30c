"""The map template: each thread computes one vector of elements, or a square that it transposes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pumice.core import algebra
from pumice.core.algebra import ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import working
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Load, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import KernelPass, Option, is_ragged, launch
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import inner, rolled
from pumice.lang.value import IrValue

_LINE, _ELEMENT = 1, 2
_LEAST_TAILED = 1 << 16  # elements that repay the code for vectors and then for a rest
_SIDE, _MOST_TILES = 32, 3  # in shared memory
_ACROSS = 16  # the squares in a row of a workgroup


@dataclass(frozen=True)
class MapTemplate:
    """The domain is (element), or (outer, line, element) where reads run across the lines."""

    formula: Formula
    writes: tuple[Write, ...]
    name: str = "map"
    accumulates: bool = False
    """Whether it reads what it has written for an earlier element. Only a CPU's may."""

    def variants(self, device: Features) -> Sequence[Hashable]:
        return [""]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        return [Option("")]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        if len(self.formula.domain) == 1:
            return [self._plain(device)]
        formula, kinds = (
            self.formula,
            [self.formula.dtypes[x.slot] for x in self.crossing.values()],
        )
        has_squares = min(formula.widest(_LINE), formula.widest(_ELEMENT)) > 1
        fits = 0 < len(kinds) <= _MOST_TILES and all(working(x).itemsize == 4 for x in kinds)
        return [self._in_tiles(device) if fits and not has_squares else self._in_squares(device)]

    @cached_property
    def crossing(self) -> dict[int, Load]:
        """The reads whose neighbours lie across the lines."""
        steps = enumerate(self.formula.steps)
        return {i: x for i, x in steps if isinstance(x, Load) and self.formula.runs_along(i, _LINE)}

    @cached_property
    def is_scalar(self) -> bool:
        """Whether each thread takes single elements, however many there are."""
        is_tailed = len(self.formula.domain) == 1 and self._is_dense
        return self.formula.widest(-1) == 1 and not is_tailed

    @property
    def _is_dense(self) -> bool:
        """Whether all that it reads and writes lies in order, or is one number."""
        reads = [step for step in self.formula.steps if isinstance(step, Load)]
        element = algebra.of(self.formula.domain[0])
        offsets = [*(read.offset for read in reads), *(write.offset for write in self.writes)]
        return all(offset == element or not algebra.indices(offset) for offset in offsets)

    def _compute(self, span: Span) -> None:
        Lanes(self.formula, span).write(self.writes)

    def _plain(self, device: Features) -> KernelPass:
        count, width = self.formula.extents[0], self.formula.widest(0)
        if width == 1 and not algebra.is_below(count, _LEAST_TAILED) and self._is_dense:
            width = self.formula.full_width
        width = 1 if self.formula.is_emulated(device) else width
        vectors, rest = algebra.divide(count, width)
        threads = min(256, device.max_threads)
        if isinstance(vectors, int) and rest == 0:
            threads = min(threads, vectors)

        @pl.function
        def body(group: IrValue) -> None:
            index = group * threads + pl.thread_index()
            if rest == 0:
                self._compute(Span([index], 0, width, [is_ragged(vectors, threads)]))
            elif index < pl.size(vectors):
                self._compute(Span([index], 0, width, [False], is_whole=True))
            else:  # the last threads each take one of the elements that are left
                self._compute(Span([index + pl.size(vectors * (width - 1))], 0, 1, [True]))

        return launch(self.name, threads, ceil_divide(vectors + rest, threads), device, body)

    def _in_squares(self, device: Features) -> KernelPass:
        formula, (outer, lines, length) = self.formula, self.formula.extents
        squares = min(16, device.max_threads // _ACROSS)  # in a column
        height, width = formula.widest(_LINE), formula.widest(_ELEMENT)
        height, width = (1, 1) if formula.is_emulated(device) else (height, width)
        tile = (squares * height, _ACROSS * width)
        down, across = ceil_divide(lines, tile[0]), ceil_divide(length, tile[1])
        edges = (False, is_ragged(lines, tile[0]), is_ragged(length, tile[1]))

        def body(group: IrValue) -> None:
            thread, strip = pl.thread_index(), group // pl.size(across)
            batch = strip // pl.size(down)
            y = strip % pl.size(down) * squares + thread % squares
            x = group % pl.size(across) * _ACROSS + thread // squares
            spans = (Span((batch, y, x * width + j), _LINE, height, edges) for j in range(width))
            columns = [Lanes(formula, span) for span in spans]
            crossed = {step: [lanes.values(step) for lanes in columns] for step in self.crossing}
            for i in range(height):
                read = {step: [column[i] for column in square] for step, square in crossed.items()}
                span = Span((batch, y * height + i, x), _ELEMENT, width, edges)
                Lanes(formula, span, known=read).write(self.writes)

        return launch(self.name, squares * _ACROSS, outer * down * across, device, body)

    def _in_tiles(self, device: Features) -> KernelPass:
        """Without vectors, only a workgroup can both read and write whole cache lines."""
        formula, (outer, lines, length) = self.formula, self.formula.extents
        down, across = ceil_divide(lines, _SIDE), ceil_divide(length, _SIDE)
        edges, rows = (False, is_ragged(lines, _SIDE), is_ragged(length, _SIDE)), 4

        @pl.function
        def body(group: IrValue) -> None:
            strip, x = group // pl.size(across), group % pl.size(across) * _SIDE
            batch, y = strip // pl.size(down), strip % pl.size(down) * _SIDE
            lane, first = pl.thread_index() % _SIDE, pl.thread_index() // _SIDE
            kinds = {i: working(formula.dtypes[read.slot]) for i, read in self.crossing.items()}
            tiles = {i: pl.shared(dtype, _SIDE * (_SIDE + 1)) for i, dtype in kinds.items()}
            for turn in inner(_SIDE // rows):
                row = first + turn * rows
                lanes = Lanes(formula, Span((batch, y + lane, x + row), _LINE, 1, edges))
                for i, tile in tiles.items():
                    tile[row * (_SIDE + 1) + lane] = lanes.values(i)[0]
            pl.barrier()
            count = _SIDE // rows
            for turn in rolled(0, count) if formula.is_emulated(device) else inner(count):
                row = first + turn * rows
                read = {i: [tile[lane * (_SIDE + 1) + row]] for i, tile in tiles.items()}
                span = Span((batch, y + row, x + lane), _ELEMENT, 1, edges)
                Lanes(formula, span, known=read).write(self.writes)

        return launch(self.name, rows * _SIDE, outer * down * across, device, body)
