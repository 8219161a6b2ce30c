"""A thread's running totals of one fold. There are several, so that they need not wait in turn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add, mul

from pumice.core.dtypes import DType
from pumice.kernels.formula import Apply, Formula
from pumice.kernels.functions import FUNCTIONS
from pumice.kernels.lanes import Lanes
from pumice.lang import bare as pl
from pumice.lang.math.arithmetic import isnan
from pumice.lang.value import IrValue


@dataclass(frozen=True)
class Fold:
    function: str
    value: int
    identity: float
    dtype: DType
    is_compensated: bool = False
    """Whether a thread that adds many floats also adds up their rounding errors."""
    is_variance: bool = False
    """Whether it sums the squared distances from the mean, in the place of the values."""

    @property
    def parts(self) -> int:
        """The numbers in a `State`."""
        return 3 if self.is_variance else 1


State = Sequence[IrValue]
"""What some elements fold to. It ends with their total. A variance's count and mean come first."""
Across = Callable[[IrValue, Callable[[IrValue, IrValue], IrValue]], IrValue]
"""Combines a value over the threads that share a row."""


def merged(fold: Fold, states: Sequence[State], across: Across = lambda x, _: x) -> State:
    if not fold.is_variance:
        combine = FUNCTIONS[fold.function]
        return [across(reduce(combine, (total for (total,) in states)), combine)]
    count = across(reduce(add, (n for n, _, _ in states)), add)
    mean = across(reduce(add, (n * own for n, own, _ in states)), add) * _share(count)
    each = (pl.fma(n * (own - mean), own - mean, total) for n, own, total in states)
    return count, mean, across(reduce(add, each), add)


def _share(count: IrValue) -> IrValue:
    return pl.select(count > 0.0, 1.0 / count, 0.0)


def _registers(fold: Fold, count: int) -> pl.ScratchArray:
    registers = pl.local(fold.dtype, count)
    for i in range(count):
        registers[i] = fold.identity
    return registers


class Total:
    """`is_narrow` says that it multiplies by weights of a few bits."""

    def __init__(self, fold: Fold, count: int, formula: Formula, is_narrow: bool) -> None:
        self._fold, self._formula, self._is_narrow = fold, formula, is_narrow
        self._running = _registers(fold, count)

    def add(self, lanes: Lanes, first: int, chains: int) -> None:
        """The lanes take turns among `chains` totals, from `first` on."""
        for lane, adder in enumerate(self._adders(lanes)):
            self._running[first + lane % chains] = adder(self._running[first + lane % chains])

    def states(self) -> list[State]:
        return [[total] for total in self._running.lanes(0, self._running.length)]

    def _factors(self, step: int) -> list[int]:
        call = self._formula.steps[step]
        if isinstance(call, Apply) and call.function == "multiply":
            return list(call.operands)
        return [step]

    def _adders(self, lanes: Lanes) -> list[Callable[[IrValue], IrValue]]:
        """What takes a running total past each of `lanes`, or past all of them at once."""
        fold = self._fold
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


class CompensatedSum:
    """By Knuth's two-sum, unless it `is_plain`."""

    def __init__(self, fold: Fold, count: int, *, is_plain: bool = False) -> None:
        self._fold, self._is_plain = fold, is_plain
        self._running, self._lost = _registers(fold, count), _registers(fold, count)

    def add(self, lanes: Lanes, first: int, chains: int) -> None:
        for lane, x in enumerate(lanes.values_or(self._fold.value, 0)):
            self.take(x, first + lane % chains)

    def take(self, x: IrValue, chain: int = 0) -> None:
        old = self._running[chain]
        self._running[chain] = new = old + x
        if not self._is_plain:
            self._lost[chain] += (old - (new - (new - old))) + (x - (new - old))

    def states(self) -> list[State]:
        """An infinite total has an error of NaN, which is left out."""
        pairs = zip(*(x.lanes(0, x.length) for x in (self._running, self._lost)), strict=True)
        return [[pl.select(isnan(error), total, total + error)] for total, error in pairs]


class Variance:
    """By Welford's method."""

    def __init__(self, fold: Fold, rows: int, chains: int, is_compensated: bool) -> None:
        self._fold, self._chains, self._counts = fold, chains, _registers(fold, rows)
        self._means = _registers(fold, rows * chains)
        self._totals = CompensatedSum(fold, rows * chains, is_plain=not is_compensated)

    def add(self, lanes: Lanes, first: int, chains: int) -> None:
        """Lanes lie past the end of their row all together, or not at all."""
        values, inside = lanes.values(self._fold.value), lanes.masks[0]
        for start in range(0, len(values), chains):
            self._counts[first] = count = self._counts[first] + inside.cast(self._fold.dtype)
            share = _share(count)
            for chain, x in enumerate(values[start : start + chains], first):
                step = pl.select(inside, x - self._means[chain], 0.0)
                self._means[chain] = pl.fma(step, share, self._means[chain])
                self._totals.take(step * (1.0 - share) * step, chain)

    def states(self) -> list[State]:
        counts = self._counts.lanes(0, self._counts.length)
        totals = enumerate(self._totals.states())
        return [[counts[i // self._chains], self._means[i], *total] for i, total in totals]
