"""Activations."""

from pumice import ops
from pumice.core.errors import ModelError
from pumice.onnx.registry import operator
from pumice.ops import Value, activation

operator("Relu")(activation.relu)
operator("Sigmoid")(activation.sigmoid)
operator("Softplus")(activation.softplus)
operator("Softsign")(lambda x: x / (1 + ops.elementwise("absolute", x)))
operator("Mish")(lambda x: x * ops.elementwise("tanh", activation.softplus(x)))


@operator("Gelu")
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise ModelError(f"{approximate!r} is not an approximation")
    return activation.gelu(x, approximate=approximate == "tanh")


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activation.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return activation.leaky_relu(x, ops.broadcast_to(slope, x.shape))


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1) -> Value:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1) -> Value:
    return activation.elu(x, alpha)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1) -> Value:
    return activation.elu(x, alpha, width=alpha)


@operator("Selu")
def selu(
    x: Value, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Value:
    return gamma * activation.elu(x, alpha)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1) -> Value:
    return activation.swish(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.clip(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6)
