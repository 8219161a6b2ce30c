"""The Kronecker product."""

from pumice import array as xp
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.ndarray import Array


@keeps_float64
def kron(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    a, b = xp.asarray(x1), xp.asarray(x2)
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = xp.reshape(a, [n for size in outer for n in (size, 1)])
    within = xp.reshape(b, [n for size in inner for n in (1, size)])
    shape = [m * n for m, n in zip(outer, inner, strict=True)]
    return xp.reshape(blocks * within, shape, copy=True)
