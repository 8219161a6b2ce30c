"""The normalisation layers."""

from pumice import ops
from pumice.onnx.operators.shaping import Ints, along_channels, trailing_axes
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value


def _affine(x: Value, scale: Value, bias: Value) -> Value:
    return x * along_channels(scale, x) + along_channels(bias, x)


@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    result, *statistics = ops.layer_norm(x, trailing_axes(x, axis), epsilon)
    result = result * scale if bias is None else result * scale + bias
    return [result, *(ops.cast(value, dtype_of(stash_type)) for value in statistics)]


@operator("BatchNormalization", since=14)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    operands = (x, scale, bias, average, variance)
    return _batch_norm(*operands, epsilon, momentum if training_mode else None)[:3]


@operator("BatchNormalization", until=13)
def batch_normalization_by_outputs(
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
) -> list[Value]:
    """Before opset 14, a node with more than one output is in training mode."""
    return _batch_norm(
        x, scale, bias, average, variance, epsilon, momentum if outputs > 1 else None
    )


def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    epsilon: float,
    momentum: float | None,
) -> list[Value]:
    """With a `momentum` it trains, and adds the running statistics and those of this batch."""

    def per_channel(value: Value) -> Value:
        shape = value.shape + (1,) * (x.ndim - 1 - value.ndim)
        return ops.reshape(ops.convert(value, x.dtype), shape)

    statistics = []
    if momentum is not None:
        axes, before = [0, *range(1 + scale.ndim, x.ndim)], (average, variance)
        centre = ops.mean(x, axes)
        measured = (centre, ops.mean((x - centre) * (x - centre), axes))
        average, variance = (ops.reshape(value, scale.shape) for value in measured)
        for old, new in zip(before, (average, variance), strict=True):
            statistics.append(old * momentum + ops.convert(new, old.dtype) * (1 - momentum))
        statistics += [average, variance]
    factor = per_channel(scale) / ops.elementwise("sqrt", per_channel(variance) + epsilon)
    return [(x - per_channel(average)) * factor + per_channel(bias), *statistics]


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
