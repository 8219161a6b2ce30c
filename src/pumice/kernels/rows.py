"""The rows template: teams of threads fold rows, once or several times, and write the results.

The domain is (row, element). With one pass and nothing written per element it is a plain
reduction, a pooling or a matrix-vector product, and long rows may then be split over workgroups.
With more, it is a softmax or a norm.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

from pumice.core import algebra
from pumice.core.algebra import Term, ceil_divide
from pumice.core.caching import cached_property
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Accumulator, Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import (
    PARTS,
    KernelPass,
    Option,
    is_ragged,
    launch,
    scratch_in,
    scratch_out,
)
from pumice.kernels.totals import CompensatedSum, Fold, State, Total, Variance, merged
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import inner, rolled
from pumice.lang.threads import alternating_boards
from pumice.lang.value import IrValue, Position

ROW, ELEMENT = 0, 1
Visit = Callable[[int, Span], None]
Traversal = Callable[[Visit], None]

_MOST_UNROLLED = 9
_WIDEST = 32  # weights of 4 bits, in 16 bytes
_THREADS, _NARROW_THREADS = 8192, 512  # for a multiprocessor, where rows are few
_IN_FLIGHT = 4  # the vectors that a thread asks for at once, in a long row
_FEW_ROWS, _LONG = 12, 1 << 14  # side by side in memory, they would leave most of a subgroup idle
_MANY_ROWS = 256  # for a multiprocessor. Short ones then take few threads each.
_SHORT = 17  # a thread's sum of fewer numbers is as good as a pairwise one
_SPLIT_STEPS = 16  # a part gives each thread at least this many steps


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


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


@cache
def _other_teams(teams: Teams, count: int) -> list[Option]:
    """Of the first `count` powers of two, the nearest first. Wider teams need fewer registers."""
    own = teams.lanes.bit_length() - 1
    powers = sorted(set(range(count)) - {own}, key=lambda power: (abs(power - own), -power))
    return [Option(Teams(1 << n, max(1 << n, teams.threads), rows=teams.rows)) for n in powers]


@dataclass(frozen=True)
class RowsTemplate:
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
        most = _WIDEST if self.axis == ELEMENT and self.is_plain else 8
        width = self.formula.widest(self.axis, self.folds[0].value, most)
        return (width, 1) if self.axis == ROW else (1, width)

    @property
    def is_scalar(self) -> bool:
        return self.widths == (1, 1)

    @cached_property
    def steps(self) -> tuple[Term, Term]:
        """The domain, counted in vectors."""
        rows, length = self.formula.extents
        return ceil_divide(rows, self.widths[ROW]), ceil_divide(length, self.widths[ELEMENT])

    @cached_property
    def passes(self) -> list[list[int]]:
        """The folds of each. They need only the results of earlier ones."""
        depths: list[int] = []
        for fold in self.folds:
            steps = (self.formula.steps[i] for i in self.formula.behind(fold.value))
            needed = (depths[step.position] for step in steps if isinstance(step, Accumulator))
            depths.append(max(needed, default=-1) + 1)
        return [[i for i, x in enumerate(depths) if x == depth] for depth in range(max(depths) + 1)]

    @property
    def is_plain(self) -> bool:
        return len(self.passes) == 1 and not self.element_writes

    @property
    def _is_narrow(self) -> bool:
        return self.widths[ELEMENT] > 8

    def _teams(self, device: Features, count: int, length: int) -> Teams:
        """For `count` rows of `length`, both in vectors."""
        most, (rows, steps), together = min(256, device.max_threads), self.steps, 1
        if self.axis == ROW:
            across = 4 if count <= _FEW_ROWS and length > _LONG else 32
            across = min(32, _power_of_two(rows)) if isinstance(rows, int) else across
            lanes = 1 if length <= 32 else most // across
        elif self.element_writes and length > 32 * 8:
            # A row that is passed over several times should stay in registers.
            lanes = min(_power_of_two(-(-length // 8)), 1024, device.max_threads)
            lanes = lanes if isinstance(steps, int) or length > 8192 else most
        elif self.is_plain and isinstance(rows, int) and isinstance(steps, int) and steps > 32:
            # Narrow weights take longer to decode than to read, so two rows share the vector.
            together = 2 if self._is_narrow and rows % 2 == 0 else 1
            wanted = device.performance.cores * (_NARROW_THREADS if together > 1 else _THREADS)
            lanes = min(_power_of_two(-(-wanted // rows)), _power_of_two(steps + 1) // 4, most)
            lanes = most if steps > 4096 else max(32, lanes)
        elif length > 1024:
            lanes = most
        elif isinstance(steps, int):
            lanes = min(32, _power_of_two(steps // 4 + 1))
        elif length <= 64 and count >= _MANY_ROWS * device.performance.cores:
            lanes = 1 if length <= 8 else 4
        else:
            lanes = 32
        return Teams(lanes, max(lanes, most // 2), rows=together)

    def _can_split(self, teams: Teams, length: int) -> bool:
        return self.is_plain and teams.rows == 1 and length >= 4 * _SPLIT_STEPS * teams.lanes

    def variants(self, device: Features) -> Sequence[Teams]:
        counts, lengths = (
            [size] if isinstance(size, int) else samples
            for size, samples in zip(self.steps, ([2**31, 1], [1, 64, 8192, 2**31]), strict=True)
        )
        found: dict[Teams, None] = {}
        for count, length in product(counts, lengths):
            found[teams := self._teams(device, count, length)] = None
            if self._can_split(teams, length):
                found[replace(teams, split=True)] = None
        return list(found)

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        rows, length = (algebra.evaluate(steps, sizes) for steps in self.steps)
        teams = self._teams(device, rows, length)
        wanted = 8 * device.performance.cores // -(-rows // teams.count)
        options = [Option(teams)]
        if wanted >= 4 and self._can_split(teams, length):
            parts = min(wanted, length // (_SPLIT_STEPS * teams.lanes))
            options.insert(0, Option(replace(teams, split=True), parts))
        return [*options, *_other_teams(teams, min(length, device.max_threads).bit_length())]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        assert isinstance(variant, Teams)
        groups = ceil_divide(self.steps[ROW], variant.count * variant.rows)
        if not variant.split:
            body = partial(self._whole, variant)
            return [launch(self.name, variant.threads, groups, device, body)]
        rows, combiners = self.formula.extents[ROW], Teams(32, 128)
        first, second = partial(self._part, variant), partial(self._combine_parts, combiners)
        combine = launch(
            "combine", combiners.threads, ceil_divide(rows, combiners.count), device, second
        )
        return (
            launch(self.name, variant.threads, groups * PARTS, device, first),
            replace(combine, points=rows * PARTS),
        )

    def _place(self, teams: Teams, group: Position) -> tuple[IrValue, IrValue]:
        """This thread's row, and its lane in that row's team."""
        thread = pl.thread_index()
        if self.axis == ELEMENT:
            return group * teams.count + thread // teams.lanes, thread % teams.lanes
        return group * teams.count + thread % teams.count, thread // teams.count

    @pl.function
    def _traverse(
        self, teams: Teams, team: IrValue, first: IrValue, stride: Term, visit: Visit
    ) -> None:
        """Visit every `stride`-th vector of the rows of `team`, from `first` on."""
        rows, length = self.steps
        turns, width = ceil_divide(length, stride), self.widths[self.axis]
        is_short = isinstance(turns, int) and turns * teams.rows <= _MOST_UNROLLED
        together = turns if isinstance(turns, int) and is_short else -(-_IN_FLIGHT // teams.rows)
        edges = (is_ragged(rows, teams.count * teams.rows), is_ragged(length, stride * together))
        starts = [first] if is_short else rolled(first, pl.size(length), pl.size(stride * together))
        is_emulated = self.formula.is_emulated(pl.features())
        for start in starts:
            for turn in rolled(0, together) if is_emulated else inner(together):
                for number in pl.static(range(teams.rows)):
                    position = (team * teams.rows + number, start + turn * pl.size(stride))
                    visit(number, Span(position, self.axis, width, edges))

    def _fold(
        self,
        teams: Teams,
        folds: Sequence[Fold],
        traverse: Traversal,
        results: Sequence[Sequence[IrValue]],
    ) -> list[list[State]]:
        """For each of `folds`, the total of each lane's row, or of each of a team's rows."""
        width, boards = self.widths[self.axis], alternating_boards()
        chains, stride = width if teams.rows == 1 else 1, teams.count if self.axis == ROW else 1
        is_long = not algebra.is_below(self.steps[ELEMENT], _SHORT * teams.lanes)

        def start(fold: Fold) -> Variance | CompensatedSum | Total:
            if fold.is_variance:
                return Variance(fold, teams.rows, chains, fold.is_compensated and is_long)
            if fold.is_compensated and is_long:
                return CompensatedSum(fold, teams.rows * chains)
            return Total(fold, teams.rows * chains, self.formula, self._is_narrow)

        def visit(row: int, span: Span) -> None:
            lanes = Lanes(self.formula, span, results)
            for total in running:
                total.add(lanes, row, chains)

        def finish(fold: Fold, states: list[State]) -> list[State]:
            across = partial(pl.reduce_lanes, lanes=teams.lanes, stride=stride, boards=boards)
            if self.axis == ROW or teams.rows > 1:
                return [merged(fold, [state], across) for state in states]
            return [merged(fold, states, across)] * width

        running = [*map(start, folds)]
        traverse(visit)
        return [finish(fold, total.states()) for fold, total in zip(folds, running, strict=True)]

    @pl.function
    def _whole(self, teams: Teams, group: IrValue) -> None:
        team, lane = self._place(teams, group)
        traverse = partial(self._traverse, teams, team, lane, teams.lanes)
        results: list[list[IrValue]] = [[] for _ in self.folds]
        for numbers in self.passes:
            found = self._fold(teams, [self.folds[i] for i in numbers], traverse, results)
            for number, states in zip(numbers, found, strict=True):
                results[number] = [state[-1] for state in states]
        width = self.widths[ROW] * teams.rows
        edges = (is_ragged(self.steps[ROW], teams.count * teams.rows), False)
        if self.row_writes and lane == 0:
            span = Span((team, 0), ROW, width, edges)
            Lanes(self.formula, span, [totals[:width] for totals in results]).write(self.row_writes)
        if self.element_writes:
            traverse(lambda _, span: Lanes(self.formula, span, results).write(self.element_writes))

    @pl.function
    def _part(self, teams: Teams, group: IrValue) -> None:
        parts, width = pl.size(PARTS), self.widths[ROW]
        part, (row, lane) = group % parts, self._place(teams, group // parts)
        traverse = partial(
            self._traverse, teams, row, part * teams.lanes + lane, PARTS * teams.lanes
        )
        found, count = (
            self._fold(teams, self.folds, traverse, []),
            self.formula.extents[ROW] * PARTS,
        )
        if lane == 0 and row < pl.size(self.steps[ROW]):
            for number, (fold, states) in enumerate(zip(self.folds, found, strict=True)):
                scratch = scratch_out(fold.dtype, count * fold.parts, f"parts {number}")
                for i, j in product(range(width), range(fold.parts)):
                    scratch.store(
                        ((row * width + i) * fold.parts + j) * parts + part, [states[i][j]]
                    )

    @pl.function
    def _combined(self, teams: Teams, number: int, row: IrValue, lane: IrValue) -> IrValue:
        fold, parts = self.folds[number], pl.size(PARTS)
        total: State = [pl.constant(fold.identity, fold.dtype)] * fold.parts
        exact = CompensatedSum(fold, 1) if fold.is_compensated and not fold.is_variance else None
        if row < pl.size(self.formula.extents[ROW]):
            for part in range(lane, parts, teams.lanes):
                scratch = scratch_in(fold.dtype, f"parts {number}")
                places = [
                    (row * fold.parts + j) * parts + part for j in pl.static(range(fold.parts))
                ]
                state = [scratch.load(place)[0] for place in places]
                if exact:
                    exact.take(state[0])
                else:
                    total = merged(fold, [total, state])
        across = partial(pl.reduce_lanes, lanes=teams.lanes, stride=1)
        return merged(fold, exact.states() if exact else [total], across)[-1]

    @pl.function
    def _combine_parts(self, teams: Teams, group: IrValue) -> None:
        thread = pl.thread_index()
        row, lane = group * teams.count + thread // teams.lanes, thread % teams.lanes
        totals = [[self._combined(teams, i, row, lane)] for i, _ in enumerate(self.folds)]
        if row < pl.size(self.formula.extents[ROW]) and lane == 0:
            span = Span((row, 0), ROW, 1, (False, False))
            Lanes(self.formula, span, totals).write(self.row_writes)
