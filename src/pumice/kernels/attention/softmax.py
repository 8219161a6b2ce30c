"""The online softmax: it turns each block of scores into weights, and normalises at the end."""

import math
from functools import reduce
from operator import add, or_
from typing import Literal, TypeAlias

from pumice.core.dtypes import FLOAT32, UINT32
from pumice.lang import bare as pl
from pumice.lang.math import arithmetic
from pumice.lang.math.exponentials import fast_exp
from pumice.lang.mma.rows import Rows, Shares
from pumice.lang.mma.tiles import fill_with_zeros
from pumice.lang.value import IrValue, Position

Zeros: TypeAlias = Literal["", "masked", "undefined"]
"""The rows whose weights are 0: those with no score above -inf, or all that would be NaN."""


class OnlineSoftmax:
    """A row's *top* is taken from its scores. It is at most `slack` below the greatest so far.

    With some slack a top seldom rises, so most blocks need neither a row's greatest score, which
    takes several threads to find, nor a rescaling of the sums.
    """

    def __init__(self, sums: Rows, zeros: Zeros, slack: float, scale: IrValue | None) -> None:
        """`scale` is a factor of all weights."""
        self._sums, self._zeros, self._slack, self._scale = sums, zeros, slack, scale
        self._tops, self._totals = (pl.local(FLOAT32, sums.count) for _ in range(2))
        self._tops.assign([pl.constant(-math.inf, FLOAT32)] * sums.count)
        fill_with_zeros(self._totals)

    @property
    def tops(self) -> list[IrValue]:
        return self._tops.lanes(0, self._tops.length)

    def totals(self) -> list[IrValue]:
        """The sum of each row's weights."""
        return self._sums.across(self._totals.lanes(0, self._totals.length), add)

    @pl.function
    def weights(self, scores: Shares) -> Shares:
        if self._sums.may_hold(self._outgrows(scores)):
            if self._zeros == "undefined":
                scores = self._defined(scores)
            self._raise_tops(scores)
        return [self._weigh(*numbered) for numbered in enumerate(scores)]

    def _outgrows(self, scores: Shares) -> IrValue:
        """A NaN does too."""
        pairs = zip(scores, (top + self._slack for top in self.tops), strict=True)
        return reduce(or_, (reduce(or_, (~(x <= limit) for x in row)) for row, limit in pairs))

    def _defined(self, scores: Shares) -> Shares:
        """A row that will be 0 must not turn NaN on its way, unless a value is. Its total does."""
        found = []
        for i, row in enumerate(scores):
            spoils = [arithmetic.isnan(x) | (x == math.inf) for x in row]
            self._totals[i] = pl.select(reduce(or_, spoils), math.nan, self._totals[i])
            found.append([pl.select(bad, -math.inf, x) for bad, x in zip(spoils, row, strict=True)])
        return found

    def _raise_tops(self, scores: Shares) -> None:
        least, factors = pl.constant(-math.inf, FLOAT32), []
        greatest = self._sums.across([reduce(greater, row, least) for row in scores], greater)
        for i, (before, top) in enumerate(zip(self.tops, greatest, strict=True)):
            rises = top > before + self._slack
            factors.append(pl.select(rises, fast_exp(before - top), 1.0))
            self._tops[i] = pl.select(rises, top, before)
            self._totals[i] *= factors[-1]
        self._sums.scale(factors)

    def _weigh(self, number: int, row: list[IrValue]) -> list[IrValue]:
        shift = shift_for(self._tops[number])
        weights = [fast_exp(score - shift) for score in row]
        weights = weights if self._scale is None else [x * self._scale for x in weights]
        self._totals[number] += reduce(add, weights)
        return weights


def weight_scale(keys: Position) -> IrValue:
    """A power of two with which a row's weights sum to at most 1, so that no sum overflows."""
    count = pl.index(keys).cast(FLOAT32).bitcast(UINT32)
    return (0x7E800000 - (count & 0x7F800000)).bitcast(FLOAT32)


def normaliser(total: IrValue, zeros: Zeros) -> IrValue:
    factor = arithmetic.divide(pl.constant(1.0, FLOAT32), total)
    if zeros == "undefined":
        factor = pl.select(arithmetic.isnan(factor), 0.0, factor)
    return pl.select(total == 0.0, 0.0, factor) if zeros else factor


def shift_for(top: IrValue) -> IrValue:
    """What is taken from scores. While all are masked, their weights are 0 and not NaN."""
    return pl.select(top == -math.inf, 0.0, top)


def greater(a: IrValue, b: IrValue) -> IrValue:
    """A NaN in `b` gets lost here: its weight is NaN all the same."""
    return pl.select(b > a, b, a)
