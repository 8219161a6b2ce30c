"""The activations of neural networks."""

import math

from pumice.graph.value import Operand, Value, elementwise
from pumice.ops.arithmetic import absolute, exp, maximum, where


def relu(x: Value) -> Value:
    return maximum(x, 0)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x < 0, x * slope, x)


def elu(x: Value, alpha: float, width: float = 1) -> Value:
    return where(x < 0, alpha * elementwise("expm1", x if width == 1 else x / width), x)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def swish(x: Value, alpha: float = 1) -> Value:
    return x * sigmoid(x if alpha == 1 else x * alpha)


def softplus(x: Value) -> Value:
    return relu(x) + elementwise("log1p", exp(-absolute(x)))


def gelu(x: Value, *, approximate: bool = False) -> Value:
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the left tail
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))
    return 0.5 * x * (1 + elementwise("erf", x * math.sqrt(0.5)))
