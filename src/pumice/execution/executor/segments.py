"""A trace is a chain of segments. Between two, the host sees something that depends on data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pumice.core import algebra, sizes
from pumice.core.dtypes import NDArray
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings, Guard, Size
from pumice.graph.evaluation import evaluate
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
        return algebra.evaluate(sizes.term(size), self.bindings)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(map(self.resolve, value.shape))

    def on_host(self, outputs: Sequence[Value], known: dict[Value, NDArray]) -> list[NDArray]:
        """New arrays, computed by NumPy."""
        results = evaluate(outputs, known, self.resolve)
        with np.errstate(over="ignore"):
            return [np.array(r, v.dtype, order="C") for r, v in zip(results, outputs, strict=True)]

    def feeds(self, data: Sequence[Data]) -> dict[Value, NDArray]:
        inputs = self.segment.inputs.items()
        return {value: np.asarray(data[position], value.dtype) for position, value in inputs}
