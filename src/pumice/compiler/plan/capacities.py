"""The terms that a schedule's commands depend on, and the values for which it has room.

A decoder's hundreds of dispatches depend on a few dozen terms. A call evaluates those, and no more.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence

from pumice.compiler.plan.choosing import FAR
from pumice.core import algebra
from pumice.core.algebra import Term
from pumice.core.caching import cached_property
from pumice.core.features import Features
from pumice.core.sizes import Bindings

_TINY_BYTES, _SMALL_BYTES = 1 << 20, 8 << 20
"""The most spare bytes with which a tensor has room to grow eightfold, and twofold."""


class Capacities:
    """One that `is_exact` holds only for the values that it was made with."""

    def __init__(
        self, bindings: Bindings, device: Features, *, padded: bool, is_exact: bool
    ) -> None:
        self._bindings, self._is_exact = bindings, is_exact
        self._largest, self._cores = device.max_allocation, device.performance.cores
        self.is_padded = padded and not is_exact
        self._positions: dict[Term, int] = {}
        self.first: list[int] = []
        """The values that it was made with."""
        self.most: list[float] = []
        self._least: list[int] = []
        """With less, too much of the memory or of a grid would be wasted."""
        self._limits: list[tuple[int, int]] = []

    def add(self, term: Term) -> int:
        """Returns its value."""
        if isinstance(term, int):
            return term
        if (position := self._positions.setdefault(term, len(self.first))) == len(self.first):
            self.first.append(value := algebra.evaluate(term, self._bindings))
            self.most.append(value if self._is_exact else math.inf)
            self._least.append(value if self._is_exact else -FAR)
        return self.first[position]

    def _bound(self, term: Term, least: int, most: int) -> None:
        position = self._positions[term]
        self._least[position] = max(self._least[position], least)
        self.most[position] = min(self.most[position], most)

    def add_length(self, term: Term) -> int:
        """Returns the bytes to set aside."""
        length = room = self.add(term)
        if isinstance(term, int):
            return term
        if self.is_padded:
            spare = max(min(7 * length, _TINY_BYTES), min(length, _SMALL_BYTES), length // 8)
            room = max(length, min(length + spare, self._largest, FAR - 1))
        self._bound(term, min(length, (room - _SMALL_BYTES) // 2), room)
        return room

    def add_groups(self, term: Term, most: int) -> int:
        """Returns its value."""
        groups = room = self.add(term)
        if not isinstance(term, int):
            if self.is_padded:
                room = min(
                    groups + max(groups // 4, min(groups, 2 * self._cores), self._cores // 2), most
                )
            self._bound(term, min(groups, (room - 4 * self._cores) // 2), room)
        return groups

    def finish(self, limits: Mapping[Term, int]) -> None:
        for term, limit in limits.items():
            self.add(term)
            self._limits.append((self._positions[term], limit))

    @cached_property
    def compiled(self) -> Callable[[Bindings], Sequence[int]]:
        return algebra.compiled(tuple(self._positions))

    def evaluate(self, bindings: Bindings) -> Sequence[int] | None:
        """The value of each term, if all have room."""
        if bindings == self._bindings:
            return self.first
        numbers = self.compiled(bindings)
        fits = all(map(operator.le, numbers, self.most))
        return numbers if fits and all(map(operator.ge, numbers, self._least)) else None

    def are_within_limits(self, numbers: Sequence[int]) -> bool:
        """Those of the `Chooser`."""
        return all(numbers[position] < limit for position, limit in self._limits)

    def reader(self, numbers: Sequence[int]) -> Callable[[Term], int]:
        positions = self._positions
        return lambda term: term if isinstance(term, int) else numbers[positions[term]]
