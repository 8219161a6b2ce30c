"""The primitive that runs a user's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from pumice.core.dtypes import BOOL, DType, NDArray
from pumice.core.errors import OutOfRangeError
from pumice.core.sizes import Shape
from pumice.graph.primitives.base import Inferred, Primitive, Resolve, Typed


class Launchable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def is_checked(self) -> bool: ...

    def interpret(
        self, inputs: Sequence[NDArray], outputs: Sequence[NDArray], groups: Sequence[int]
    ) -> None:
        """It changes `outputs`."""

    def fault(self, site: int) -> OutOfRangeError: ...


class LaunchOutput(NamedTuple):
    shape: Shape
    dtype: DType
    keeps: bool
    """Whether it starts with old contents. Otherwise they are not defined."""


@dataclass(frozen=True)
class Launch(Primitive):
    """Its inputs are the kernel's, then the old contents. `Pick` reaches its results.

    It may have one result more than the kernel has outputs. A failed check then writes to that too.
    """

    foldable = False
    kernel: Launchable
    groups: Shape
    results: tuple[LaunchOutput, ...]

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return (), BOOL

    def split(self, inputs: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
        """The kernel's inputs, and for each result its old contents or None."""
        count = len(inputs) - sum(result.keeps for result in self.results)
        olds = iter(inputs[count:])
        return inputs[:count], [next(olds) if x.keeps else None for x in self.results]

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        given, olds = self.split(inputs)
        outputs = [
            np.zeros([*map(resolve, x.shape)], x.dtype) if old is None else old.astype(x.dtype, "C")
            for x, old in zip(self.results, olds, strict=True)
        ]
        self.kernel.interpret(given, outputs, [*map(resolve, self.groups)])
        return np.fromiter(outputs, object)

    @property
    def name(self) -> str:
        return self.kernel.name
