"""The norms that have no running statistics and give none."""

from pumice import ops
from pumice.onnx.operators.shaping import Ints, along_channels, trailing_axes
from pumice.onnx.registry import operator
from pumice.ops import Value


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    return x * along_channels(scale, x) + along_channels(bias, x)


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return _affine(ops.instance_norm(x, epsilon), scale, bias)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    return _affine(ops.group_norm(x, num_groups, epsilon), scale, bias)


@operator("GroupNormalization", until=20)
def group_normalization_scaled_by_group(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, a scale and a bias belong to a group and not to a channel."""
    grouped = ops.instance_norm(ops.split_channels(x, num_groups), epsilon)
    return ops.reshape(_affine(grouped, scale, bias), x.shape)


@operator("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    result = ops.rms_norm(x, trailing_axes(x, axis), epsilon)
    return ops.convert(result, scale.dtype) * ops.broadcast_to(scale, x.shape)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    return ops.unit_norm(x, [axis], p)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    """Unlike in the other norms, `epsilon` is added after the root."""
    axes = axes or range(x.ndim)
    centered = x - ops.mean(x, axes)
    deviation = ops.elementwise("sqrt", ops.mean(centered * centered, axes))
    return centered / (deviation + epsilon)


@operator("LRN")
def lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    return ops.local_response_norm(x, size, alpha, beta, bias)
