"""Norms, and condition numbers."""

import math
import numbers
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.arguments import axes_of
from pumice.array.core.conversion import ArrayLike, astype, gives_scalar, to_array
from pumice.array.core.dtypes import inexact
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import elementwise, reductions
from pumice.array.functions.manipulation import expand_dims, moveaxis
from pumice.array.functions.searching import where
from pumice.array.lazy.tape import Dims
from pumice.array.linalg.checks import matrices
from pumice.array.linalg.eigen_svd import on_host, singular_values
from pumice.array.linalg.solvers import inverse_or_nan
from pumice.core import dtypes
from pumice.core.errors import InputError, LinAlgError, ShapeError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, part_dtype
from pumice.ops.linalg.scaling import euclidean_norm


def _euclidean(x: AnyValue, *, axes: Dims) -> Value:
    return ops.squeeze(euclidean_norm(x, axes), axes)


def _extreme(name: str, x: Array, axes: Dims, order: float) -> Array:
    """The greatest for a positive `order`, and otherwise the least. No element is negative."""
    if reductions.count_of(x, axes):
        return (reductions.max if order > 0 else reductions.min)(x, axes)
    if order < 0:
        raise ShapeError(f"{name}: a norm of order {order} needs at least one element")
    return reductions.sum(x, axes)


def _of_vectors(name: str, x: Array, axes: Dims, order: Any) -> Array:
    if not isinstance(order, numbers.Real):
        raise InputError(f"{name}: {order!r} is no order of a vector's norm")
    order = float(order)
    if order == 2 and x.size:
        return record(_euclidean, x, axes=axes, name=name)
    if order == 0:
        return astype(reductions.count_nonzero(x, axes), part_dtype(x.dtype))
    lengths = elementwise.abs(x)
    if math.isinf(order):
        return _extreme(name, lengths, axes, order)
    if order == 1:
        return reductions.sum(lengths, axes)
    if not x.size:
        return reductions.sum(lengths, axes) + (math.inf if order < 0 else 0)
    # The largest term becomes 1, so the sum stays in range.
    scale = _extreme(name, lengths, axes, order)
    scale = where((scale > 0) & (scale < math.inf), scale, 1)
    total = reductions.sum((lengths / expand_dims(scale, axes)) ** order, axes)
    return elementwise.pow(total, 1 / order) * scale


def _of_matrices(name: str, x: Array, axes: Dims, order: Any) -> Array:
    if order in ("fro", "f"):
        return _of_vectors(name, x, axes, 2)
    if order not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise InputError(f"{name}: {order!r} is no order of a matrix's norm")
    x = moveaxis(x, axes, (-2, -1))
    if order == "nuc":
        return reductions.sum(singular_values(name, x), -1)
    if abs(order) == 2:
        return _extreme(name, singular_values(name, x), (x.ndim - 2,), order)
    sums = reductions.sum(elementwise.abs(x), -2 if abs(order) == 1 else -1)
    return _extreme(name, sums, (x.ndim - 2,), order)


def _norm(
    name: str, x: Array, axes: Dims, order: Any, keepdims: bool, *, of_matrices: bool
) -> Array:
    dtype = inexact(x.dtype)
    wide = astype(x, dtypes.working(dtype), copy=False)
    result = (_of_matrices if of_matrices else _of_vectors)(name, wide, axes, order)
    result = astype(result, part_dtype(dtype), copy=False)
    return expand_dims(result, axes) if keepdims else result


def vector_norm(
    x: ArrayLike, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Array:
    """It overflows only if the result does."""
    x = to_array(x)
    axes = axes_of("vector_norm", axis, x.ndim)
    return _norm("vector_norm", x, axes, 2 if ord is None else ord, keepdims, of_matrices=False)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """The orders 2, -2 and "nuc" take singular values, which are found on the host."""
    x = to_array(x)
    axes = axes_of("matrix_norm", (-2, -1), x.ndim)
    return _norm("matrix_norm", x, axes, "fro" if ord is None else ord, keepdims, of_matrices=True)


def norm(x: ArrayLike, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """NumPy's: of vectors along one axis, and of matrices along two."""
    x = to_array(x)
    axes = axes_of("norm", axis, x.ndim)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ShapeError(f"norm: it takes one axis or two, got {len(axes)}")
    if ord is None:
        return _norm("norm", x, axes, 2, keepdims, of_matrices=False)
    return _norm("norm", x, axes, ord, keepdims, of_matrices=len(axes) == 2)


@gives_scalar
def cond(x: ArrayLike, p: Any = None) -> Array:
    """In the norm of order `p`, which is 2 unless given. That of a singular matrix is infinite."""
    is_spectral = p in (None, 2, -2)
    x = matrices("cond", x, square=not is_spectral)
    if 0 in x.shape[-2:]:
        raise LinAlgError(f"cond: matrices of shape {x.shape} have no condition number")
    if is_spectral or p == "nuc":
        return on_host("cond", np.linalg.cond, x, p)[0]
    axes = (x.ndim - 2, x.ndim - 1)
    own = _of_matrices("cond", x, axes, p)
    if not x.size:
        return own
    result = own * _of_matrices("cond", inverse_or_nan(x), axes, p)
    return where(elementwise.isnan(result) & ~elementwise.isnan(own), math.inf, result)
