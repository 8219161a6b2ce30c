"""Functions with no parameters. `Sequential` takes them as they are."""

import math
from collections.abc import Callable
from typing import Any

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import axis_of
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.ops.nn import activation


def _applied(build: Callable[..., Value], x: Any, **static: Any) -> Array:
    return record(build, checks.floats(build.__name__.lstrip("_"), x), **static)


def relu(x: Any, /) -> Array:
    return _applied(activation.relu, x)


def _leaky_relu(x: Value, *, slope: float) -> Value:
    return ops.where(x > 0, x, x * slope)


def leaky_relu(x: Any, /, slope: float = 0.01) -> Array:
    return _applied(_leaky_relu, x, slope=checks.real("leaky_relu", "slope", slope, -math.inf))


def elu(x: Any, /, alpha: float = 1.0) -> Array:
    return _applied(activation.elu, x, alpha=checks.real("elu", "alpha", alpha, -math.inf))


def gelu(x: Any, /, *, approximate: bool = False) -> Array:
    """With `approximate`, by tanh and not by erf."""
    checks.choice("gelu", "approximate", approximate, (False, True))
    return _applied(activation.gelu, x, approximate=bool(approximate))


def sigmoid(x: Any, /) -> Array:
    return _applied(activation.sigmoid, x)


def silu(x: Any, /) -> Array:
    return _applied(activation.swish, x)


def softplus(x: Any, /) -> Array:
    return _applied(activation.softplus, x)


def tanh(x: Any, /) -> Array:
    return xp.tanh(checks.floats("tanh", x))


def _mish(x: Value) -> Value:
    return x * ops.elementwise("tanh", activation.softplus(x))


def mish(x: Any, /) -> Array:
    return _applied(_mish, x)


def _hardswish(x: Value) -> Value:
    return x * ops.clip(x / 6 + 0.5, 0, 1)


def hardswish(x: Any, /) -> Array:
    return _applied(_hardswish, x)


def softmax(x: Any, /, axis: int = -1) -> Array:
    return _applied(ops.softmax, x, axes=(axis_of("softmax", axis, xp.ndim(x)),))


def log_softmax(x: Any, /, axis: int = -1) -> Array:
    return _applied(ops.log_softmax, x, axes=(axis_of("log_softmax", axis, xp.ndim(x)),))


def flatten(x: Any, /) -> Array:
    """[batch, all the rest]."""
    checks.require_shape("flatten", x := xp.asarray(x), "batch", "...")
    return xp.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
