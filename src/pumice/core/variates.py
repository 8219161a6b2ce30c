"""Random numbers from Philox's words, with the same bits on every device.

Devices agree on how a sum, a product and a conversion round, and on nothing else. So logarithms,
roots and sines are made of those alone.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from pumice.core import philox
from pumice.core.dtypes import FLOAT32, INT32, UINT32, DType
from pumice.core.philox import Kit

Kind: TypeAlias = Literal["bits", "uniform", "normal", "exponential"]
PER_BLOCK = 4

_ONE, _ROOT_HALF = 0x3F800000, 0x3F3504F3  # as float32
_INVERSE_ROOT = 0x5F375A86  # less half the bits of x, it is within 3.5% of x ** -0.5


def draw(kit: Kit, kind: str, dtype: DType, block: Any, pick: Any, *stream: Any) -> Any:
    """Number `pick` of a block. `stream` is the two words of a key, and the two of a draw.

    A number of 64 bits takes one word each of two counters.
    """
    key, draws = stream[:2], stream[2:]
    zero = key[0] * 0
    blocks = [philox.block(kit, (block, zero + i, *draws), key) for i in range(dtype.itemsize // 4)]
    if kind == "normal":
        radial = [kit.select(pick < 2, a, c) for a, _, c, _ in blocks]
        angular = [kit.select(pick < 2, b, d) for _, b, _, d in blocks]
        return _root(kit, _exponential(kit, radial, dtype) * 2) * _cosine(kit, angular, pick, dtype)
    first, *rest = words = [philox.picked(kit, words, pick) for words in blocks]
    if kind == "bits":
        return kit.cast(first, dtype) << 32 | kit.cast(rest[0], dtype) if rest else first
    return _uniform(kit, words, dtype) if kind == "uniform" else _exponential(kit, words, dtype)


def _uniform(kit: Kit, words: Sequence[Any], dtype: DType) -> Any:
    """From 0 to below 1, in steps that `dtype` has up there."""
    if dtype == FLOAT32:
        return kit.cast(words[0] >> 8, dtype) * 2.0**-24
    return kit.cast(words[0], dtype) * 2.0**-32 + kit.cast(words[1] >> 11, dtype) * 2.0**-53


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = x * total + coefficient
    return total


def _exponential(kit: Kit, words: Sequence[Any], dtype: DType) -> Any:
    """-log(u). Near 0, u has all the bits of the words, so the tail is long."""
    u: Any = 0.5
    for word in words[::-1]:
        u = (kit.cast(word, dtype) + u) * 2.0**-32
    halvings = (_ROOT_HALF + 0x7FFFFF - kit.bitcast(kit.cast(u, FLOAT32), UINT32)) >> 23
    m = u * kit.cast(kit.bitcast((halvings << 23) + _ONE, FLOAT32), dtype)  # from √½ to √2
    inverse = 0.7502 - m * 0.2407  # within 1.6% of 1 / (1 + m)
    for _ in range(2 * len(words)):
        inverse = inverse + inverse * (1 - (m + 1) * inverse)
    s = (1 - m) * inverse
    series = [2 / (2 * k + 1) for k in range(5 * len(words) + len(words) // 2)]
    return kit.cast(halvings, dtype) * math.log(2) + s * _polynomial(s * s, series)


def _root(kit: Kit, x: Any) -> Any:
    guess = _INVERSE_ROOT - (kit.bitcast(kit.cast(x, FLOAT32), UINT32) >> 1)
    inverse, half = kit.cast(kit.bitcast(guess, FLOAT32), x.dtype), x * 0.5
    for _ in range(3 if x.dtype == FLOAT32 else 4):
        inverse = inverse * (1.5 - half * inverse * inverse)
    return x * inverse


def _cosine(kit: Kit, words: Sequence[Any], pick: Any, dtype: DType) -> Any:
    """Of a uniform angle, or its sine where `pick` is odd. Two bits choose the quadrant."""
    quadrant, *fine = words
    x = kit.cast(kit.bitcast(quadrant, INT32) >> 2, dtype)
    x = (x + kit.cast(fine[0], dtype) * 2.0**-32 if fine else x) * (math.pi * 2.0**-31)
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(2 + 8 * len(words))]
    cosine, sine = _polynomial(x * x, terms[::2]), x * _polynomial(x * x, terms[1::2])
    chosen = kit.select((quadrant ^ pick) & 1 == 0, cosine, sine)
    return kit.select(quadrant & 2 == 0, chosen, -chosen)
