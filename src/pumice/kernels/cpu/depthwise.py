"""Convolutions whose groups have few channels. A vector of those slides along a run of pixels."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import cast

from pumice.core.algebra import Term, ceil_divide
from pumice.core.features import Features
from pumice.kernels.cpu.lines import Lines
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.walks import At, Walk, part, whole
from pumice.kernels.depthwise import CHANNEL, COLUMN, LINE, TAP, DepthwiseTemplate
from pumice.kernels.template import KernelPass
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.mma.tiles import fill_with_zeros
from pumice.lang.value import IrValue

_LONGEST_RUN = 8


@dataclass(frozen=True)
class CpuDepthwise(CpuTemplate[DepthwiseTemplate]):
    @property
    def _pixels(self) -> int:
        columns = self.formula.extents[COLUMN]
        return (
            -(-columns // -(-columns // _LONGEST_RUN)) if isinstance(columns, int) else _LONGEST_RUN
        )

    @property
    def _runs(self) -> Term:
        return ceil_divide(self.formula.extents[COLUMN], self._pixels)

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        return [self._launch(device, self.formula.extents[LINE] * self._runs, self._slide)]

    @pl.function
    def _slide(self, group: IrValue) -> None:
        walk, extents, pixels = Walk(self.formula), self.formula.extents, self._pixels
        line, run = (
            walk.index(group // pl.size(self._runs), extents[LINE]),
            group % pl.size(self._runs),
        )
        first, span = walk.index(run, self._runs) * pixels, part(run, pixels, extents[COLUMN])
        columns = [walk.checked(first + i, extents[COLUMN]) for i in pl.static(range(pixels))]
        _, _, rows, _, depth, channels = cast(tuple[int, ...], extents)
        sums, results = pl.local(self.work.dtype, pixels), pl.local(self.work.dtype, pixels)

        def visit(vector: At, _: int) -> None:
            fill_with_zeros(sums)
            for turn in rolled(0, rows * depth):
                row, k = walk.index(turn // depth, rows), walk.index(turn % depth, depth)
                self._add_row(walk, [[line, column, row, 0, k, vector] for column in columns], sums)
            results.assign(sums.lanes(0, pixels))
            for column in rolled(span.first, span.stop):
                position = line, walk.index(column, extents[COLUMN]), 0, 0, 0, vector
                walk.point(position, [results[column - span.first]]).write(self.work.epilogue)

        walk.each(Lines(CHANNEL, 1, channels), whole(channels), visit)

    def _add_row(
        self, walk: Walk, pixels: Sequence[list[At | Term]], sums: pl.ScratchArray
    ) -> None:
        """An input is read for the first pixel that needs it, which is inside if any is."""
        work, taps, inputs = (
            self.work,
            range(cast(int, self.formula.extents[TAP])),
            dict[int, IrValue](),
        )

        def read(root: int, pixel: int, tap: int) -> IrValue:
            return walk.point([*pixels[pixel][:TAP], tap, *pixels[pixel][TAP + 1 :]]).value(root)

        weights = [read(work.weight, 0, tap) for tap in taps]
        for pixel, tap in product(range(len(pixels)), taps):
            if (offset := pixel * work.stride + tap * work.dilation) not in inputs:
                inputs[offset] = read(work.picture, pixel, tap)
            sums[pixel] = pl.fma(inputs[offset], weights[tap], sums[pixel])
