"""Reductions over axes."""

import math
from collections.abc import Iterable, Sequence

from pumice.core import dtypes, sizes
from pumice.core.dtypes import INT64
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.graph import primitives as p
from pumice.graph.custom_vjp import stop_gradient, with_vjp
from pumice.graph.value import Value, apply, constant, elementwise, full, identity
from pumice.ops.arithmetic import convert, exp, maximum, power, where
from pumice.ops.shaping import normalize_axes, squeeze


def reduce(function: str, x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    axes = normalize_axes(axes, x.ndim)
    folded = p.Reduce(function, tuple(axis for axis in axes if sizes.term(x.shape[axis]) != 1))
    if x.is_empty:
        x = full(folded.infer([x])[0], identity(function, x.dtype), x.dtype)
    elif folded.axes:
        x = apply(folded, x)
    return x if keepdims else squeeze(x, axes)


def mean(x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    axes = normalize_axes(axes, x.ndim)
    wide = convert(x, INT64) if dtypes.is_integer(x.dtype) and x.dtype.itemsize < 8 else x
    total = reduce("add", wide, axes)
    result = convert(total / sizes.product(x.shape[axis] for axis in axes), x.dtype)
    return result if keepdims else squeeze(result, axes)


def squared_deviations(x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    """The sum of the squared distances from the mean."""
    axes = normalize_axes(axes, x.ndim)
    folded = tuple(axis for axis in axes if sizes.term(x.shape[axis]) != 1)
    if folded and not x.is_empty and dtypes.working(x.dtype) == dtypes.FLOAT32:
        total = apply(p.Deviations("add", folded), x)
    else:
        total = _in_two_passes(x, axes)
    return total if keepdims else squeeze(total, axes)


def _in_two_passes(x: Value, axes: Sequence[int]) -> Value:
    """Around the mean, less what the rounding of that mean has added."""
    centered = x - mean(x, axes)
    squared = reduce("add", centered * centered, axes)
    excess = mean(centered, axes) * reduce("add", centered, axes)
    total = where(excess < math.inf, maximum(squared - excess, 0), squared)
    return with_vjp([total], [squared], lambda g, *_: g)[0]


def sum_of_powers(x: Value, axes: Iterable[int], order: float, *, keepdims: bool = True) -> Value:
    """The sum of `|x| ** order`."""
    magnitude = x if order % 2 == 0 else elementwise("absolute", x)
    return reduce("add", power(magnitude, constant(order, x.dtype)), axes, keepdims=keepdims)


def vector_norm(x: Value, axes: Iterable[int], order: float, *, keepdims: bool = True) -> Value:
    if not 0 < order < math.inf:
        raise ShapeError(f"the order of a norm must be positive and finite, not {order}")
    if order != 1:
        _require_floats(x, f"a norm of order {order}")
    total = sum_of_powers(x, axes, order, keepdims=keepdims)
    if order == 1:
        return total
    return elementwise("sqrt", total) if order == 2 else elementwise("power", total, 1 / order)


def log_sum(x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    _require_floats(x, "a logarithm")
    return elementwise("log", reduce("add", x, axes, keepdims=keepdims))


def log_sum_exp(x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    _require_floats(x, "a logarithm")
    axes = normalize_axes(axes, x.ndim)
    top = reduce("maximum", x, axes)
    # inf - inf would be NaN
    shift = stop_gradient(where(elementwise("absolute", top) < math.inf, top, 0))
    result = log_sum(exp(x - shift), axes) + shift
    return result if keepdims else squeeze(result, axes)


def _require_floats(x: Value, what: str) -> None:
    if not dtypes.is_float(x.dtype):
        raise UnsupportedError(f"{what} of {x.dtype}")
