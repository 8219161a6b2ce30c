"""Fourier transforms. Each lane takes a row through all passes, in the thread's own memory.

Few rows, and very long ones, take a kernel for each pass, as on a GPU.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.walks import At, Point, Walk, transposed
from pumice.kernels.fourier import Complex, FftTemplate
from pumice.kernels.template import KernelPass, Option
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.value import IrValue, Position

_ACROSS = "across rows"
_LEAST_ROWS = 4
_POINTS = 8  # of a butterfly, so that it stays in registers


@dataclass(frozen=True)
class CpuFft(CpuTemplate[FftTemplate]):
    def _room(self, lanes: int) -> int:
        """The numbers of a board."""
        return (2 * self.work.length + lanes) * lanes

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        fits = 2 * self._room(device.lanes) * self.work.dtype.itemsize <= device.shared_bytes
        has_rows = algebra.evaluate(self.formula.extents[0], sizes) >= _LEAST_ROWS
        return [Option(_ACROSS if fits and has_rows else "")]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        if variant != _ACROSS:
            return self.work.build(device, "")
        groups, points = (
            ceil_divide(self.formula.extents[0], device.lanes),
            algebra.product(self.formula.extents),
        )
        return [
            self._launch(device, groups, self._all, points=points * self.work.length.bit_length())
        ]

    def _point(self, walk: Walk, row: Term, number: Term, *result: IrValue) -> Point:
        """Of a row's `number`-th real number."""
        element, part = algebra.divide(number, 2)
        own = At(element, walk.checked(number, 2 * self.work.length).inside)
        return walk.point([walk.checked(row, self.formula.extents[0]), own, part], result)

    @pl.function
    def _all(self, group: IrValue) -> None:
        walk, work, lane = Walk(self.formula), self.work, pl.thread_index()
        width, squares = walk.width, -(-2 * work.length // walk.width)
        first = walk.index(group, ceil_divide(self.formula.extents[0], width)) * width
        source, target, tile = (
            pl.shared(work.dtype, n) for n in (*[self._room(width)] * 2, width * width)
        )
        for square in rolled(0, squares):
            numbers = walk.index(square, squares) * width + walk.lane
            for row in rolled(0, width):
                point = self._point(walk, first + walk.index(row, width), numbers)
                tile[row * width + lane] = point.value_or(work.value, 0)
            _turn(tile, 0, source, square)
        for radix, done in work.passes(_POINTS):
            for index in rolled(0, work.length // radix):
                for _, element, x in work.butterfly(
                    radix, done, pl.index(index), partial(_load, source)
                ):
                    target[2 * element * width + lane], target[(2 * element + 1) * width + lane] = x
            source, target = target, source
        for square in rolled(0, squares):
            numbers = walk.index(square, squares) * width + walk.lane
            _turn(source, square, tile, 0)
            for row in rolled(0, width):
                own = first + walk.index(row, width)
                self._point(walk, own, numbers, tile[row * width + lane]).write(work.writes)


def _turn(source: pl.ScratchArray, old: Position, target: pl.ScratchArray, new: Position) -> None:
    """Transpose the `old`-th square into the `new`-th."""
    width, lane = pl.features().lanes, pl.thread_index()
    square = transposed([source[(old * width + i) * width + lane] for i in range(width)])
    for i, vector in enumerate(square):
        target[(new * width + i) * width + lane] = vector


def _load(board: pl.ScratchArray, _: IrValue, element: IrValue) -> Complex:
    return Complex(
        *(board[(2 * element + i) * pl.features().lanes + pl.thread_index()] for i in (0, 1))
    )
