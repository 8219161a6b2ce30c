"""Gaussian elimination."""

from pumice.core import dtypes
from pumice.core.dtypes import INT32
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph.loops import repeat
from pumice.graph.value import Value, broadcast_to, full, reshape
from pumice.ops.arithmetic import absolute, convert, equal, where
from pumice.ops.extrema import argmax
from pumice.ops.indexing import gather, positions, take_along_axis


def determinant(x: Value) -> Value:
    """Of each matrix in the last two axes, with partial pivoting."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not dtypes.is_float(x.dtype):
        raise ShapeError(f"{x.dtype} {describe(x.shape)} holds no square matrices of floats")
    *batch, _, size = x.shape
    if x.is_empty:
        return full(tuple(batch), 1, x.dtype)
    down, dtype = x.ndim - 2, dtypes.working(x.dtype)
    rows = positions(size, down, x.ndim)

    def step(number: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        matrices, product = states
        k = reshape(number, (1,))
        column = gather(matrices, [k], down + 1)
        best = convert(argmax(where(rows >= k, absolute(column), -1), down), INT32)
        swapped = where(equal(rows, k), best, where(equal(rows, best), k, rows))
        matrices = take_along_axis(matrices, broadcast_to(swapped, x.shape), down)
        column = gather(matrices, [k], down + 1)
        top, pivot = (gather(part, [k], down) for part in (matrices, column))
        factors = where(equal(pivot, 0), 0, column / pivot)
        return [matrices - factors * top, product * where(equal(best, k), pivot, -pivot)], []

    (_, product), _ = repeat(size, [convert(x, dtype), full((*batch, 1, 1), 1, dtype)], step)
    return convert(reshape(product, tuple(batch)), x.dtype)
