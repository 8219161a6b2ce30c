"""Operators that choose elements by their values."""

from pumice import ops
from pumice.core.dtypes import INT64
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph.host import host_sizes
from pumice.onnx.registry import operator
from pumice.ops import Value, selection, sorting
from pumice.ops.indexing import flatten

operator("NonZero", since=9)(selection.nonzero)


@operator("TopK", since=10)
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    (count,) = host_sizes(k)
    return sorting.top_k(x, count, axis, largest=bool(largest))


@operator("TopK", until=9)
def top_k_by_attribute(x: Value, *, k: int, axis: int = -1) -> tuple[Value, Value]:
    return sorting.top_k(x, k, axis)


def _along(x: Value, axis: int | None) -> tuple[Value, int]:
    return (flatten(x), 0) if axis is None else (x, ops.normalize_axis(axis, x.ndim))


@operator("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise ShapeError(f"the condition must be a vector, not {describe(condition.shape)}")
    x, axis = _along(x, axis)
    return ops.gather(x, [selection.flat_nonzero(condition)], axis)


@operator("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    values, *rest = selection.unique(*_along(x, axis), ascending=bool(sorted))
    return [values, *(ops.cast(numbers, INT64) for numbers in rest)]
