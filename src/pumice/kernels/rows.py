"""The rows template: teams of threads fold rows, once or several times, and write the results.

The domain is (row, element). With one fold and nothing written per element it is a plain
reduction, a pooling, a depthwise convolution or a matrix-vector product, and long rows may then
be split over workgroups. With more, it is a softmax or a norm.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce

from pumice import lang as pl
from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import FUNCTIONS, Lanes, Span
from pumice.kernels.template import PARTS, Launch, is_ragged, launch, scratch_in, scratch_out
from pumice.lang.value import Position, Value

ROW, ELEMENT = 0, 1
Sweep = Callable[[Callable[[Span], None]], None]

_MOST_UNROLLED = 9
_SPLIT_STEPS = 16  # a part gives each thread at least this many steps


@dataclass(frozen=True)
class Fold:
    function: str
    value: int
    identity: float
    dtype: DType


@dataclass(frozen=True)
class Teams:
    lanes: int
    """The threads that share a row."""
    threads: int
    split: bool = False

    @property
    def count(self) -> int:
        return self.threads // self.lanes

    def __str__(self) -> str:
        return f"{self.lanes} threads a row" + ", split" * self.split


@dataclass(frozen=True)
class Rows:
    formula: Formula
    folds: tuple[Fold, ...]
    row_writes: tuple[Write, ...]
    element_writes: tuple[Write, ...]
    name: str

    @cached_property
    def axis(self) -> int:
        """The axis along which memory is contiguous. Vectors and neighbouring threads follow it."""
        single = self.formula.extents[ROW] == 1
        across = self.formula.runs_along(self.folds[0].value, ROW)
        along = self.formula.runs_along(self.folds[0].value, ELEMENT)
        return ELEMENT if single or (along and not across) else ROW

    @cached_property
    def widths(self) -> tuple[int, int]:
        width = self.formula.widest(self.axis)
        return (width, 1) if self.axis == ROW else (1, width)

    @cached_property
    def steps(self) -> tuple[Term, Term]:
        """The domain, counted in vectors."""
        rows, length = self.formula.extents
        return ceil_divide(rows, self.widths[ROW]), ceil_divide(length, self.widths[ELEMENT])

    def _teams(self, device: Features, length: int) -> Teams:
        most, (rows, steps) = min(256, device.max_threads), self.steps
        if self.axis == ROW:
            across = min(32, 1 << (rows - 1).bit_length()) if isinstance(rows, int) else 32
            lanes = 1 if length <= 32 else most // across
        elif length > 1024:
            lanes = most
        else:
            lanes = min(32, 1 << (steps // 4).bit_length()) if isinstance(steps, int) else 32
        return Teams(lanes, max(lanes, most // 2))

    def _can_split(self, teams: Teams, length: int) -> bool:
        plain = len(self.folds) == 1 and not self.element_writes
        return plain and length >= 4 * _SPLIT_STEPS * teams.lanes

    def variants(self, device: Features) -> Sequence[Hashable]:
        length = self.steps[ELEMENT]
        found: dict[Teams, None] = {}
        for sample in [length] if isinstance(length, int) else [1, 2**31]:
            found[teams := self._teams(device, sample)] = None
            if self._can_split(teams, sample):
                found[Teams(teams.lanes, teams.threads, split=True)] = None
        return list(found)

    def choose(self, device: Features, sizes: Bindings) -> tuple[Hashable, int]:
        rows, length = (algebra.evaluate(steps, sizes) for steps in self.steps)
        teams = self._teams(device, length)
        wanted = 8 * device.multiprocessors // -(-rows // teams.count)
        if wanted < 4 or not self._can_split(teams, length):
            return teams, 1
        parts = min(wanted, length // (_SPLIT_STEPS * teams.lanes))
        return Teams(teams.lanes, teams.threads, split=True), parts

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        assert isinstance(variant, Teams)
        groups = ceil_divide(self.steps[ROW], variant.count)
        if not variant.split:
            body = partial(self._whole, variant)
            return [launch(self.name, variant.threads, groups, device, body)]
        rows, joiners = self.formula.extents[ROW], Teams(32, 128)
        first, second = partial(self._part, variant), partial(self._join, joiners)
        return (
            launch(self.name, variant.threads, groups * PARTS, device, first),
            launch("join", joiners.threads, ceil_divide(rows, joiners.count), device, second),
        )

    def _place(self, teams: Teams, group: Position) -> tuple[Value, Value]:
        """This thread's row, and its lane in that row's team."""
        thread = pl.thread_index()
        if self.axis == ELEMENT:
            return group * teams.count + thread // teams.lanes, thread % teams.lanes
        return group * teams.count + thread % teams.count, thread // teams.count

    @pl.function
    def _sweep(
        self, teams: Teams, row: Value, first: Value, stride: Term, visit: Callable[[Span], None]
    ) -> None:
        """Visit every `stride`-th vector of `row`, from `first` on."""
        rows, length = self.steps
        turns, width = ceil_divide(length, stride), self.widths[self.axis]
        past_rows = is_ragged(rows, teams.count)
        if isinstance(turns, int) and isinstance(stride, int) and turns <= _MOST_UNROLLED:
            edges = (past_rows, is_ragged(length, stride))
            for turn in pl.unrolled(turns):
                visit(Span((row, first + turn * stride), self.axis, width, edges))
        else:
            for step in range(first, pl.size(length), pl.size(stride)):
                visit(Span((row, step), self.axis, width, (past_rows, False)))

    def _fold(
        self, teams: Teams, fold: Fold, sweep: Sweep, results: Sequence[Sequence[Value]]
    ) -> list[Value]:
        """The total of each lane's row."""
        combine, width = FUNCTIONS[fold.function], self.widths[self.axis]
        running = pl.local(fold.dtype, width)
        for lane in range(width):
            running[lane] = fold.identity

        def visit(span: Span) -> None:
            values = Lanes(self.formula, span, results).values_or(fold.value, fold.identity)
            for lane, value in enumerate(values):
                running[lane] = combine(running[lane], value)

        sweep(visit)
        totals = running.lanes(0, width)
        if self.axis == ELEMENT:
            return [pl.reduce_lanes(reduce(combine, totals), combine, teams.lanes, 1)] * width
        return [pl.reduce_lanes(total, combine, teams.lanes, teams.count) for total in totals]

    @pl.function
    def _whole(self, teams: Teams, group: Value) -> None:
        row, lane = self._place(teams, group)
        sweep = partial(self._sweep, teams, row, lane, teams.lanes)
        results: list[list[Value]] = []
        for fold in self.folds:
            results.append(self._fold(teams, fold, sweep, results))
        width, edges = self.widths[ROW], (is_ragged(self.steps[ROW], teams.count), False)
        if self.row_writes and lane == 0:
            span = Span((row, 0), ROW, width, edges)
            Lanes(self.formula, span, [totals[:width] for totals in results]).write(self.row_writes)
        if self.element_writes:
            sweep(lambda span: Lanes(self.formula, span, results).write(self.element_writes))

    @pl.function
    def _part(self, teams: Teams, group: Value) -> None:
        (fold,), parts, width = self.folds, pl.size(PARTS), self.widths[ROW]
        part, (row, lane) = group % parts, self._place(teams, group // parts)
        sweep = partial(self._sweep, teams, row, part * teams.lanes + lane, PARTS * teams.lanes)
        totals = self._fold(teams, fold, sweep, [])
        if lane == 0 and row < pl.size(self.steps[ROW]):
            scratch = scratch_out(fold.dtype, self.formula.extents[ROW] * PARTS)
            for i, total in enumerate(totals[:width]):
                scratch.store((row * width + i) * parts + part, [total])

    @pl.function
    def _join(self, teams: Teams, group: Value) -> None:
        (fold,), parts, thread = self.folds, pl.size(PARTS), pl.thread_index()
        row, lane = group * teams.count + thread // teams.lanes, thread % teams.lanes
        combine, inside = FUNCTIONS[fold.function], row < pl.size(self.formula.extents[ROW])
        total = pl.constant(fold.identity, fold.dtype)
        if inside:
            for part in range(lane, parts, teams.lanes):
                total = combine(total, *scratch_in(fold.dtype).load(row * parts + part))
        total = pl.reduce_lanes(total, combine, teams.lanes, 1)
        if inside and lane == 0:
            span = Span((row, 0), ROW, 1, (False, False))
            Lanes(self.formula, span, [[total]]).write(self.row_writes)
