"""Differences and integrals of sampled functions."""

import math
from typing import Any

from pumice.array.core.arguments import axes_of, axis_of, require_kind
from pumice.array.core.conversion import ArrayLike, astype, promoted
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.dtypes import inexact
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import elementwise, reductions
from pumice.array.functions.creation import asarray
from pumice.array.functions.info import ndim
from pumice.array.functions.manipulation import along, broadcast_to, concat, expand_dims, moveaxis
from pumice.array.functions.reductions import cumulative_sum, diff
from pumice.array.functions.searching import where
from pumice.core import dtypes
from pumice.core.errors import ArgumentError, InputError, NumberError, ShapeError
from pumice.ops.complex.vjps import with_gradient_of

_LATER, _EARLIER = slice(1, None), slice(-1)


def _steps(spacing: Any, f: Array) -> Array:
    """One number, or the distances along the last axis of `f`."""
    given = asarray(spacing)
    if not given.ndim:
        return astype(promoted(f, spacing)[1], f.dtype)
    if given.shape != f.shape[-1:]:
        raise ShapeError(f"gradient: {given.shape} are no coordinates for an axis of {f.shape[-1]}")
    return astype(diff(astype(given, inexact(given.dtype))), f.dtype)


def _derivative(f: Array, steps: Array, edge_order: int) -> Array:
    """Along the last axis: the derivative of the parabola through each point and its neighbours."""
    slopes = diff(f) / steps
    first, last = slopes[..., :1], slopes[..., -1:]
    if f.shape[-1] == 2:
        return concat([first, last], -1)
    spans = broadcast_to(steps, f.shape[-1] - 1)
    behind, ahead = spans[:-1], spans[1:]
    across = behind + ahead
    inner = (f[..., 2:] - f[..., :-2]) / across
    if steps.ndim:  # with even steps a point takes no part in its own derivative, even if it is NaN
        weighted = slopes[..., :-1] * (ahead / across) + slopes[..., 1:] * (behind / across)
        inner = where(reductions.all(steps == steps[0]), inner, weighted)
        inner = record(with_gradient_of, inner, weighted, name="gradient")
    if edge_order == 2:
        near, far = behind[0] / across[0], ahead[-1] / across[-1]
        first = first * (1 + near) - slopes[..., 1:2] * near
        last = last * (1 + far) - slopes[..., -2:-1] * far
    return concat([first, inner, last], -1)


@keeps_float64
def gradient(f: ArrayLike, /, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """An array for one axis, and a tuple for several."""
    f = asarray(f)
    require_kind("gradient", f.dtype, "iufc")
    axes, dtype = axes_of("gradient", axis, f.ndim), inexact(f.dtype)
    if not spacings or (len(spacings) == 1 and not ndim(spacings[0])):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise ArgumentError(f"gradient: {len(spacings)} spacings do not fit {len(axes)} axes")
    if edge_order not in (1, 2):
        raise InputError(f"gradient: edge_order is 1 or 2, not {edge_order!r}")
    results = []
    for one, spacing in zip(axes, spacings, strict=True):
        if f.shape[one] <= edge_order:
            raise ShapeError(f"gradient: axis {one} of {f.shape} needs {edge_order + 1} elements")
        rows = moveaxis(astype(f, dtypes.working(dtype), copy=False), one, -1)
        derivative = _derivative(rows, _steps(spacing, rows), edge_order)
        results.append(astype(moveaxis(derivative, -1, one), dtype)._in_order(f._order))
    return results[0] if len(results) == 1 else tuple(results)


@keeps_float64
def trapezoid(y: ArrayLike, /, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y = asarray(y)
    own = axis_of("trapezoid", axis, y.ndim)
    if x is not None and (x := asarray(x)).ndim == 1:
        dx = expand_dims(diff(x), range(1, y.ndim - own))
    elif x is not None:
        dx = diff(x, axis=axis_of("trapezoid", axis, x.ndim))
    return reductions.sum((y[along(own, _LATER)] + y[along(own, _EARLIER)]) * dx / 2.0, axis)


@keeps_float64
def unwrap(
    p: ArrayLike, /, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi
) -> Array:
    p = asarray(p)
    require_kind("unwrap", p.dtype, "biuf")
    axis = axis_of("unwrap", axis, p.ndim)
    jumps = diff(p, axis=axis)
    jumps, whole = promoted(jumps, period)
    if whole.dtype.kind == "u":
        raise NumberError(f"unwrap: {whole.dtype} holds no jump down; make the period a float")
    half = whole // 2 if whole.dtype.kind in "iu" else whole / 2
    wrapped = (jumps + half) % whole - half
    # A jump of half a period could go either way, and keeps its sign.
    wrapped = where((2 * wrapped == -whole) & (jumps > 0), half, wrapped)
    is_small = elementwise.abs(jumps) < (period / 2 if discont is None else discont)
    turns = where(is_small, 0, wrapped - jumps)
    shifts = cumulative_sum(turns, axis=axis, dtype=turns.dtype, include_initial=True)
    return p + shifts[along(axis, slice(p.shape[axis]))]
