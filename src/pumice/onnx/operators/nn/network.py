"""Products, softmax and the norms."""

from pumice import ops
from pumice.core import dtypes, sizes
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.onnx.operators.shaping import trailing_axes
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value
from pumice.ops.linalg.lu import determinant

operator("MatMul")(ops.matmul)
operator("Det", since=11)(determinant)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype) or factor == int(factor):
        return x * factor
    raise UnsupportedError(f"scaling a product of {x.dtype} by {factor}")


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.ndim < 1 or b.ndim != 2:
        raise ShapeError(f"cannot multiply {describe(a.shape)} by the matrix {describe(b.shape)}")
    a = ops.transpose(a) if transA and a.ndim > 1 else a
    product = ops.matmul(a, ops.transpose(b) if transB else b)
    product = _scaled(product, alpha)
    if c is None or beta == 0:
        return product
    return product + ops.broadcast_to(_scaled(c, beta), product.shape)


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    return ops.einsum(equation, *operands)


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
