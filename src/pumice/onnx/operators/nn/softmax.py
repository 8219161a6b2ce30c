"""Softmax, LogSoftmax and Hardmax."""

from pumice import ops
from pumice.core import sizes
from pumice.onnx.operators.shaping import trailing_axes
from pumice.onnx.registry import operator
from pumice.ops import Value


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.softmax(x, [axis])


@operator("Softmax", until=12)
def flat_softmax(x: Value, *, axis: int = 1) -> Value:
    """Before opset 13, all axes from `axis` on are normalised together."""
    return ops.softmax(x, trailing_axes(x, axis))


@operator("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return ops.log_softmax(x, [axis])


@operator("LogSoftmax", until=12)
def flat_log_softmax(x: Value, *, axis: int = 1) -> Value:
    return ops.log_softmax(x, trailing_axes(x, axis))


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    return ops.hardmax(x, axis)


@operator("Hardmax", until=12)
def flat_hardmax(x: Value, *, axis: int = 1) -> Value:
    axis = ops.normalize_axis(axis, x.ndim)
    rows = ops.reshape(x, (*x.shape[:axis], sizes.product(x.shape[axis:])))
    return ops.reshape(ops.hardmax(rows, axis), x.shape)
