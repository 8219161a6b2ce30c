"""One step of an optimiser. The tensors are all parameters, then all gradients, and so on."""

from collections.abc import Callable, Sequence

from pumice import ops
from pumice.core.errors import ModelError
from pumice.onnx.attributes import choice
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.arithmetic import sqrt
from pumice.ops.nn import optimizers as rules


def _each(
    update: Callable[..., Sequence[Value]],
    rate: Value,
    step: Value,
    tensors: Sequence[Value],
    kinds: int,
    decay: float,
) -> list[Value]:
    """`update` takes the rate, the step, a parameter, its gradient with `decay`, and its states."""
    count, rest = divmod(len(tensors), kinds)
    if rest or not count:
        raise ModelError(f"it takes {kinds} tensors for each parameter, but has {len(tensors)}")
    results = []
    for x, gradient, *states in (tensors[i::count] for i in range(count)):
        scalars = (ops.convert(ops.reshape(value, ()), x.dtype) for value in (rate, step))
        results.append(update(*scalars, x, decay * x + gradient, *states))
    return [value for kind in zip(*results, strict=True) for value in kind]


@operator("ai.onnx.preview.training.Adagrad")
def adagrad(
    rate: Value,
    step: Value,
    *tensors: Value,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Value]:
    def update(rate: Value, step: Value, x: Value, gradient: Value, squares: Value) -> list[Value]:
        squares = squares + gradient * gradient
        return [
            x - rate / (1 + step * decay_factor) * gradient / (sqrt(squares) + epsilon),
            squares,
        ]

    return _each(update, rate, step, tensors, 3, norm_coefficient)


@operator("ai.onnx.preview.training.Adam")
def adam(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Value]:
    def update(
        rate: Value, step: Value, x: Value, gradient: Value, velocity: Value, squares: Value
    ) -> list[Value]:
        first, second = (
            ops.where(step > 0, rules.bias_correction(k, step), 1) for k in (alpha, beta)
        )
        # ONNX adds epsilon before the correction, where PyTorch adds it afterwards.
        direction, velocity, squares = rules.adam(
            gradient, velocity, squares, (alpha, beta), (first, second), epsilon * sqrt(second)
        )
        return [(1 - norm_coefficient_post) * (x - rate * direction), velocity, squares]

    return _each(update, rate, step, tensors, 4, norm_coefficient)


@operator("ai.onnx.preview.training.Momentum")
def momentum(
    rate: Value,
    step: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    nesterov = choice("mode", mode, {"standard": False, "nesterov": True})

    def update(rate: Value, step: Value, x: Value, gradient: Value, velocity: Value) -> list[Value]:
        weight = ops.where(step > 0, ops.constant(beta, x.dtype), 1)
        direction, velocity = rules.momentum(
            gradient, velocity, weight, decay=alpha, nesterov=nesterov
        )
        return [x - rate * direction, velocity]

    return _each(update, rate, step, tensors, 3, norm_coefficient)
