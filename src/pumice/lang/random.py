"""The Philox generator."""

from pumice.core.philox import BUMPS, MULTIPLIERS, ROUNDS
from pumice.lang.value import Value, select


def _high_product(x: Value, factor: int) -> Value:
    """The upper word of the product, from 16-bit halves: not every device has 64-bit integers."""
    low, high = x & 0xFFFF, x >> 16
    first = high * (factor & 0xFFFF) + (low * (factor & 0xFFFF) >> 16)
    second = low * (factor >> 16) + (first & 0xFFFF)
    return high * (factor >> 16) + (first >> 16) + (second >> 16)


def philox(a: Value, b: Value, c: Value, d: Value, key: Value, other: Value, pick: Value) -> Value:
    """One of the four words for a counter and a key. Lanes that differ only in `pick` share all."""
    m, n = MULTIPLIERS
    for _ in range(ROUNDS):
        a, b, c, d = _high_product(c, n) ^ b ^ key, c * n, _high_product(a, m) ^ d ^ other, a * m
        key, other = key + BUMPS[0], other + BUMPS[1]
    even = (pick & 1) == 0
    return select((pick & 2) == 0, select(even, a, b), select(even, c, d))
