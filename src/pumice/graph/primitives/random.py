"""The primitive that draws random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core import philox, sizes, variates
from pumice.core.dtypes import UINT32, DType, NDArray
from pumice.core.errors import UnsupportedError
from pumice.core.sizes import Shape, describe
from pumice.graph.primitives.base import Inferred, Primitive, Resolve, Typed

_BLOCKS_AT_ONCE = 1 << 13  # their temporaries stay in the cache


@dataclass(frozen=True)
class Random(Primitive):
    """Each element is a function of its position and of four uint32: a key, and a draw's number."""

    foldable = False
    kind: variates.Kind
    shape: Shape
    dtype: DType

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        if sizes.product(self.shape) > variates.PER_BLOCK << 32:
            raise UnsupportedError(f"{describe(self.shape)} is too many numbers for one draw")
        return self.shape, self.dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        count = math.prod(shape := [*map(resolve, self.shape)])
        result = np.empty((-(-count // variates.PER_BLOCK), variates.PER_BLOCK), self.dtype)
        picks = np.arange(variates.PER_BLOCK, dtype=UINT32)[:, None]
        for start in range(0, len(result), _BLOCKS_AT_ONCE):
            part = result[start : start + _BLOCKS_AT_ONCE].T
            blocks = np.arange(start, start + part.shape[1], dtype=UINT32)
            part[...] = variates.draw(philox.NUMPY, self.kind, self.dtype, blocks, picks, *inputs)
        return result.reshape(-1)[:count].reshape(shape)

    @property
    def name(self) -> str:
        return f"random {self.kind}"
