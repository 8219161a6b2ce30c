"""Loops over a formula's domain, a vector at a time.

Their counters and the lane are indices of the algebra. So an offset reduces to one number and a
constant for each lane wherever it can, and the access is no gather.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, cast

from pumice.core import algebra
from pumice.core.algebra import Index, Term, ceil_divide
from pumice.core.philox import picked
from pumice.core.variates import PER_BLOCK, draw
from pumice.kernels.blocks import BlockReader
from pumice.kernels.cpu.lines import Lines
from pumice.kernels.formula import Coordinate, Draw, Formula, FormulaStep, Load, needs
from pumice.kernels.lanes import Lanes
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.math.random import KERNEL
from pumice.lang.threads import shuffle, shuffle_xor
from pumice.lang.tracing import builder
from pumice.lang.value import IrValue, Position, earlier, later


class At(NamedTuple):
    """A position along one axis."""

    term: Term
    inside: IrValue | None = None
    """Where it is false, nothing is read or written."""
    inner: tuple[Index, Term] | None = None
    """An index in `term` that is below a line's length, and what it stands for."""


class Interval(NamedTuple):
    first: Position
    stop: Position
    unit: Term = 1
    """Both are multiples of it, unless `stop` is the end of the axis."""


def whole(extent: Term) -> Interval:
    return Interval(0, pl.size(extent), extent)


def part(number: Position, length: int, extent: Term) -> Interval:
    """Of the parts of that length."""
    if algebra.is_below(extent - 1, length):
        return whole(extent)
    first = pl.index(number) * length
    if algebra.is_multiple(extent, length):
        return Interval(first, first + length, length)
    return Interval(first, earlier(first + length, pl.size(extent)), length)


class Walk:
    def __init__(self, formula: Formula) -> None:
        self.formula, self.width = formula, builder().threads
        self.given: dict[Index, Position] = {}
        self.lane = self.index(pl.thread_index(), self.width)
        origin = self.point([0] * len(formula.domain))
        for position, step in enumerate(formula.steps):  # no store then keeps them in a loop
            if isinstance(step, Load) and not (step.varies or step.format):
                origin.values(position)

    def index(self, value: Position, extent: Term) -> Term:
        if isinstance(value, int) or extent == 1:
            return value if isinstance(value, int) else 0
        self.given[index := Index(f"loop {len(self.given)}", extent)] = value
        return algebra.of(index)

    def value(self, at: At | Term) -> IrValue:
        at = at if isinstance(at, At) else At(at)
        term = algebra.substitute(at.term, *at.inner) if at.inner else at.term
        return self.point([0] * len(self.formula.domain)).number(term)

    def checked(self, term: Term, extent: Term) -> At:
        """It may lie past the end."""
        is_safe = algebra.is_below(term, extent)
        return At(term, None if is_safe else self.value(term) < pl.size(extent))

    def point(
        self,
        position: Sequence[At | Term],
        results: Sequence[IrValue] = (),
        known: Mapping[int, IrValue] | None = None,
    ) -> "Point":
        return Point(self, [x if isinstance(x, At) else At(x) for x in position], results, known)

    def vector(self, lines: Lines, line: Term, run: Term, inside: IrValue | None) -> At:
        inner = Index(f"inner {lines.axis}", lines.length)
        return At(
            line * lines.length + algebra.of(inner), inside, (inner, run * self.width + self.lane)
        )

    def vectors(self, lines: Lines, number: Position, together: int = 1) -> list[At]:
        """The `number`-th few. Each line has `runs` of those."""
        count = runs(lines, self.width * together)
        line = self.index(number // pl.size(count), lines.count)
        first = self.index(number % pl.size(count), count) * together
        tests = (
            self.checked((first + i) * self.width + self.lane, lines.length)
            for i in range(together)
        )
        return [self.vector(lines, line, first + i, x.inside) for i, x in enumerate(tests)]

    @pl.function
    def each(
        self, lines: Lines, span: Interval, visit: Callable[[At, int], None], together: int = 1
    ) -> None:
        """Visit the vectors of `span` in order. Each turn takes a few, which it numbers."""
        length, step = pl.size(lines.length), self.width * together
        is_even = algebra.is_multiple(lines.length, step) and algebra.is_multiple(span.unit, step)
        along = partial(self._along, lines, visit, together, is_even)
        if lines.count == 1:
            along(0, span.first, span.stop)
        elif algebra.is_multiple(span.unit, lines.length):
            for line in rolled(span.first // length, span.stop // length):
                along(line, 0, length)
        else:
            for line in rolled(span.first // length, (span.stop + length - 1) // length):
                start = pl.index(line * length)
                along(
                    line,
                    later(span.first, start) - start,
                    earlier(span.stop - start, length),
                )

    @pl.function
    def _along(
        self,
        lines: Lines,
        visit: Callable[[At, int], None],
        together: int,
        is_even: bool,
        line: Position,
        first: Position,
        stop: Position,
    ) -> None:
        own, step = self.index(line, lines.count), self.width * together
        for turn in rolled(first // step, (stop + (step - 1)) // step):
            start = self.index(turn, runs(lines, step)) * together
            for i in pl.static(range(together)):
                skipped = turn * step + i * self.width - first
                is_inside = is_even or _is_within(skipped, stop - first - self.width)
                inside = None if is_inside else skipped + pl.thread_index() < stop - first
                visit(self.vector(lines, own, start + i, inside), i)


def _is_within(number: Position, most: Position) -> bool:
    return isinstance(number, int) and isinstance(most, int) and 0 <= number <= most


def runs(lines: Lines, width: int) -> Term:
    return ceil_divide(lines.length, width)


def few(lines: Lines, width: int, most: int = 4) -> int:
    """How many vectors to take in a turn, so that none lies wholly past the end of a line."""
    count = runs(lines, width)
    return max(n for n in range(1, most + 1) if count % n == 0) if isinstance(count, int) else most


class Point(Lanes):
    """One element for each lane."""

    def __init__(
        self,
        walk: Walk,
        position: Sequence[At],
        results: Sequence[IrValue],
        known: Mapping[int, IrValue] | None,
    ) -> None:
        self._formula, self._width, self._coordinates = walk.formula, 1, walk.given
        self._results, self._lane = [[x] for x in results], walk.lane
        self._values = {step: [x] for step, x in (known or {}).items()}
        self._depths = {index: -1 - depth for depth, index in enumerate(reversed(walk.given))}
        self._position = list(zip(walk.formula.domain, position, strict=True))
        self._tests = {i: [at.inside] for i, at in self._position if at.inside is not None}
        self.masks = self._inside(self._tests)

    def _spread(self, term: Term) -> list[Term]:
        for index, at in self._position:
            term = algebra.substitute(term, index, at.term)
        for inner in filter(None, (at.inner for _, at in self._position)):
            term = algebra.substitute(term, *inner)
        return [term]

    def _evaluate(self, step: FormulaStep) -> list[IrValue]:
        shared = self._shared_draw(step) if isinstance(step, Draw) else None
        return super()._evaluate(step) if shared is None else [shared]

    def _shared_draw(self, step: Draw) -> IrValue | None:
        """Four vectors in a row need as many blocks as one has lanes, and all numbers of those."""
        steps, width = self._formula.steps, builder().threads
        places = (cast(Coordinate, steps[needs(steps[i])[0]]) for i in step.operands[:2])
        block, pick = (self._spread(x.term)[0] for x in places)
        first = block * PER_BLOCK + pick - self._lane
        run, skipped = algebra.divide(algebra.recombine(first), width * PER_BLOCK)
        if (
            not isinstance(skipped, int)
            or skipped % width
            or algebra.indices(self._lane) & algebra.indices(run)
        ):
            return None
        stream, lane = [self.value(i) for i in step.operands[2:]], pl.thread_index()
        blocks, source = self.number(run * width + self._lane), (lane + skipped) // PER_BLOCK
        numbers = (
            draw(KERNEL, step.kind, step.dtype, blocks, pl.index(i), *stream)
            for i in range(PER_BLOCK)
        )
        return cast(IrValue, picked(KERNEL, [shuffle(x, source) for x in numbers], lane))

    def number(self, term: Term) -> IrValue:
        return self._emit(term, 0)

    def value(self, root: int) -> IrValue:
        return self.values(root)[0]

    def value_or(self, root: int, fill: float) -> IrValue:
        return self.values_or(root, fill)[0]

    def reader(self, root: int) -> BlockReader:
        step = cast(Load, self._formula.steps[root])
        for needed in needs(step):
            self.values(needed)
        return self._reader(step, self._spread(step.offset)[0], 0)


def across(value: IrValue, combine: Callable[[IrValue, IrValue], IrValue]) -> IrValue:
    """Of all lanes, as one number."""
    distances = (1 << bit for bit in reversed(range(pl.features().lanes.bit_length() - 1)))
    return shuffle(reduce(lambda x, far: combine(x, shuffle_xor(x, far)), distances, value), 0)


def transposed(square: Sequence[IrValue]) -> list[IrValue]:
    """As many vectors as there are lanes. Each round swaps a bit of the lane with one of theirs."""
    square, bit = list(square), 1
    while bit < len(square):
        is_late = (pl.thread_index() & bit) != 0
        for i in (x for x in range(len(square)) if not x & bit):
            a, b = square[i], square[i | bit]
            square[i] = pl.select(is_late, shuffle_xor(b, bit), a)
            square[i | bit] = pl.select(is_late, b, shuffle_xor(a, bit))
        bit *= 2
    return square
