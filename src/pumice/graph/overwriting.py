"""Lets NumPy's evaluation of an update write over its operand, and undoes that after an error."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import starmap
from typing import Any, cast

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.graph import primitives as p
from pumice.graph.value import Value


def readers_first(order: Sequence[Value]) -> list[Value]:
    """The updates and the other readers of their operands, which come first where they can.

    All else is best computed only when it is needed, or every update's value would be held at once.
    """
    updated = {x.inputs[0] for x in order if isinstance(x.primitive, p.UpdateSlice)}
    rounds: dict[Value, int] = {}
    readers = []
    for value in order:
        after = max([rounds.get(x, 0) + rounds.get(x, 0) % 2 for x in value.inputs], default=0)
        rounds[value] = after + isinstance(value.primitive, p.UpdateSlice)
        if not updated.isdisjoint(value.inputs):
            readers.append(value)
            if isinstance(value.primitive, p.View):
                updated.add(value)
    return sorted(readers, key=rounds.__getitem__)


class Overwriting:
    """`undo` makes the given arrays as they were, unless it has been told to `keep` them."""

    def __init__(self, given: Iterable[NDArray]) -> None:
        """Nothing else may hold them but the caller, which keeps them alive."""
        self._room = {id(array): array.size for array in given}
        """For each, how many more old elements may be kept. Beyond that a copy is cheaper."""
        self._copies: set[Value] = set()
        """The updates that have made an array of their own."""
        self._olds: list[Any] = [None]
        """Parts, each with the index of its whole and its old elements. None ends the undoing."""
        restoring = starmap(operator.setitem, iter(self._olds.pop, None))
        self.undo: Callable[[], object] = partial(deque, restoring, 0)
        """It runs in C alone, so no signal's handler can come before it or tear it."""

    def keep(self) -> None:
        del self._olds[1:]

    def has_written(self, value: Value) -> bool:
        """Whether its array belongs to nothing else."""
        return value in self._copies

    def update(
        self, value: Value, arrays: dict[Value, NDArray], resolve: p.Resolve, *, is_last: bool
    ) -> NDArray | None:
        """None if it has to copy. `arrays` has all that is still needed, and keeps those values."""
        old, new = value.inputs
        self._copies.add(value)
        array, is_given = arrays[old], id(arrays[old]) in self._room
        if not (is_last and (is_given or old in self._copies)):
            return None
        views = {x: y for x, y in arrays.items() if x is not old and _shows(y, array)}
        is_narrow = array.dtype != dtypes.working(array.dtype)
        sizes = (array.size if view.dtype == object else view.size for view in views.values())
        if is_narrow or sum(sizes) >= array.size:
            return None
        part = array[cast(p.UpdateSlice, value.primitive).block(arrays[new].shape, resolve)]
        if is_given:
            if part.size > self._room[id(array)]:
                return None
            self._room[id(array)] -= part.size
            self._olds.append((part, ..., part.copy()))
        arrays.update({x: view.copy() for x, view in views.items()})
        part[...] = arrays[new]
        return array


def _shows(result: NDArray, array: NDArray) -> bool:
    """A loop's results lie in an array of objects, and a state may be what the loop was given."""
    parts = result.flat if result.dtype == object else [result]
    return any(isinstance(x, np.ndarray) and np.may_share_memory(x, array) for x in parts)
