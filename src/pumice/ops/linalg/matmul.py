"""Matmul, with NumPy's broadcasting."""

from pumice.core import sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, broadcast_shapes, broadcast_to, full, permute, reshape


def transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return permute(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def matmul(a: Value, b: Value) -> Value:
    """NumPy's: vectors are promoted, and the leading axes broadcast."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ShapeError(f"cannot multiply matrices {describe(a.shape)} and {describe(b.shape)}")
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    k = a.shape[-1] if isinstance(a.shape[-1], int) else b.shape[-min(2, b.ndim)]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape, width = (*batch, *rows, *columns), sizes.product(columns)
    if a.is_empty or b.is_empty:
        return full(shape, 0, a.dtype)
    if all(size == 1 for size in sizes.terms(b.shape[:-2])):
        # Against one matrix, a batch is only more rows, which fill tiles better.
        a, b = reshape(a, (sizes.product(a.shape[:-1]), k)), reshape(b, (k, width))
    else:
        a = broadcast_to(a, (*batch, sizes.product(rows), k))
        b = broadcast_to(b, (*batch, k, width))
    return reshape(apply(p.Matmul(), a, b), shape)
