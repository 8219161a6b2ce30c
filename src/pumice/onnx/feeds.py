"""How a model's inputs and outputs become the flat lists of tensors that a function has."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeAlias, TypeVar

import numpy as np

from pumice.core.dtypes import UINT32, NDArray

T = TypeVar("T")
Count: TypeAlias = int
"""How a value is made of tensors: the length of a sequence, or one of these two."""
TENSOR, NOTHING = -1, -2


def tensor_count(count: Count) -> int:
    return {TENSOR: 1, NOTHING: 0}.get(count, count)


def gathered(counts: Sequence[Count], tensors: Iterator[T]) -> list[T | list[T] | None]:
    return [
        None if n == NOTHING else next(tensors) if n == TENSOR else list(islice(tensors, n))
        for n in counts
    ]


def entropy(seed: int, call: int) -> NDArray:
    """The last input of a model that draws random numbers."""
    return np.array([seed & 0xFFFFFFFF, seed >> 32, call & 0xFFFFFFFF, 0], UINT32)
