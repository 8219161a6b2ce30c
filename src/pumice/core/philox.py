"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), for NumPy's arrays and kernels' values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.core.dtypes import UINT32, DType

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
BUMPS = (0x9E3779B9, 0xBB67AE85)
"""Added to the two words of the key after each round."""


class Kit(NamedTuple):
    """What the two kinds of number spell differently."""

    select: Callable[[Any, Any, Any], Any]
    cast: Callable[[Any, DType], Any]
    bitcast: Callable[[Any, DType], Any]
    high_product: Callable[[Any, int], Any]
    """The upper word of a product of two."""


NUMPY = Kit(
    np.where,
    lambda x, dtype: x.astype(dtype),
    lambda x, dtype: x.view(dtype),
    lambda x, factor: (x * np.uint64(factor) >> 32).astype(UINT32),
)


def block(kit: Kit, counter: Sequence[Any], key: Sequence[Any]) -> tuple[Any, Any, Any, Any]:
    """Four words, from a counter of four and a key of two."""
    (a, b, c, d), (first, second), (m, n) = counter, key, MULTIPLIERS
    for _ in range(ROUNDS):
        high_a, high_c = kit.high_product(a, m), kit.high_product(c, n)
        a, b, c, d = high_c ^ b ^ first, c * n, high_a ^ d ^ second, a * m
        first, second = first + BUMPS[0], second + BUMPS[1]
    return a, b, c, d


def picked(kit: Kit, words: Sequence[Any], pick: Any) -> Any:
    """One of four. A kernel's lanes that differ only in `pick` share all that came before."""
    a, b, c, d = words
    even = pick % 2 < 1
    return kit.select(pick % 4 < 2, kit.select(even, a, b), kit.select(even, c, d))
