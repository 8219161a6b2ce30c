"""The activations of neural networks."""

import math

from pumice.graph.derived import with_gradient
from pumice.graph.value import Operand, Value, elementwise
from pumice.ops.arithmetic import absolute, chain, exp, maximum, where


def relu(x: Value) -> Value:
    return with_gradient(maximum(x, 0), lambda g, y, _: where(y <= 0, 0, g), x)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float, width: float = 1) -> Value:
    return where(x < 0, alpha * elementwise("expm1", x if width == 1 else x / width), x)


def sigmoid(x: Value) -> Value:
    return with_gradient(1 / (1 + exp(-x)), lambda g, y, _: chain(g, y * (1 - y)), x)


def swish(x: Value, alpha: float = 1) -> Value:
    return _gated(x, alpha)


def softplus(x: Value) -> Value:
    result = relu(x) + elementwise("log1p", exp(-absolute(x)))
    return with_gradient(result, lambda g, _, x: chain(g, sigmoid(x)), x)


def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the left tail
        return _gated(x, math.sqrt(8 / math.pi), 0.044715)
    twice_below = 1 + elementwise("erf", x * math.sqrt(0.5))

    def pull(g: Value, _: Value, x: Value, twice_below: Value) -> Value:
        return chain(g, 0.5 * twice_below + chain(x, exp(-0.5 * (x * x))) * (2 * math.pi) ** -0.5)

    return with_gradient(0.5 * x * twice_below, pull, x, twice_below)


def _gated(x: Value, scale: float, cubic: float = 0) -> Value:
    """`x * sigmoid(scale * (x + cubic * x³))`. Its gradient needs one tensor stored, the slope."""
    inner = x + cubic * (x * x * x) if cubic else x
    gate = sigmoid(inner if scale == 1 else inner * scale)

    def pull(g: Value, _: Value, x: Value, gate: Value) -> Value:
        rise = x + 3 * cubic * (x * x * x) if cubic else x
        return chain(g, gate + chain(gate * (1 - gate), rise * scale))

    return with_gradient(x * gate, pull, x, gate)
