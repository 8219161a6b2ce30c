"""The primitives that have no inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import INT32, UINT32, DType, NDArray
from pumice.core.sizes import Shape, Size
from pumice.graph.primitives.base import (
    Inferred,
    Primitive,
    Resolve,
    Typed,
    require_countable,
)


@dataclass(frozen=True, eq=False)
class Input(Primitive):
    foldable = False
    position: int
    shape: Shape
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.shape, self.dtype


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    stored: NDArray
    dtype: DType
    verify: Callable[[], None] | None = None
    """Raises if the memory, which may be a mapped file, no longer holds what it did."""

    @property
    def array(self) -> NDArray:
        if self.verify:
            self.verify()
        return self.stored

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.stored.shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return self.array


@dataclass(frozen=True)
class Sizes(Primitive):
    """A small integer tensor of which at least one element is symbolic."""

    elements: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        words = np.array([resolve(size) % 2**64 for size in self.elements], np.uint64)
        return words.astype(self.dtype).reshape(self.shape)  # it wraps, as on a GPU

    @property
    def offsets(self) -> Shape:
        return self.elements


@dataclass(frozen=True)
class Iota(Primitive):
    length: Size
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        if self.dtype in (INT32, UINT32):
            require_countable(self.length)
        return (self.length,), self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return np.arange(resolve(self.length)).astype(dtypes.working(self.dtype))
