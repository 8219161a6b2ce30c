"""The activations of neural networks."""

import math

from pumice.graph.custom_vjp import with_gradient
from pumice.graph.value import Operand, Value, elementwise
from pumice.ops.arithmetic import absolute, chain, exp, maximum, where
from pumice.ops.nn.probabilities import ProbabilityRule, as_probability


def relu(x: Value) -> Value:
    return with_gradient(maximum(x, 0), lambda g, y, _: where(y <= 0, 0, g), x)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float, width: float = 1) -> Value:
    return where(x < 0, alpha * elementwise("expm1", x if width == 1 else x / width), x)


def sigmoid(x: Value) -> Value:
    rule = ProbabilityRule(
        lambda g, _, x: chain(g, sigmoid_derivative(x)), lambda g, x: chain(g, sigmoid(-x))
    )
    return as_probability(1 / (1 + exp(-x)), x, rule)


def sigmoid_derivative(x: Value) -> Value:
    """From `x`: the result `y` rounds to 1 in the right tail, where `y * (1 - y)` would be 0."""

    def vjp(g: Value, derivative: Value, x: Value) -> Value:
        return chain(g, -derivative * elementwise("tanh", 0.5 * x))

    small = exp(-absolute(x))
    return with_gradient(small / ((1 + small) * (1 + small)), vjp, x)


def swish(x: Value, alpha: float = 1) -> Value:
    return _gated(x, alpha)


def softplus(x: Value) -> Value:
    result = relu(x) + elementwise("log1p", exp(-absolute(x)))
    return with_gradient(result, lambda g, _, x: chain(g, sigmoid(x)), x)


def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the left tail
        return _gated(x, math.sqrt(8 / math.pi), 0.044715)

    def vjp(g: Value, _: Value, x: Value) -> Value:
        return chain(
            g, elementwise("normal_cdf", x) + chain(x, exp(-0.5 * (x * x))) * (2 * math.pi) ** -0.5
        )

    return with_gradient(x * elementwise("normal_cdf", x), vjp, x)


def _gated(x: Value, scale: float, cubic: float = 0) -> Value:
    """`x * sigmoid(scale * (x + cubic * x³))`. Its vjp stores only one tensor, the derivative."""
    inner = x + cubic * (x * x * x) if cubic else x
    inner = inner if scale == 1 else inner * scale
    gate = sigmoid(inner)

    def vjp(g: Value, _: Value, x: Value, inner: Value, gate: Value) -> Value:
        rise = x + 3 * cubic * (x * x * x) if cubic else x
        return chain(g, gate + chain(sigmoid_derivative(inner), rise * scale))

    return with_gradient(x * gate, vjp, x, inner, gate)
