"""Products and diagonals that the main namespace lacks, or takes over other axes."""

from collections.abc import Sequence
from typing import Any

from pumice.array.core.arguments import integer
from pumice.array.core.conversion import ArrayLike, duplicate, to_array
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.ndarray import Array
from pumice.array.functions import contractions, manipulation
from pumice.array.functions.diagonals import eye
from pumice.array.functions.manipulation import broadcast_to
from pumice.array.linalg.checks import require_matrices
from pumice.array.linalg.solvers import inverse
from pumice.core.errors import InputError, LinAlgError, ShapeError


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    return manipulation.diagonal(x, offset, -2, -1)


@keeps_float64
def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    if (x := to_array(x)).ndim < 2:
        raise ShapeError(f"trace: an array of shape {x.shape} is no matrix")
    return contractions.trace(x, offset, -2, -1, dtype)


@keeps_float64
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    a, b = to_array(x1), to_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer: it takes two vectors, got {a.shape} and {b.shape}")
    return contractions.outer(a, b)


def matrix_power(a: ArrayLike, n: int) -> Array:
    """By repeated squaring. Integers stay integers, unless `n` is negative."""
    a, n = require_matrices("matrix_power", to_array(a), square=True), integer("matrix_power", n)
    if n == 0:
        return duplicate(broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape))
    result = base = inverse("matrix_power", a) if n < 0 else duplicate(a)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def _shapes(arrays: Sequence[Array]) -> str:
    return ", ".join(str(x.shape) for x in arrays)


@keeps_float64
def multi_dot(arrays: Sequence[ArrayLike]) -> Array:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    chain = [to_array(x) for x in arrays]
    if len(chain) < 2:
        raise InputError(f"multi_dot: it takes at least two arrays, got {len(chain)}")
    if len(chain) == 2:
        return contractions.dot(*chain)
    first, *middle, last = chain
    if first.ndim not in (1, 2) or last.ndim not in (1, 2) or any(x.ndim != 2 for x in middle):
        raise LinAlgError(f"multi_dot: arrays of shapes {_shapes(chain)} are no chain of matrices")
    if [x.shape[-1] for x in chain[:-1]] != [x.shape[0] for x in chain[1:]]:
        raise ShapeError(f"multi_dot: cannot multiply arrays of shapes {_shapes(chain)}")
    height, width = first.shape[0] if first.ndim == 2 else 1, last.shape[1] if last.ndim == 2 else 1
    edges = [height, *(x.shape[0] for x in chain[1:]), width]

    splits: dict[tuple[int, int], int] = {}
    costs = {(i, i + 1): 0 for i in range(len(chain))}
    for length in range(2, len(chain) + 1):
        for i in range(len(chain) - length + 1):
            j = i + length
            costs[i, j], splits[i, j] = min(
                (costs[i, k] + costs[k, j] + edges[i] * edges[k] * edges[j], k)
                for k in range(i + 1, j)
            )

    def multiply(i: int, j: int) -> Array:
        return chain[i] if j == i + 1 else multiply(i, splits[i, j]) @ multiply(splits[i, j], j)

    return multiply(0, len(chain))
