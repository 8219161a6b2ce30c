"""Weights in quantised blocks, and what a matmul with them computes on the side."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import blocks
from pumice.core.dtypes import FLOAT32, NDArray
from pumice.graph.primitives.base import Inferred, Primitive, Resolve, Typed


@dataclass(frozen=True)
class Unpack(Primitive):
    """Its input has the bytes. A kernel reads whole words, so where those straddle the blocks'
    ends, a spare word must follow."""

    foldable = False
    format: str
    shape: tuple[int, ...]
    is_coarse: bool
    """Whether a matmul may round its other operand to int8, in groups that have a scale each."""
    is_for_matvecs: bool = False
    """Whether the compiler has made it for that template. It and its views are never stored."""
    lanes: int = 0
    """For a CPU, so many rows take turns, a word at a time. Each is padded to whole words."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return self.shape, FLOAT32

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        data, own, width = inputs[0], blocks.ALL_FORMATS[self.format], self.shape[-1]
        if self.lanes:
            strips = data[: -4 * self.lanes].reshape(-1, own.words(width), self.lanes, 4)
            rows = strips.swapaxes(1, 2).reshape(-1, 4 * own.words(width))
            data = rows[:, : width // own.elements * own.length].reshape(-1)
        count = math.prod(self.shape) // own.elements
        return blocks.decoded(data, self.format, count).reshape(self.shape)

    @property
    def name(self) -> str:
        return f"unpack {self.format}"


@dataclass(frozen=True)
class RowSquares(Primitive):
    """The sum of the squares in each row of a matrix, repeated along the row of a matmul's result.

    Its inputs are the matrix, which is shaped as the matmul's left operand, and the matmul.
    """

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return inputs[1].shape, inputs[0].dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        return np.broadcast_to(np.square(inputs[0]).sum(-1, keepdims=True), inputs[1].shape)

    @property
    def name(self) -> str:
        return "sum of squares"
