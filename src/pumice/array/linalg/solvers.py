"""Square systems of equations, and inverses."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.arguments import axes_of, common_shape, integer
from pumice.array.core.conversion import ArrayLike, promoted, to_array
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record_many
from pumice.array.functions.creation import zeros_like
from pumice.array.functions.diagonals import eye
from pumice.array.functions.elementwise import conj
from pumice.array.functions.manipulation import matrix_transpose, moveaxis, reshape
from pumice.array.linalg.checks import flagged, floats, matrices, raise_if_failed
from pumice.array.linalg.lapack import by_lapack
from pumice.core.dtypes import BOOL
from pumice.core.errors import InputError, LinAlgError, ShapeError
from pumice.graph.value import Value, broadcast_shapes
from pumice.ops.complex.tensor import AnyValue, by_parts
from pumice.ops.linalg import lu
from pumice.ops.linalg.matrices import diagonal, is_zero, stacked
from pumice.ops.linalg.triangular import solve_lower, solve_upper


def _batches(a: AnyValue, b: AnyValue) -> tuple[AnyValue, AnyValue]:
    batch, size = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]

    def spread(x: AnyValue, width: Any) -> AnyValue:
        return by_parts(lambda part: ops.broadcast_to(part, (*batch, size, width)), x)

    return spread(a, size), spread(b, b.shape[-1])


def _solve(a: AnyValue, b: AnyValue) -> tuple[AnyValue, Value]:
    a, b = _batches(a, b)
    x, pivots = lu.solve(stacked(a), stacked(b))
    return flagged(x, is_zero(pivots), b.shape)


def _solve_triangular(
    a: AnyValue, b: AnyValue, *, lower: bool, unit: bool
) -> tuple[AnyValue, Value]:
    a, b = _batches(a, b)
    x = (solve_lower if lower else solve_upper)(stacked(a), stacked(b), unit=unit)
    is_bad = ops.full((1, 1, 1), False, BOOL) if unit else is_zero(diagonal(stacked(a)))
    return flagged(x, is_bad, b.shape)


def _solved(name: str, build: Callable[..., Any], a: Array, b: Array, **static: bool) -> Array:
    size, is_vector = a.shape[-1], b.ndim == 1
    if not b.ndim or b.shape[0 if is_vector else -2] != size:
        raise ShapeError(f"{name}: matrices {a.shape} do not fit a right side of {b.shape}")
    a, b = promoted(a, b[:, None] if is_vector else b)
    shape = (*common_shape(name, a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    if 0 in shape:
        return zeros_like(a, shape=shape[: len(shape) - is_vector])
    # One matrix is factored once: a batch of right sides is only more columns.
    is_shared = a.size == size * size and b.size > math.prod(b.shape[-2:])
    if is_shared:
        a, b = reshape(a, (size, size)), reshape(moveaxis(b, -2, 0), (size, -1))
    x, failed = record_many(build, a, b, name=name, **static)
    found = by_lapack(name, np.linalg.solve, [x], a, b) if build is _solve else None
    x = found[0] if found else raise_if_failed(failed, f"{name}: a matrix is singular", x)
    if is_shared:
        return moveaxis(reshape(x, (size, *shape[:-2], shape[-1])), 0, -2)
    return x[..., 0] if is_vector else x


@keeps_float64
def solve(a: ArrayLike, b: ArrayLike) -> Array:
    """`b` is one vector if it has one axis, and otherwise holds matrices."""
    return _solved("solve", _solve, matrices("solve", a, square=True), floats("solve", b))


@keeps_float64
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
) -> Array:
    """As SciPy's. `trans` is 0 or "N", 1 or "T" for the transpose, 2 or "C" for the adjoint."""
    name = "solve_triangular"
    a, b = matrices(name, a, square=True), floats(name, b)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise InputError(f"{name}: trans is 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    if trans not in (0, "N"):
        a, lower = matrix_transpose(conj(a) if trans in (2, "C") else a), not lower
    return _solved(name, _solve_triangular, a, b, lower=bool(lower), unit=bool(unit_diagonal))


def _identity(like: Array) -> Array:
    return eye(like.shape[-1], dtype=like.dtype, device=like.device)


def inverse(name: str, x: ArrayLike) -> Array:
    x = matrices(name, x, square=True)
    return _solved(name, _solve, x, _identity(x))


def inverse_or_nan(x: Array) -> Array:
    """For square matrices of floats that are not empty. It reads nothing back."""
    return record_many(_solve, x, _identity(x), name="inv")[0]


def inv(a: ArrayLike) -> Array:
    return inverse("inv", a)


def tensorinv(a: ArrayLike, ind: int = 2) -> Array:
    """The inverse under `tensordot` over `ind` axes."""
    a, ind = to_array(a), integer("tensorinv", ind)
    if ind < 1:
        raise InputError(f"tensorinv: ind must be positive, got {ind}")
    before, after = a.shape[:ind], a.shape[ind:]
    matrix = reshape(a, (math.prod(before), math.prod(after)))
    return reshape(inverse("tensorinv", matrix), (*after, *before))


@keeps_float64
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Any = None) -> Array:
    """The x for which `tensordot(a, x, x.ndim)` is `b`, once `axes` of `a` are its last."""
    a, b = floats("tensorsolve", a), floats("tensorsolve", b)
    if axes is not None:
        moved = axes_of("tensorsolve", axes, a.ndim)
        a = moveaxis(a, moved, range(-len(moved), 0))
    shape = a.shape[b.ndim :]
    if a.size != (size := math.prod(shape)) ** 2:
        raise LinAlgError(f"tensorsolve: shapes {a.shape} and {b.shape} make no square system")
    return reshape(
        _solved("tensorsolve", _solve, reshape(a, (size, size)), reshape(b, b.size)), shape
    )
