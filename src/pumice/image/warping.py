"""Affine and perspective warps. A matrix acts on positions as `sampling.py` counts them."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.checking import check_later
from pumice.core.dtypes import FLOAT32, FLOAT64, NDArray
from pumice.core.errors import InputError, LinAlgError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.value import Value
from pumice.image.arguments import Border, Pair, finite_numbers, numbers_of, size_of
from pumice.image.images import Axes, Layout, images
from pumice.image.sampling import Mode, position_dtype, require_batch, sample_at
from pumice.ops.indexing import unstack

Numbers: TypeAlias = Array | NDArray
"""Pumice arrays stay lazy, so their checks are deferred. Other numbers are float64 on the host."""

_LEAST_DETERMINANT = 1e-14  # as a part of its terms


def warp_affine(
    x: ArrayLike,
    matrix: ArrayLike,
    size: Sequence[int] | None = None,
    *,
    inverse: bool = False,
    mode: Mode = "bilinear",
    border: Border = "constant",
    fill: ArrayLike = 0,
    layout: Layout = "HWC",
) -> Array:
    """The 2 x 3 `matrix` takes (x, y, 1) in `x` to the result, or with `inverse` the other way.

    It may have the batch's axes before its own.
    """
    x, axes = images("warp_affine", x, layout)
    backwards = _backwards("warp_affine", x, axes, matrix, 2, inverse)
    return _warp("warp_affine", x, axes, backwards, size, mode, border, fill)


def warp_perspective(
    x: ArrayLike,
    matrix: ArrayLike,
    size: Sequence[int] | None = None,
    *,
    inverse: bool = False,
    mode: Mode = "bilinear",
    border: Border = "constant",
    fill: ArrayLike = 0,
    layout: Layout = "HWC",
) -> Array:
    """As `warp_affine`, with a 3 x 3 `matrix`."""
    x, axes = images("warp_perspective", x, layout)
    backwards = _backwards("warp_perspective", x, axes, matrix, 3, inverse)
    return _warp("warp_perspective", x, axes, backwards, size, mode, border, fill)


def rotate(
    x: ArrayLike,
    degrees: ArrayLike,
    *,
    center: Sequence[float] | None = None,
    expand: bool = False,
    mode: Mode = "bilinear",
    border: Border = "constant",
    fill: ArrayLike = 0,
    layout: Layout = "HWC",
) -> Array:
    """Anticlockwise, by one angle or one for each image, around the position `center`.

    With `expand` the result is just large enough for the whole image.
    """
    x, axes = images("rotate", x, layout)
    angles: Any = np.deg2rad(_numbers("rotate", "degrees", degrees, x) % 360)
    require_batch("rotate", "angles", angles.shape, axes.batch(x.shape))
    cos, sin, size = np.cos(angles), np.sin(angles), axes.size(x.shape)
    source = target = _middle(size)
    if expand:
        if center is not None or angles.ndim or isinstance(angles, Array):
            raise InputError("rotate: expand takes a plain number of degrees, and no center")
        size = _bounding_size(size, abs(cos), abs(sin))
        target = _middle(size)
    elif center is not None:
        if (point := finite_numbers("rotate", "center", center)).shape != (2,):
            raise InputError(f"rotate: center is (x, y), not {center!r}")
        source = target = tuple(point.tolist())
    rows = [
        [cos, -sin, source[0] - cos * target[0] + sin * target[1]],
        [sin, cos, source[1] - sin * target[0] - cos * target[1]],
    ]
    backwards = np.stack([np.stack(row, -1) for row in rows], -2)
    return _warp("rotate", x, axes, backwards, size, mode, border, fill)


def _middle(size: Pair) -> tuple[float, ...]:
    return (size[1] - 1) / 2, (size[0] - 1) / 2


def _bounding_size(size: Pair, cos: float, sin: float) -> Pair:
    height, width = size[0] * cos + size[1] * sin, size[0] * sin + size[1] * cos
    return math.ceil(round(height, 6)), math.ceil(round(width, 6))  # cos 90° is not quite 0


def _numbers(name: str, what: str, given: ArrayLike, x: Array) -> Numbers:
    if not isinstance(given, Array):
        return finite_numbers(name, what, given)
    dtype = FLOAT64 if FLOAT64 in (given.dtype, x.dtype) else FLOAT32
    numbers = numbers_of(name, what, given, dtype)
    return check_later(~xp.isfinite(numbers), numbers, InputError(f"{name}: {what} must be finite"))


def _backwards(
    name: str, x: Array, axes: Axes, given: ArrayLike, rows: int, is_inverse: bool
) -> Numbers:
    """The matrices that take positions in the result to those in `x`."""
    matrix: Any = _numbers(name, "the matrix", given, x)
    if matrix.shape[-2:] != (rows, 3):
        raise ShapeError(f"{name}: the matrix must be {rows} x 3, not of shape {matrix.shape}")
    require_batch(name, "matrices", matrix.shape[:-2], axes.batch(x.shape))
    backwards: Numbers = matrix if is_inverse else _inverse(name, matrix)
    return backwards


def _inverse(name: str, matrix: Any) -> Any:
    """By cofactors."""
    a, b, *rest = (matrix[..., row, :] for row in range(matrix.shape[-2]))
    c = rest[0] if rest else np.array([0, 0, 1], matrix.dtype)
    cofactors = [np.cross(b, c), np.cross(c, a), np.cross(a, b)]
    terms = a * cofactors[0]
    determinant = terms.sum(-1)
    least = max(_LEAST_DETERMINANT, float(np.finfo(matrix.dtype).eps))
    is_singular = abs(determinant) <= least * abs(terms).sum(-1)
    error = LinAlgError(f"{name}: the matrix is singular")
    if isinstance(matrix, Array):
        determinant = check_later(is_singular, determinant, error)
    elif is_singular.any():
        raise error
    return np.stack(cofactors, -1)[..., : matrix.shape[-2], :] / determinant[..., None, None]


def _warp(
    name: str,
    x: Array,
    axes: Axes,
    backwards: Numbers,
    size: Sequence[int] | None,
    mode: Mode,
    border: Border,
    fill: ArrayLike,
) -> Array:
    size = size_of(name, axes.size(x.shape) if size is None else size)
    matrix = xp.asarray(backwards, position_dtype(x))
    columns, rows = (record(_transformed, matrix, size, row=row, name=name) for row in (0, 1))
    return sample_at(name, x, axes, columns, rows, mode, border, fill)


def _transformed(matrix: Value, size: tuple[Size, Size], *, row: int) -> Value:
    """One coordinate of the position of each pixel."""
    shape = (*matrix.shape[:-2], *size)
    down, across = (
        ops.convert(ops.broadcast_to(ops.positions(size[i], i, 2), shape), matrix.dtype)
        for i in (0, 1)
    )

    def dot(row: int) -> Value:
        a, b, c = (ops.expand_dims(one, [-2, -1]) for one in unstack(unstack(matrix, -2)[row]))
        return a * across + b * down + c

    return dot(row) if matrix.shape[-2] == 2 else dot(row) / dot(2)
