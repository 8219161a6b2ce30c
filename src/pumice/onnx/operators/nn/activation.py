"""Activations."""

import math

from pumice import ops
from pumice.core import dtypes
from pumice.core.errors import ModelError
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn import activation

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


@operator("Shrink", since=9)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    """ONNX's function body casts both attributes to the dtype of `x`, which need not hold them."""
    if dtypes.is_float(x.dtype):
        wide = ops.cast(x, dtypes.working(x.dtype))
        shrunk = ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0))
        return ops.cast(shrunk, x.dtype)
    is_above = ~_is_below(x, math.floor(lambd) + 1 if math.isfinite(lambd) else lambd)
    return ops.where(_is_below(x, -lambd), _plus(x, bias), ops.where(is_above, _plus(x, -bias), 0))


def _is_below(integers: Value, bound: float) -> Value:
    least, greatest = dtypes.limits(integers.dtype)
    return integers < math.ceil(bound) if least < bound <= greatest else ops.constant(bound > least)


def _plus(integers: Value, term: float) -> Value:
    """The exact sum, which is rounded towards zero and wraps around."""
    whole, (least, greatest) = math.floor(term), map(int, dtypes.limits(integers.dtype))
    total = integers + ((whole - least) % (greatest - least + 1) + least)
    return total if whole == term else ops.where(_is_below(integers, -whole), total + 1, total)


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
