"""Functions that choose by an element's position."""

from pumice.core import dtypes
from pumice.core.dtypes import INT32, INT64, UINT64, DType
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.value import Value, constant, elementwise, reshape
from pumice.ops.arithmetic import clip, convert, minimum, where
from pumice.ops.indexing import positions
from pumice.ops.shaping import expand_dims, normalize_axis


def _diagonals(rows: Size, columns: Size) -> Value:
    """The number of each element's diagonal: 0 on the main one, and positive above it."""
    return positions(columns, 1, 2) - positions(rows, 0, 2)


def _narrowed(diagonal: Value | int) -> Value:
    wide = reshape(diagonal, ()) if isinstance(diagonal, Value) else constant(diagonal, INT64)
    return convert(clip(convert(wide, INT64), *dtypes.limits(INT32)), INT32)


def eye(rows: Size, columns: Size, dtype: DType, diagonal: Value | int = 0) -> Value:
    return convert(elementwise("equal", _diagonals(rows, columns), _narrowed(diagonal)), dtype)


def triangle(x: Value, diagonal: Value | int = 0, *, upper: bool) -> Value:
    """Keep `diagonal` and one side of it in each matrix of `x`. The rest is 0."""
    if x.ndim < 2:
        raise ShapeError(f"a tensor of shape {describe(x.shape)} has no triangle")
    numbers, limit = _diagonals(*x.shape[-2:]), _narrowed(diagonal)
    return where(numbers >= limit if upper else numbers <= limit, x, 0)


def one_hot(indices: Value, depth: Size, axis: int = -1, *, from_end: bool = True) -> Value:
    """A mask with a new `axis` of `depth`, where an index that is out of range marks nothing.

    With `from_end`, a negative index counts from the end.
    """
    if depth < 0:
        raise ShapeError(f"the depth of a one-hot axis cannot be {depth}")
    axis = normalize_axis(axis, indices.ndim + 1)
    if indices.dtype == UINT64:  # it must not wrap to a negative one
        indices = minimum(indices, depth)
    indices = convert(indices, INT32 if indices.dtype == INT32 else INT64)
    if from_end:
        indices = where(indices < 0, indices + depth, indices)
    classes = convert(positions(depth, axis, indices.ndim + 1), indices.dtype)
    return elementwise("equal", expand_dims(indices, [axis]), classes)
