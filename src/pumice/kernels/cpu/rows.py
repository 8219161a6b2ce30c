"""Folds of rows. A vector takes neighbouring elements of one row, or one element of several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.caching import cached_property
from pumice.core.dtypes import FLOAT64
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.cpu.lines import Lines, cost, has_draws, lines_of
from pumice.kernels.cpu.template import ByLines
from pumice.kernels.cpu.walks import At, Interval, Walk, across, few, part, runs, whole
from pumice.kernels.rows import ELEMENT, ROW, RowsTemplate
from pumice.kernels.template import KernelPass, scratch_in, scratch_out
from pumice.kernels.totals import CompensatedSum, Fold, State, Total, Variance, merged
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.value import IrValue

_PART = {ELEMENT: 1 << 14, ROW: 1 << 9}
"""The elements of a row's part. They are fixed, so that no sum depends on the count of threads."""
_SHORT_FORMULA = 10  # steps. With no more, a total would wait for the last addition.
_MOST_UNROLLED, _SHORT = 9, 17
_JOINING = 24  # about the clocks in which the lanes of a row are combined

_Row = At | Term
_Visit = Callable[[_Row, At | Term, int], None]


@dataclass(frozen=True)
class Way:
    axis: int
    """That of the vectors."""
    split: bool

    def __str__(self) -> str:
        return ("across rows", "along a row")[self.axis] + ", split" * self.split


@dataclass(frozen=True)
class CpuRows(ByLines[RowsTemplate]):
    @cached_property
    def _roots(self) -> list[int]:
        return [fold.value for fold in self.work.folds]

    @cached_property
    def lines(self) -> tuple[Lines, Lines]:
        writes = self.work.row_writes + self.work.element_writes
        return lines_of(self.formula, ROW, self._roots, writes), lines_of(
            self.formula, ELEMENT, self._roots, writes
        )

    def choose(self, device: Features, sizes: Bindings) -> Way:
        length = algebra.evaluate(self.formula.extents[ELEMENT], sizes)
        costs = [cost(self.formula, x, self._roots, device.lanes, sizes) for x in self.lines]
        axis = ROW if costs[ROW] < costs[ELEMENT] + _JOINING / length else ELEMENT
        return Way(axis, self.work.is_plain and length > 2 * _PART[axis])

    def _together(self, way: Way, lanes: int) -> int:
        is_short = len(self.formula.behind(*self._roots)) <= _SHORT_FORMULA
        return few(self.lines[way.axis], lanes, 4 if is_short or has_draws(self.formula) else 1)

    def _teams(self, way: Way, lanes: int) -> Term:
        """The workgroups for all rows."""
        if way.axis == ELEMENT:
            return self.formula.extents[ROW]
        return self.lines[ROW].count * runs(self.lines[ROW], lanes * self._together(way, lanes))

    def _parts(self, way: Way) -> Term:
        return ceil_divide(self.formula.extents[ELEMENT], _PART[way.axis])

    def passes(self, device: Features, variant: Way) -> Sequence[KernelPass]:
        teams, parts, rows = (
            self._teams(variant, device.lanes),
            self._parts(variant),
            self.lines[ROW],
        )
        if not variant.split:
            return [self._launch(device, teams, partial(self._whole, variant))]
        groups, combine = rows.count * runs(rows, device.lanes), partial(self._combine, variant)
        return [
            self._launch(device, teams * parts, partial(self._part, variant)),
            self._launch(device, groups, combine, "combine", self.formula.extents[ROW] * parts),
        ]

    def _rows(self, walk: Walk, way: Way, team: IrValue) -> Sequence[_Row]:
        if way.axis == ELEMENT:
            return [walk.index(team, self.formula.extents[ROW])]
        return walk.vectors(self.lines[ROW], team, self._together(way, walk.width))

    @pl.function
    def _traverse(
        self, walk: Walk, way: Way, rows: Sequence[_Row], span: Interval, visit: _Visit, chains: int
    ) -> None:
        length = self.formula.extents[ELEMENT]
        if way.axis == ELEMENT:
            walk.each(self.lines[ELEMENT], span, partial(visit, rows[0]), chains)
        else:
            is_short = isinstance(length, int) and length <= _MOST_UNROLLED
            for element in (
                pl.static(range(span.stop)) if is_short else rolled(span.first, span.stop)
            ):
                own = walk.index(element, length)
                for number, row in enumerate(rows):
                    visit(row, own, number)

    def _fold(
        self,
        walk: Walk,
        way: Way,
        rows: Sequence[_Row],
        span: Interval,
        folds: Sequence[Fold],
        results: Sequence[Sequence[IrValue]],
    ) -> list[list[State]]:
        """For each fold, the total of each row. `results` has the earlier totals, by row."""
        chains, lanes = self._together(way, walk.width), walk.width if way.axis == ELEMENT else 1
        is_long = not algebra.is_below(self.formula.extents[ELEMENT], _SHORT * lanes)

        def start(fold: Fold) -> Variance | CompensatedSum | Total:
            if fold.is_variance:
                return Variance(fold, chains, 1, fold.is_compensated and is_long)
            if fold.is_compensated and is_long:
                return CompensatedSum(fold, chains)
            return Total(fold, chains, self.formula, False)

        def visit(row: _Row, element: At | Term, chain: int) -> None:
            point = walk.point([row, element], results[chain % len(rows)])
            for total in running:
                total.add(point, chain, 1)

        running = [*map(start, folds)]
        self._traverse(walk, way, rows, span, visit, chains)
        if way.axis == ROW:
            return [total.states() for total in running]
        return [
            [merged(x, total.states(), across)] for x, total in zip(folds, running, strict=True)
        ]

    def _whole(self, way: Way, group: IrValue) -> None:
        walk, work, span = Walk(self.formula), self.work, whole(self.formula.extents[ELEMENT])
        rows = self._rows(walk, way, group)
        results = [[pl.constant(x.identity, x.dtype) for x in work.folds] for _ in rows]
        for numbers in work.passes:
            found = self._fold(walk, way, rows, span, [work.folds[i] for i in numbers], results)
            for number, states in zip(numbers, found, strict=True):
                for own, state in zip(results, states, strict=True):
                    own[number] = state[-1]
        for row, own in zip(rows, results, strict=True):
            walk.point([row, 0], own).write(work.row_writes)

        def write(row: _Row, element: At | Term, number: int) -> None:
            walk.point([row, element], results[number]).write(work.element_writes)

        if work.element_writes:
            self._traverse(walk, way, rows, span, write, 1)

    def _slots(self, walk: Walk, fold: Fold, part: IrValue | int, row: _Row) -> list[IrValue]:
        rows = pl.size(self.formula.extents[ROW])
        return [(part * fold.parts + i) * rows + walk.value(row) for i in range(fold.parts)]

    @pl.function
    def _part(self, way: Way, group: IrValue) -> None:
        walk, (count, length), parts = Walk(self.formula), self.formula.extents, self._parts(way)
        if way.axis == ELEMENT:  # neighbouring workgroups read neighbouring memory
            team, number = group // pl.size(parts), group % pl.size(parts)
        else:
            teams = pl.size(self._teams(way, walk.width))
            team, number = group % teams, group // teams
        rows, folds = self._rows(walk, way, team), self.work.folds
        found = self._fold(
            walk, way, rows, part(number, _PART[way.axis], length), folds, [()] * len(rows)
        )
        for i, (fold, states) in enumerate(zip(folds, found, strict=True)):
            scratch = scratch_out(fold.dtype, count * parts * fold.parts, f"parts {i}")
            for row, state in zip(rows, states, strict=True):
                if walk.point([row, 0]).masks[0]:
                    for slot, x in zip(self._slots(walk, fold, number, row), state, strict=True):
                        scratch.store(slot, [x])

    def _combine(self, way: Way, group: IrValue) -> None:
        (row,) = (walk := Walk(self.formula)).vectors(self.lines[ROW], group)
        totals = [self._combined(walk, way, row, i) for i, _ in enumerate(self.work.folds)]
        walk.point([row, 0], totals).write(self.work.row_writes)

    @pl.function
    def _combined(self, walk: Walk, way: Way, row: At, number: int) -> IrValue:
        fold, inside = self.work.folds[number], walk.point([row, 0]).masks[0]
        scratch = scratch_in(fold.dtype, f"parts {number}")
        wide = FLOAT64 if fold.is_variance else fold.dtype
        total: State = [pl.constant(fold.identity, wide)] * fold.parts
        is_sum = fold.function == "add" and fold.dtype.kind == "f" and not fold.is_variance
        exact = CompensatedSum(fold, 1) if is_sum else None
        for turn in rolled(0, pl.size(self._parts(way))):
            state = [scratch.load(x, 1, inside)[0] for x in self._slots(walk, fold, turn, row)]
            if exact:
                exact.take(state[0])
            else:
                total = merged(fold, [total, [x.cast(wide) for x in state]])
        return (exact.states()[0] if exact else total)[-1].cast(fold.dtype)
