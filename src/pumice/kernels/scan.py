"""The scan template: running totals along rows. The domain is (row, element).

A team of threads walks its row a stretch at a time, and carries the total along. Where there are
too few rows to fill the device, each is cut into parts: one kernel totals the parts, and a second
starts each part from the total of those before it. Either way the work is linear.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import accumulate

from pumice import lang as pl
from pumice.core import algebra
from pumice.core.algebra import ceil_divide
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import FUNCTIONS, Lanes, Span
from pumice.kernels.rows import ELEMENT, ROW, Fold, Teams
from pumice.kernels.template import PARTS, SCRATCH, Built, launch
from pumice.lang.value import Position, Value

_THREADS = 128
_WIDTH = 4
_SHORT = 32  # a row of up to this length is left to one thread
_LEAST_PART = 4096


@dataclass(frozen=True)
class Scan:
    formula: Formula
    fold: Fold
    writes: tuple[Write, ...]
    name: str = "scan"

    @cached_property
    def _is_contiguous(self) -> bool:
        return self.formula.extents[ROW] == 1 or self.formula.runs_along(self.fold.value, ELEMENT)

    def _teams(self, length: int) -> Teams:
        lanes = 1 if length <= _SHORT else 32 if self._is_contiguous else 8
        return Teams(lanes, _THREADS)

    def variants(self, device: Features) -> Sequence[Hashable]:
        length = self.formula.extents[ELEMENT]
        lengths = [length] if isinstance(length, int) else [_SHORT, 2 * _LEAST_PART]
        split = [Teams(_THREADS, _THREADS, split=True)] * (max(lengths) >= 2 * _LEAST_PART)
        return [*map(self._teams, lengths), *split]

    def choose(self, device: Features, sizes: Bindings) -> tuple[Hashable, int]:
        rows, length = (algebra.evaluate(extent, sizes) for extent in self.formula.extents)
        parts = min(8 * device.multiprocessors // rows, length // _LEAST_PART)
        return (
            (Teams(_THREADS, _THREADS, split=True), parts)
            if parts > 1
            else (self._teams(length), 1)
        )

    def build(self, device: Features, variant: Hashable) -> Built:
        assert isinstance(variant, Teams)
        rows = self.formula.extents[ROW]
        groups = rows * PARTS if variant.split else ceil_divide(rows, variant.count)
        scan = launch(self.name, _THREADS, groups, device, partial(self._scan, variant))
        if not variant.split:
            return Built((scan,))
        totals = launch("totals", _THREADS, groups, device, partial(self._total, variant))
        return Built((totals, scan), groups * self.fold.dtype.itemsize)

    def _stretches(self, teams: Teams, part: Position) -> tuple[Position, Position]:
        """The first stretch of a part, and the end. The last parts may be empty."""
        count = ceil_divide(self.formula.extents[ELEMENT], teams.lanes * _WIDTH)
        each = pl.size(ceil_divide(count, PARTS) if teams.split else count)
        return part * each, (part + 1) * each

    def _span(self, row: Position, vector: Position) -> Span:
        return Span((row, vector), ELEMENT, _WIDTH, (True, True))

    def _values(self, span: Span) -> list[Value]:
        return Lanes(self.formula, span).values_or(self.fold.value, self.fold.identity)

    @pl.function
    def _total(self, teams: Teams, group: Value) -> None:
        fold, combine, lane = self.fold, FUNCTIONS[self.fold.function], pl.thread_index()
        row, (first, stop) = group // pl.size(PARTS), self._stretches(teams, group % pl.size(PARTS))
        total = pl.constant(fold.identity, fold.dtype)
        for stretch in range(first, stop):
            total = reduce(combine, self._values(self._span(row, stretch * _THREADS + lane)), total)
        total = pl.reduce_lanes(total, combine, _THREADS, 1)
        if lane == 0:
            pl.tensor(SCRATCH, fold.dtype).store(group, [total])

    @pl.function
    def _scan(self, teams: Teams, group: Value) -> None:
        fold, combine, thread = self.fold, FUNCTIONS[self.fold.function], pl.thread_index()
        stride = 1 if self._is_contiguous else teams.count
        lane = thread // stride % teams.lanes
        team = thread // teams.lanes if self._is_contiguous else thread % teams.count
        carried = nothing = pl.constant(fold.identity, fold.dtype)
        row, part = group * teams.count + team, pl.constant(0, thread.dtype)
        if teams.split:
            row, part = group // pl.size(PARTS), group % pl.size(PARTS)
            for earlier in range(group - part + lane, group, _THREADS):
                carried = combine(carried, *pl.tensor(SCRATCH, fold.dtype).load(earlier))
            carried = pl.reduce_lanes(carried, combine, _THREADS, 1)
        first, stop = self._stretches(teams, part)
        for stretch in range(first, stop):
            span = self._span(row, stretch * teams.lanes + lane)
            running = list(accumulate(self._values(span), combine))
            before, total = pl.scan_lanes(running[-1], combine, nothing, teams.lanes, stride)
            start = combine(carried, before)
            Lanes(self.formula, span, [[combine(start, x) for x in running]]).write(self.writes)
            carried = combine(carried, total)
