"""The update rules that `nn`'s optimisers and ONNX's training operators share."""

import math

from pumice.graph.value import Value, elementwise
from pumice.ops.arithmetic import sqrt


def momentum(
    gradient: Value, velocity: Value, weight: Value | None = None, *, decay: float, nesterov: bool
) -> tuple[Value, Value]:
    """The direction of a step, and the new velocity, to which `weight * gradient` is added."""
    velocity = decay * velocity + (gradient if weight is None else weight * gradient)
    return gradient + decay * velocity if nesterov else velocity, velocity


def bias_correction(beta: float, steps: Value) -> Value:
    """`1 / (1 - beta ** steps)`, which undoes a moving average's start at zero."""
    return -1 / elementwise("expm1", steps * (math.log(beta) if beta > 0 else -math.inf))


def adam(
    gradient: Value,
    mean: Value,
    square: Value,
    betas: tuple[float, float],
    corrections: tuple[Value, Value],
    epsilon: Value | float,
) -> tuple[Value, Value, Value]:
    """The direction of a step, and the new moving averages of the gradient and of its square."""
    mean = mean + (gradient - mean) * (1 - betas[0])
    square = square * betas[1] + gradient * gradient * (1 - betas[1])
    return mean * corrections[0] / (sqrt(square * corrections[1]) + epsilon), mean, square
