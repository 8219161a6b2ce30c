"""Softmax and the norms. Each fuses into one kernel that passes over a row several times."""

from collections.abc import Sequence

from pumice.graph.value import Value, elementwise
from pumice.ops.arithmetic import convert, exp, where
from pumice.ops.elementary import log1p
from pumice.ops.reduction import mean, reduce


def softmax(x: Value, axes: Sequence[int]) -> Value:
    weights = exp(x - reduce("maximum", x, axes))
    return weights / reduce("add", weights, axes)


def log_softmax(x: Value, axes: Sequence[int]) -> Value:
    shifted = x - reduce("maximum", x, axes)
    # The sum is 1 and a rest, which decides the result where one class is nearly certain.
    is_top = shifted >= 0
    others = reduce("add", where(is_top, 0, exp(shifted)), axes)
    return shifted - log1p(others + (reduce("add", convert(is_top, x.dtype), axes) - 1))


def standardize(x: Value, average: Value, variance: Value, epsilon: float) -> tuple[Value, Value]:
    """`x` in standard deviations from `average`, and the factor that scaled it."""
    factor = 1 / elementwise("sqrt", variance + epsilon)
    return (x - average) * factor, factor


def layer_norm(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The standardised `x`, its mean, and the inverse of its deviation."""
    average = mean(x, axes)
    centered = x - average
    result, factor = standardize(x, average, mean(centered * centered, axes), epsilon)
    return result, average, factor
