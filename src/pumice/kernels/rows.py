"""The rows template: teams of threads fold rows, once or several times, and write the results.

The domain is (row, element). With one fold and nothing written per element it is a plain
reduction, a pooling, a depthwise convolution or a matrix-vector product, and long rows may then
be split over workgroups. With more, it is a softmax or a norm.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import mul

from pumice import lang as pl
from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Call, Formula, Write
from pumice.kernels.functions import FUNCTIONS
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import (
    PARTS,
    Launch,
    Option,
    is_ragged,
    launch,
    scratch_in,
    scratch_out,
)
from pumice.lang.frontend import inner, rolled
from pumice.lang.value import Position, Value

ROW, ELEMENT = 0, 1
Visit = Callable[[int, Span], None]
Sweep = Callable[[Visit], None]

_MOST_UNROLLED = 9
_WIDEST = 32  # weights of 4 bits, in 16 bytes
_THREADS, _NARROW_THREADS = 8192, 512  # for a multiprocessor, where rows are few
_IN_FLIGHT = 4  # the vectors that a thread asks for at once, in a long row
_SHORT = 17  # a thread's sum of fewer numbers is as good as a pairwise one
_SPLIT_STEPS = 16  # a part gives each thread at least this many steps


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclass(frozen=True)
class Fold:
    function: str
    value: int
    identity: float
    dtype: DType
    is_compensated: bool = False
    """Whether a thread that adds many floats also adds up their rounding errors."""


@dataclass(frozen=True)
class Teams:
    lanes: int
    """The threads that share a row."""
    threads: int
    split: bool = False
    rows: int = 1
    """Those that a team folds together. It reads what they have in common once."""

    @property
    def count(self) -> int:
        return self.threads // self.lanes

    def __str__(self) -> str:
        rows = "a row" if self.rows == 1 else f"for {self.rows} rows"
        return f"{self.lanes} threads {rows}" + ", split" * self.split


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
        most = _WIDEST if self.axis == ELEMENT and self._is_plain else 8
        width = self.formula.widest(self.axis, self.folds[0].value, most)
        return (width, 1) if self.axis == ROW else (1, width)

    @cached_property
    def steps(self) -> tuple[Term, Term]:
        """The domain, counted in vectors."""
        rows, length = self.formula.extents
        return ceil_divide(rows, self.widths[ROW]), ceil_divide(length, self.widths[ELEMENT])

    @property
    def _is_plain(self) -> bool:
        return len(self.folds) == 1 and not self.element_writes

    @property
    def _is_narrow(self) -> bool:
        return self.widths[ELEMENT] > 8

    def _teams(self, device: Features, length: int) -> Teams:
        most, (rows, steps), together = min(256, device.max_threads), self.steps, 1
        if self.axis == ROW:
            across = min(32, _power_of_two(rows)) if isinstance(rows, int) else 32
            lanes = 1 if length <= 32 else most // across
        elif self.element_writes and length > 32 * 8:
            # A row that is passed over several times should stay in registers.
            lanes = min(_power_of_two(-(-length // 8)), 1024, device.max_threads)
            lanes = lanes if isinstance(steps, int) or length > 8192 else most
        elif self._is_plain and isinstance(rows, int) and isinstance(steps, int) and steps > 32:
            # Narrow weights take longer to decode than to read, so two rows share the vector.
            together = 2 if self._is_narrow and rows % 2 == 0 else 1
            wanted = device.multiprocessors * (_NARROW_THREADS if together > 1 else _THREADS)
            lanes = min(_power_of_two(-(-wanted // rows)), _power_of_two(steps + 1) // 4, most)
            lanes = most if steps > 4096 else max(32, lanes)
        elif length > 1024:
            lanes = most
        else:
            lanes = min(32, _power_of_two(steps // 4 + 1)) if isinstance(steps, int) else 32
        return Teams(lanes, max(lanes, most // 2), rows=together)

    def _can_split(self, teams: Teams, length: int) -> bool:
        return self._is_plain and teams.rows == 1 and length >= 4 * _SPLIT_STEPS * teams.lanes

    def variants(self, device: Features) -> Sequence[Teams]:
        length = self.steps[ELEMENT]
        found: dict[Teams, None] = {}
        for sample in [length] if isinstance(length, int) else [1, 8192, 2**31]:
            found[teams := self._teams(device, sample)] = None
            if self._can_split(teams, sample):
                found[replace(teams, split=True)] = None
        return list(found)

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        rows, length = (algebra.evaluate(steps, sizes) for steps in self.steps)
        teams = self._teams(device, length)
        wanted = 8 * device.multiprocessors // -(-rows // teams.count)
        options = [Option(teams)]
        if wanted >= 4 and self._can_split(teams, length):
            parts = min(wanted, length // (_SPLIT_STEPS * teams.lanes))
            options.insert(0, Option(replace(teams, split=True), parts))
        if all(isinstance(steps, int) for steps in self.steps):
            others = (teams.lanes * 2, teams.lanes // 2, teams.lanes * 4, teams.lanes // 4)
            options += [
                Option(Teams(lanes, max(lanes, teams.threads), rows=teams.rows))
                for lanes in others
                if 1 <= lanes <= min(length, device.max_threads)
            ]
        return options

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        assert isinstance(variant, Teams)
        groups = ceil_divide(self.steps[ROW], variant.count * variant.rows)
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
    def _sweep(self, teams: Teams, team: Value, first: Value, stride: Term, visit: Visit) -> None:
        """Visit every `stride`-th vector of the rows of `team`, from `first` on."""
        rows, length = self.steps
        turns, width = ceil_divide(length, stride), self.widths[self.axis]
        is_short = isinstance(turns, int) and turns * teams.rows <= _MOST_UNROLLED
        together = turns if isinstance(turns, int) and is_short else -(-_IN_FLIGHT // teams.rows)
        edges = (is_ragged(rows, teams.count * teams.rows), is_ragged(length, stride * together))
        starts = [first] if is_short else rolled(first, pl.size(length), pl.size(stride * together))
        for start in starts:
            for turn in inner(together):
                for number in pl.static(range(teams.rows)):
                    position = (team * teams.rows + number, start + turn * pl.size(stride))
                    visit(number, Span(position, self.axis, width, edges))

    def _factors(self, step: int) -> list[int]:
        call = self.formula.steps[step]
        return (
            list(call.operands)
            if isinstance(call, Call) and call.function == "multiply"
            else [step]
        )

    def _joins(self, fold: Fold, lanes: Lanes) -> list[Callable[[Value], Value]]:
        """What takes a running total past each of `lanes`, or past all of them at once."""
        if fold.function != "add" or len(pair := self._factors(fold.value)) == 1:
            combine = FUNCTIONS[fold.function]
            return [partial(combine, x) for x in lanes.values_or(fold.value, fold.identity)]
        if self._is_narrow and len(three := [x for y in pair for x in self._factors(y)]) == 3:
            for scale in filter(lanes.is_uniform, three):  # that of a block multiplies its sum
                three.remove(scale)
                first, *rest = zip(*(lanes.values_or(x, 0) for x in three), strict=True)
                total = reduce(lambda total, two: pl.fma(two[0], two[1], total), rest, mul(*first))
                return [partial(pl.fma, lanes.values_or(scale, 0)[0], total)]
        operands = zip(*(lanes.values_or(x, 0) for x in pair), strict=True)
        return [partial(pl.fma, a, b) for a, b in operands]

    def _fold(
        self, teams: Teams, fold: Fold, sweep: Sweep, results: Sequence[Sequence[Value]]
    ) -> list[Value]:
        """The total of each lane's row, or of each of a team's several rows."""
        combine, width = FUNCTIONS[fold.function], self.widths[self.axis]
        chains = width if teams.rows == 1 else 1
        running = pl.local(fold.dtype, teams.rows * chains)
        for chain in range(running.length):
            running[chain] = fold.identity

        def visit(row: int, span: Span) -> None:
            joins = self._joins(fold, Lanes(self.formula, span, results))
            for lane, join in enumerate(joins):
                running[row + lane % chains] = join(running[row + lane % chains])

        if fold.is_compensated and not algebra.is_below(self.steps[ELEMENT], _SHORT * teams.lanes):
            totals = self._compensated(fold, running, chains, sweep, results)
        else:
            sweep(visit)
            totals = running.lanes(0, running.length)
        if self.axis == ROW:
            return [pl.reduce_lanes(total, combine, teams.lanes, teams.count) for total in totals]
        if teams.rows > 1:
            return [pl.reduce_lanes(total, combine, teams.lanes, 1) for total in totals]
        return [pl.reduce_lanes(reduce(combine, totals), combine, teams.lanes, 1)] * width

    def _compensated(
        self,
        fold: Fold,
        running: pl.Array,
        chains: int,
        sweep: Sweep,
        results: Sequence[Sequence[Value]],
    ) -> list[Value]:
        """Knuth's two-sum. An infinite total has an error of NaN, which is left out."""
        lost = pl.local(fold.dtype, running.length)
        for chain in range(lost.length):
            lost[chain] = 0

        def visit(row: int, span: Span) -> None:
            for lane, x in enumerate(Lanes(self.formula, span, results).values_or(fold.value, 0)):
                old = running[chain := row + lane % chains]
                running[chain] = new = old + x
                lost[chain] += (old - (new - (new - old))) + (x - (new - old))

        sweep(visit)
        pairs = zip(running.lanes(0, lost.length), lost.lanes(0, lost.length), strict=True)
        return [
            pl.select(FUNCTIONS["isnan"](error), total, total + error) for total, error in pairs
        ]

    @pl.function
    def _whole(self, teams: Teams, group: Value) -> None:
        team, lane = self._place(teams, group)
        sweep = partial(self._sweep, teams, team, lane, teams.lanes)
        results: list[list[Value]] = []
        for fold in self.folds:
            results.append(self._fold(teams, fold, sweep, results))
        width = self.widths[ROW] * teams.rows
        edges = (is_ragged(self.steps[ROW], teams.count * teams.rows), False)
        if self.row_writes and lane == 0:
            span = Span((team, 0), ROW, width, edges)
            Lanes(self.formula, span, [totals[:width] for totals in results]).write(self.row_writes)
        if self.element_writes:
            sweep(lambda _, span: Lanes(self.formula, span, results).write(self.element_writes))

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
