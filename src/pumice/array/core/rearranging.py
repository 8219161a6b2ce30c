"""New arrays of other arrays' elements. The public functions add checks, and make views of them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from pumice import ops
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.lazy import execution, tracing
from pumice.array.lazy.sizes import by_shapes
from pumice.array.lazy.tape import Dims
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape
from pumice.ops.complex.tensor import AnyValue, by_parts

Groups: TypeAlias = tuple[tuple[int, int, int], ...]
_MOST_FUSED = 16  # more arrays are joined by copies, so that no count of them compiles anything


def _reshape(x: AnyValue, shape: Shape) -> AnyValue:
    return by_parts(lambda part: ops.reshape(part, shape), x)


def _regroup(x: AnyValue, known: Shape, *, groups: Groups) -> AnyValue:
    """Each run of old axes becomes a run of new ones, whose first takes what the others leave.

    So a kernel knows that an axis which stays is the same.
    """
    shape, given = list[Any](), iter(known)
    for start, stop, count in groups:
        rest = [next(given) for _ in range(count - 1)]
        shape += [math.prod(x.shape[start:stop]) // math.prod(rest), *rest]
    return _reshape(x, tuple(shape))


@by_shapes
def _grouped(old_shape: Dims, shape: Dims) -> tuple[Dims, Groups]:
    groups, known, old, new = [], list[int](), 0, 0
    while new < len(shape):
        start, first, taken, made = old, new, 1, shape[new]
        new += 1
        while taken != made:
            if taken < made:
                taken, old = taken * old_shape[old], old + 1
            else:
                made, new = made * shape[new], new + 1
        groups.append((start, old, new - first))
        known += shape[first + 1 : new]
    return tuple(known), tuple(groups)


def reshaped(x: Array, shape: Dims) -> Array:
    if 0 in shape:
        return record(_reshape, x, shape)
    known, groups = _grouped(x.shape, shape)
    return record(_regroup, x, known, groups=groups, name="reshape")


def _permute_dims(x: AnyValue, *, axes: Dims) -> AnyValue:
    return by_parts(lambda part: ops.permute(part, axes), x)


def permuted(x: Array, axes: Dims) -> Array:
    return record(_permute_dims, x, axes=axes)


def unpermuted(x: Array, axes: Dims) -> Array:
    """Undoes `permuted`."""
    return permuted(x, tuple(map(axes.index, range(len(axes)))))


def _concat(parts: Sequence[AnyValue], *, axis: int) -> AnyValue:
    return by_parts(lambda *same: ops.concat(same, axis), *parts)


def concatenated(parts: Sequence[Array], axis: int) -> Array:
    """`parts` have one dtype."""
    if len(parts) <= _MOST_FUSED or tracing.active.get():
        return record(_concat, parts, axis=axis)
    shapes = {(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in parts}
    if len(shapes) > 1:
        raise ShapeError(f"concat: the arrays differ in more than axis {axis}")
    axes = (axis, *(other for other in range(parts[0].ndim) if other != axis))
    joined = Array(execution.joined([(permuted(x, axes) if axis else x).node for x in parts]))
    return unpermuted(joined, axes) if axis else joined


def require_stackable(parts: Sequence[Array]) -> None:
    if not parts or any(x.shape != parts[0].shape for x in parts):
        shapes = list(dict.fromkeys(x.shape for x in parts))
        raise ShapeError(f"stack: the arrays must have one shape, and have {shapes}")
