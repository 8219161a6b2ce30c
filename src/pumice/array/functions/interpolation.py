"""`interp` and `polyval`, which evaluate a curve given by its points or by its coefficients."""

import math
from typing import Any

from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.conversion import ArrayLike, astype, gives_scalar, to_array
from pumice.array.core.defaults import keeps_float64, narrowed
from pumice.array.core.dtypes import COMPLEX128
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import elementwise
from pumice.array.functions.creation import zeros_like
from pumice.array.functions.elementwise import isnan
from pumice.array.functions.manipulation import concat
from pumice.array.functions.searching import searchsorted, where
from pumice.array.functions.sorting import argsort
from pumice.core.dtypes import FLOAT64
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.graph.value import Value
from pumice.ops.arithmetic import absolute
from pumice.ops.complex.vjps import with_gradient_of


@keeps_float64
def polyval(p: ArrayLike, x: ArrayLike) -> Array:
    """`p` begins with the coefficient of the highest power."""
    p, x = to_array(p), to_array(x)
    if not p.ndim:
        raise ArgumentError("polyval: the coefficients are a sequence, not one number")
    result = zeros_like(x)
    for coefficient in p:
        result = result * x + coefficient
    return result


def _on_knot(y0: Value, slope: Value, distance: Value) -> Value:
    """`y0`, with the slope to its right, which is 0 at the last knot."""
    return with_gradient_of(y0, y0 + ops.where(absolute(slope) < math.inf, slope, 0) * distance)


def _between(x: Array, x0: Array, x1: Array, y0: Array, y1: Array) -> Array:
    slope, distance = (y1 - y0) / (x1 - x0), x - x0
    forward, backward = y0 + slope * distance, y1 + slope * (x - x1)
    line = where(isnan(forward), backward, forward)  # an infinite end spoils only one of them
    line = where(isnan(line) & (y0 == y1), y0, line)
    return where(x == x0, record(_on_knot, y0, slope, distance, name="interp"), line)


@keeps_float64
@gives_scalar
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: Any = None,
    right: Any = None,
    period: Any = None,
) -> Array:
    """In the default float, or its complex dtype. Without `period`, `xp` must ascend."""
    x, knots, values = to_array(x), to_array(xp), to_array(fp)
    for real in (x, knots):
        require_kind("interp", real.dtype, "biuf")
    if knots.ndim != 1 or knots.shape != values.shape or not knots.size:
        raise ShapeError(
            f"interp: xp {knots.shape} and fp {values.shape} must be vectors of one length, above 0"
        )
    dtype = narrowed(COMPLEX128 if values.dtype.kind == "c" else FLOAT64)
    x, knots, values = astype(x, float), astype(knots, float), astype(values, dtype)
    if period is not None:
        if not isinstance(period, Array) and period == 0:
            raise InputError("interp: the period cannot be 0")
        period, left, right = elementwise.abs(period), None, None
        x, knots = x % period, knots % period
        order = argsort(knots)
        knots, values = knots[order], values[order]
        knots = concat([knots[-1:] - period, knots, knots[:1] + period])
        values = concat([values[-1:], values, values[:1]])

    last = knots.size - 1
    start = (searchsorted(knots, x, side="right") - 1).clip(0, last)
    stop = (start + 1).clip(None, last)
    x0, x1, y0, y1 = knots[start], knots[stop], values[start], values[stop]
    result = _between(x, x0, x1, y0.real, y1.real)
    if dtype.kind == "c":
        result = astype(result, dtype)
        result.imag = _between(x, x0, x1, y0.imag, y1.imag)
    result = where(x < knots[0], values[0] if left is None else to_array(left, dtype), result)
    result = where(x > knots[-1], values[-1] if right is None else to_array(right, dtype), result)
    return where(isnan(x), x, result) if last else result
