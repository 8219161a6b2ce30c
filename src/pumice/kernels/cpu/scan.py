"""Running totals, an element after the other. Rows that lie side by side share a vector."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.core.dtypes import FLOAT32, FLOAT64
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.cpu.lines import Lines, cost, lines_of
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.walks import Walk, runs
from pumice.kernels.functions import FUNCTIONS
from pumice.kernels.rows import ELEMENT, ROW
from pumice.kernels.scan import ScanTemplate
from pumice.kernels.template import KernelPass, Option
from pumice.lang import bare as pl
from pumice.lang.value import IrValue

_ACROSS = "across rows"


@dataclass(frozen=True)
class CpuScan(CpuTemplate[ScanTemplate]):
    @property
    def _lines(self) -> Lines:
        roots = [self.work.fold.value, *([] if self.work.starts is None else [self.work.starts])]
        return lines_of(self.formula, ROW, roots, self.work.writes)

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        is_cheap = cost(self.formula, self._lines, [self.work.fold.value], device.lanes, sizes) < 1
        return [Option(_ACROSS if is_cheap else "")]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        lines = self._lines if variant == _ACROSS else None
        groups = lines.count * runs(lines, device.lanes) if lines else self.formula.extents[ROW]
        return [self._launch(device, groups, partial(self._scan, lines))]

    @pl.function
    def _scan(self, lines: Lines | None, group: IrValue) -> None:
        walk, fold, extents = Walk(self.formula), self.work.fold, self.formula.extents
        row = walk.vectors(lines, group)[0] if lines else walk.index(group, extents[ROW])
        # A long sum of float32 would drift.
        wide = FLOAT64 if fold.function == "add" and fold.dtype == FLOAT32 else fold.dtype
        total = pl.constant(fold.identity, wide)
        for element in range(pl.size(extents[ELEMENT])):
            point = walk.point(position := [row, walk.index(element, extents[ELEMENT])])
            total = FUNCTIONS[fold.function](total, x := point.value(fold.value).cast(wide))
            if self.work.starts is not None:
                total = pl.select(point.value(self.work.starts), x, total)
            walk.point(position, [total.cast(fold.dtype)]).write(self.work.writes)
