"""Softmax and the norms. Each fuses into one kernel that passes over a row several times."""

import math
from collections.abc import Sequence

from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph import primitives as p
from pumice.graph.custom_vjp import with_gradient
from pumice.graph.value import Value, apply, elementwise, reshape
from pumice.ops.arithmetic import chain, convert, exp, where
from pumice.ops.nn.probabilities import ProbabilityRule, as_probability
from pumice.ops.reduction import mean, reduce, vector_norm
from pumice.ops.shaping import pad

_DOMINANT = 0.75  # a probability that at most one class has, however it is rounded


def softmax(x: Value, axes: Sequence[int]) -> Value:
    def vjp(g: Value, y: Value, _: Value) -> Value:
        # A shift of `g` changes nothing. This one keeps a nearly certain class from cancelling.
        is_top = y > _DOMINANT
        g = where(is_top, 0, g - reduce("add", where(is_top, g, 0), axes))
        return chain(y, g - reduce("add", chain(g, y), axes))

    rule = ProbabilityRule(vjp, lambda g, x: _log_softmax_vjp(g, log_softmax(x, axes), axes))
    weights = exp(x - reduce("maximum", x, axes))
    return as_probability(weights / reduce("add", weights, axes), x, rule)


def _log_softmax_vjp(g: Value, y: Value, axes: Sequence[int]) -> Value:
    # For a nearly certain class, `g - g * exp(y)` would cancel.
    is_top = y > math.log(_DOMINANT)
    total, rest = (reduce("add", part, axes) for part in (g, where(is_top, 0, g)))
    own = where(is_top, -chain(g, elementwise("expm1", y)), g)
    return own - chain(where(is_top, rest, total), exp(y))


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = x - reduce("maximum", x, axes)
    # The sum is 1 and a rest, which decides the result where one class is nearly certain.
    is_top = shifted >= 0
    others = reduce("add", where(is_top, 0, exp(shifted)), axes)
    ties = reduce("add", convert(is_top, x.dtype), axes) - 1
    result = shifted - elementwise("log1p", others + ties)
    return with_gradient(result, lambda g, y, _: _log_softmax_vjp(g, y, axes), x)


def standardize(x: Value, average: Value, variance: Value, epsilon: float) -> tuple[Value, Value]:
    """`x` in standard deviations from `average`, and the factor that scaled it."""
    factor = 1 / elementwise("sqrt", variance + epsilon)
    return (x - average) * factor, factor


def layer_norm(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The standardised `x`, its mean, and the inverse of its deviation."""

    def vjp(g: Value, y: Value, _: Value, factor: Value) -> Value:
        return factor * (g - mean(g, axes) - y * mean(g * y, axes))

    average = mean(x, axes)
    centered = x - average
    result, factor = standardize(x, average, mean(centered * centered, axes), epsilon)
    return with_gradient(result, vjp, x, factor), average, factor


def instance_norm(x: Value, epsilon: float) -> Value:
    """Standardises each channel of [batch, channels, *space]."""
    return layer_norm(x, range(2, x.ndim), epsilon)[0]


def group_norm(x: Value, groups: int, epsilon: float) -> Value:
    return reshape(instance_norm(split_channels(x, groups), epsilon), x.shape)


def split_channels(x: Value, groups: int) -> Value:
    """[batch, groups, channels of a group, *space]."""
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups != 0:
        raise ShapeError(f"cannot split the channels of {describe(x.shape)} into {groups} groups")
    return reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


def rms_norm(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return x * (1 / elementwise("sqrt", mean(x * x, axes) + epsilon))


def unit_norm(x: Value, axes: Sequence[int], order: float) -> Value:
    """`x` over its norm, or zeros where that is 0."""
    norm = vector_norm(x, axes, order)
    return where(elementwise("equal", norm, 0), 0, x / norm)


def local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Damps each element by the mean square of the `size` channels around it."""
    if x.ndim < 2 or size < 1:
        raise ShapeError(f"cannot slide {size} channels over {describe(x.shape)}")
    if x.is_empty:
        return x
    widths = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.ndim)]
    near = apply(p.Window((1,), (size,), (1,), (1,)), pad(x, widths))
    energy = mean(near * near, [-1], keepdims=False)
    return x * elementwise("power", bias + alpha * energy, -beta)
