"""The scan template: running totals along rows. The domain is (row, element).

A team of threads walks its row a chunk at a time, and carries the total along. Where there are
too few rows to fill the device, each is cut into parts: one kernel totals the parts, and a second
starts each part from the total of those before it. Either way the work is linear.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate

from pumice.core import algebra
from pumice.core.algebra import ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import UINT32
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.functions import FUNCTIONS
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.rows import ELEMENT, ROW, Teams
from pumice.kernels.template import PARTS, KernelPass, Option, launch, scratch_in, scratch_out
from pumice.kernels.totals import Fold
from pumice.lang import bare as pl
from pumice.lang.threads import Item
from pumice.lang.value import IrValue, Position

_THREADS = 128
_WIDTH = 4
_SHORT = 32  # a row of up to this length is left to one thread
_LEAST_PART = 4096
_SCRATCH = ("totals", "starts")


@dataclass(frozen=True)
class ScanTemplate:
    formula: Formula
    fold: Fold
    starts: int | None
    """The step that says where a total starts again."""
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

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        rows, length = (algebra.evaluate(extent, sizes) for extent in self.formula.extents)
        parts = min(8 * device.performance.cores // rows, length // _LEAST_PART)
        if parts > 1:
            return [Option(Teams(_THREADS, _THREADS, split=True), parts)]
        return [Option(self._teams(length))]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, Teams)
        rows = self.formula.extents[ROW]
        groups = rows * PARTS if variant.split else ceil_divide(rows, variant.count)
        scan = launch(self.name, _THREADS, groups, device, partial(self._scan, variant))
        if not variant.split:
            return [scan]
        totals = launch("totals", _THREADS, groups, device, partial(self._total, variant))
        return [totals, scan]

    def _chunks(self, teams: Teams, part: Position) -> tuple[Position, Position]:
        """The first chunk of a part, and the end. The last parts may be empty."""
        count = ceil_divide(self.formula.extents[ELEMENT], teams.lanes * _WIDTH)
        each = pl.size(ceil_divide(count, PARTS) if teams.split else count)
        return part * each, (part + 1) * each

    def _span(self, row: Position, vector: Position) -> Span:
        return Span((row, vector), ELEMENT, _WIDTH, (True, True))

    # An item is a total and, if totals start again, whether one did within it.

    def _nothing(self) -> Item:
        total = pl.constant(self.fold.identity, self.fold.dtype)
        return [total] if self.starts is None else [total, pl.constant(0, UINT32)]

    def _items(self, span: Span) -> list[Item]:
        lanes = Lanes(self.formula, span)
        values = lanes.values_or(self.fold.value, self.fold.identity)
        if self.starts is None:
            return [[value] for value in values]
        starts = lanes.values_or(self.starts, False)
        return [[x, start.cast(UINT32)] for x, start in zip(values, starts, strict=True)]

    def _combine(self, first: Item, second: Item) -> Item:
        total = FUNCTIONS[self.fold.function](first[0], second[0])
        if self.starts is None:
            return [total]
        return [pl.select(second[1] == 0, total, second[0]), first[1] | second[1]]

    def _across(self, item: Item, lanes: int, stride: int = 1) -> tuple[Item, Item]:
        return pl.scan_lanes(item, self._combine, self._nothing(), lanes, stride)

    @pl.function
    def _total(self, teams: Teams, group: IrValue) -> None:
        total, lane = self._nothing(), pl.thread_index()
        row, (first, stop) = group // pl.size(PARTS), self._chunks(teams, group % pl.size(PARTS))
        for chunk in range(first, stop):
            item = reduce(self._combine, self._items(self._span(row, chunk * _THREADS + lane)))
            in_order = item if self.starts is None else self._across(item, _THREADS)[1]
            total = self._combine(total, in_order)
        if self.starts is None:
            total = [pl.reduce_lanes(total[0], FUNCTIONS[self.fold.function], _THREADS, 1)]
        if lane == 0:
            count = self.formula.extents[ROW] * PARTS
            for name, value in zip(_SCRATCH, total, strict=False):
                scratch_out(value.dtype, count, name).store(group, [value])

    @pl.function
    def _before(self, group: IrValue, part: IrValue) -> Item:
        """The total of the parts of a row before this workgroup's."""
        total = self._nothing()
        for first in range(group - part, group, _THREADS):
            item, earlier = self._nothing(), first + pl.thread_index()
            if earlier < group:
                pairs = zip(_SCRATCH, item, strict=False)
                item = [scratch_in(value.dtype, name).load(earlier)[0] for name, value in pairs]
            total = self._combine(total, self._across(item, _THREADS)[1])
        return total

    @pl.function
    def _scan(self, teams: Teams, group: IrValue) -> None:
        thread, stride = pl.thread_index(), 1 if self._is_contiguous else teams.count
        lane = thread // stride % teams.lanes
        team = thread // teams.lanes if self._is_contiguous else thread % teams.count
        row, part, carried = group * teams.count + team, pl.index(0), self._nothing()
        if teams.split:
            row, part = group // pl.size(PARTS), group % pl.size(PARTS)
            carried = self._before(group, part)
        first, stop = self._chunks(teams, part)
        for chunk in range(first, stop):
            span = self._span(row, chunk * teams.lanes + lane)
            running = list(accumulate(self._items(span), self._combine))
            before, total = self._across(running[-1], teams.lanes, stride)
            start = self._combine(carried, before)
            totals = [self._combine(start, item)[0] for item in running]
            Lanes(self.formula, span, [totals]).write(self.writes)
            carried = self._combine(carried, total)
