"""A trace is a chain of segments. Between two, the host sees something that depends on data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pumice.core import algebra
from pumice.core.caching import cached_property
from pumice.core.dtypes import NDArray
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings, Guard, Size
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.overwriting import Overwriting
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.runtime.arrays import Data


class NamedSize(NamedTuple):
    """A number that a plan leaves open."""

    symbol: str
    least: int = LEAST_SYMBOLIC
    is_negative: bool = False


Numbers: TypeAlias = tuple[tuple[int, ...], ...]
"""The shapes of some tensors, or their elements."""
Pattern: TypeAlias = tuple[tuple[int | NamedSize, ...], ...]


@dataclass(frozen=True)
class Readback:
    """Ends a segment by reading its last outputs back."""

    as_sizes: bool
    """Whether the next segment takes their elements as named sizes, or holds for these alone."""
    on_host: bool
    """Whether they are size arithmetic, on shapes and small inputs alone. That needs no kernel."""


@dataclass(frozen=True)
class HostCall:
    """Ends a segment by handing its last outputs to a function, which returns more tensors."""

    function: Callable[[list[Data]], list[Data]]
    origin: str


class Growth(NamedTuple):
    """The outputs that extend an input, as a decoder's caches do. See `trace/growth.py`."""

    candidates: Mapping[int, int] = {}
    """The position of that input, by that of the output."""
    axes: Mapping[int, int] = {}
    """For those that grow in place, along which axis. It is their first in memory."""


@dataclass(eq=False)
class Segment:
    """A graph whose inputs are, by position, the call's and what earlier segments have left."""

    inputs: dict[int, Value]
    outputs: list[Value]
    bindings: Bindings
    """The sizes that it was traced with."""
    ending: Readback | HostCall | None = None
    kept: int = 0
    """How many outputs, from the first, are left for later segments."""
    guards: Sequence[Guard] = ()
    following: list[tuple[Hashable, Segment]] = field(default_factory=list)
    """Each with the pattern of what the host must see for it to be next."""
    updates: Mapping[int, int] = field(default_factory=dict)
    """For a step, the position of the input that each of some outputs replaces."""
    growth: Growth = field(default_factory=Growth)

    def admits(self, bindings: Bindings) -> bool:
        return all(map(Guard.holds, self.guards, self._guarded(bindings)))

    @cached_property
    def _guarded(self) -> Callable[[Bindings], Sequence[int]]:
        return algebra.compiled(tuple(guard.expr for guard in self.guards))

    @cached_property
    def has_updates(self) -> bool:
        return any(isinstance(x.primitive, p.UpdateSlice) for x in nodes(self.outputs))

    @property
    def is_on_host(self) -> bool:
        return isinstance(self.ending, Readback) and self.ending.on_host


@dataclass(frozen=True, eq=False)
class BoundSegment:
    """A segment, with the sizes of one call."""

    segment: Segment
    bindings: Bindings
    answers: dict[Hashable, Any] = field(default_factory=dict)
    """For size arithmetic, its last results, by the contents of its inputs."""

    def resolve(self, size: Size) -> int:
        return size if isinstance(size, int) else algebra.evaluate(size.expr, self.bindings)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.resolve, value.shape))

    def on_host(
        self,
        outputs: Sequence[Value],
        known: dict[Value, NDArray],
        overwriting: Overwriting | None = None,
    ) -> list[NDArray]:
        """Arrays of their own, computed by NumPy."""
        results = zip(evaluate(outputs, known, self.resolve, overwriting), outputs, strict=True)
        own = {x for x in outputs if overwriting.has_written(x)} if overwriting else ()
        own = {x for x in own if outputs.count(x) == 1}
        with np.errstate(over="ignore"):
            return [np.array(r, x.dtype, order="C", copy=x not in own or None) for r, x in results]

    def feeds(self, data: Sequence[Data]) -> dict[Value, NDArray]:
        inputs = self.segment.inputs.items()
        return {value: np.asarray(data[position], value.dtype) for position, value in inputs}
