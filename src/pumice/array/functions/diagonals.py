"""Matrices that are made of a diagonal or a triangle."""

from typing import Any

from pumice import ops
from pumice.array.core.arguments import shape_of, size_of
from pumice.array.core.conversion import ArrayLike, astype
from pumice.array.core.defaults import default_float
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import Offset, record
from pumice.array.functions.creation import asarray, zeros_like
from pumice.array.functions.manipulation import concat, diagonal
from pumice.array.functions.searching import where
from pumice.array.lazy import offload
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size
from pumice.graph.value import Value


def _diagonals(rows: Size, columns: Size, k: Size) -> Value:
    return ops.positions(columns, 1, 2) - ops.positions(rows, 0, 2) - k


def _above(name: str, shape: tuple[int, ...], k: Any, device: str) -> Array:
    """How far each element of a matrix lies above diagonal `k`."""
    if len(shape) < 2:
        raise ShapeError(f"{name}: an array of shape {shape} has no triangle")
    rows, columns = shape[-2:]
    k = Offset(min(max(size_of(name, k), -rows), columns))
    return record(_diagonals, rows, columns, k, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
) -> Array:
    shape = shape_of("eye", (n_rows, n_rows if n_cols is None else n_cols))
    is_one = _above("eye", shape, k, offload.label(device)) == 0
    return astype(is_one, default_float() if dtype is None else dtype)


def identity(n: int, /, dtype: Any = None, *, device: Any = None) -> Array:
    return eye(n, dtype=dtype, device=device)


def tril(x: ArrayLike, /, k: int = 0) -> Array:
    x = asarray(x)
    return where(_above("tril", x.shape, k, x.device) <= 0, x, False)


def triu(x: ArrayLike, /, k: int = 0) -> Array:
    x = asarray(x)
    return where(_above("triu", x.shape, k, x.device) >= 0, x, False)


def diag(x: ArrayLike, /, k: int = 0) -> Array:
    """The diagonal of a matrix, or the matrix with that diagonal."""
    x, k = asarray(x), size_of("diag", k)
    if x.ndim not in (1, 2):
        raise ShapeError(f"diag: an array of shape {x.shape} is no vector and no matrix")
    if x.ndim == 2:
        return diagonal(x, k)
    padding = zeros_like(x, shape=abs(k))
    row = concat([padding, x] if k > 0 else [x, padding])
    return where(eye(row.size, k=k, dtype=bool), row, False)
