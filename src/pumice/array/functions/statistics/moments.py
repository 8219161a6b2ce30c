"""Weighted means, and covariances."""

from typing import Any

from pumice.array.core.arguments import axes_of
from pumice.array.core.conversion import ArrayLike, astype, gives_scalar, scalar
from pumice.array.core.defaults import default_float, keeps_float64
from pumice.array.core.dtypes import checked, kind, result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import reductions
from pumice.array.functions.checking import unless
from pumice.array.functions.creation import asarray, full_like
from pumice.array.functions.elementwise import clip, conj, divide, maximum, multiply, rint, sqrt
from pumice.array.functions.manipulation import (
    atleast_2d,
    broadcast_to,
    concat,
    diagonal,
    expand_dims,
    moveaxis,
    squeeze,
)
from pumice.array.functions.reductions import count_of
from pumice.array.lazy.tape import Dims
from pumice.core import dtypes
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.ops.complex.vjps import with_gradient_of


class ZeroWeightError(InputError, ZeroDivisionError):
    """Weights add up to zero."""


class WeightShapeError(ShapeError, RuntimeError):
    """There is not one weight for each observation. NumPy's `cov` raises a RuntimeError."""


def _aligned(weights: Array, x: Array, axes: Dims | None) -> Array:
    if weights.shape == x.shape:
        return weights
    if axes is None:
        raise ArgumentError(f"average: weights {weights.shape} for shape {x.shape} need an `axis`")
    if weights.shape != tuple(x.shape[axis] for axis in axes):
        raise ShapeError(f"average: weights {weights.shape} do not fit axes {axes} of {x.shape}")
    return moveaxis(expand_dims(weights, range(len(axes), x.ndim)), range(len(axes)), axes)


def _weighted(
    name: str, x: Array, weights: Array, axes: Dims, keepdims: bool
) -> tuple[Array, Array]:
    total = reductions.sum(weights, axes, keepdims=keepdims)
    total = unless(lambda x: x == 0, total, ZeroWeightError(f"{name}: the weights add up to zero"))
    return reductions.sum(x * weights, axes, keepdims=keepdims) / total, total


@keeps_float64
def average(
    x: ArrayLike,
    /,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """With `returned`, also the sum of the weights."""
    x = asarray(x)
    axes = axes_of("average", axis, x.ndim)
    if weights is None:
        mean = reductions.mean(x, axes, keepdims=keepdims)
        return (mean, scalar(full_like(mean, count_of(x, axes)))) if returned else mean
    weights = _aligned(asarray(weights), x, None if axis is None else axes)
    dtype = result_type(x, weights, *[default_float()] * (kind(x.dtype) in "biu"))
    x, weights = (astype(a, dtypes.working(dtype), copy=False) for a in (x, weights))
    mean, total = _weighted("average", x, weights, axes, keepdims)
    mean = astype(mean, dtype, copy=False)
    return (mean, scalar(astype(broadcast_to(total, mean.shape), dtype))) if returned else mean


def _variables(name: str, m: Any, y: Any, rowvar: bool, dtype: Any) -> Array:
    """One to a row."""
    parts = [asarray(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in parts):
        raise ShapeError(f"{name}: the observations are vectors or matrices")
    dtype = result_type(*parts, default_float()) if dtype is None else checked(dtype)
    if kind(dtype) not in "fc":
        raise ArgumentError(f"{name} is not defined for {dtype}")
    # NumPy takes a `y` of one row as a variable, whatever `rowvar` says.
    rows = [
        x.T if not rowvar and x.ndim == 2 and (i == 0 or x.shape[0] != 1) else atleast_2d(x)
        for i, x in enumerate(parts)
    ]
    if rows[0].shape[1] != rows[-1].shape[1]:
        raise ShapeError(
            f"{name}: there are {rows[0].shape[1]} and {rows[1].shape[1]} observations"
        )
    return concat(rows, dtype=dtype)


def _observation_weights(what: str, given: Any, x: Array) -> Array:
    weights = asarray(given)
    if weights.dtype.kind == "c":
        raise ArgumentError(f"cov: {what} must be real numbers")
    if what == "fweights" and kind(weights.dtype) == "f":
        error = ArgumentError("cov: fweights must be whole numbers")
        weights = unless(lambda w: w != rint(w), weights, error)
    if weights.shape != x.shape[1:]:
        raise WeightShapeError(f"cov: {what} {weights.shape} do not fit {x.shape[1]} observations")
    weights = unless(lambda w: w < 0, weights, InputError(f"cov: {what} cannot be negative"))
    return astype(weights, x.real.dtype)


def _covariance(variables: Array, ddof: int, fweights: Any = None, aweights: Any = None) -> Array:
    x = astype(variables, dtypes.working(variables.dtype), copy=False)
    if fweights is None and aweights is None:
        scaled = centered = x - reductions.mean(x, 1, keepdims=True)
        freedom: Any = max(x.shape[1] - ddof, 0)
    else:
        counts, trust = (
            1 if given is None else _observation_weights(what, given, x)
            for what, given in (("fweights", fweights), ("aweights", aweights))
        )
        weights = multiply(counts, trust)
        mean, total = _weighted("cov", x, weights[None], (1,), True)
        centered = x - mean
        scaled, freedom = (
            centered * weights,
            maximum(total - ddof * reductions.sum(weights * trust) / total, 0),
        )
    return divide(centered @ conj(scaled).T, freedom)


@keeps_float64
def cov(
    m: ArrayLike,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    """In at least the default float, unless `dtype` says otherwise."""
    if ddof is not None and ddof != int(ddof):
        raise InputError(f"cov: ddof must be a whole number, not {ddof}")
    x = _variables("cov", m, y, rowvar, dtype)
    result = _covariance(x, int(not bias if ddof is None else ddof), fweights, aweights)
    return astype(squeeze(result), x.dtype)


@keeps_float64
@gives_scalar
def corrcoef(x: ArrayLike, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    variables = _variables("corrcoef", x, y, rowvar, dtype)
    covariance = _covariance(variables, 1)
    spread = sqrt(diagonal(covariance).real)
    result = covariance / spread[:, None] / spread
    for part in (result.real, result.imag) if result.dtype.kind == "c" else (result,):
        part[...] = record(with_gradient_of, clip(part, -1, 1), part, name="corrcoef")
    return astype(squeeze(result), variables.dtype)
