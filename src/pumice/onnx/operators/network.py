"""Products, softmax and the norms."""

from pumice import ops
from pumice.core import dtypes, sizes
from pumice.core.dtypes import BOOL
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.graph.host import host_number
from pumice.onnx.operators.shaping import trailing_axes
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value

operator("MatMul")(ops.matmul)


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


@operator("BatchNormalization")
def batch_normalization(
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
    training_mode: int = 0,
) -> Value:
    if training_mode or outputs > 1:
        raise UnsupportedError("training mode is not supported")

    def per_channel(value: Value) -> Value:
        shape = value.shape + (1,) * (x.ndim - 1 - value.ndim)
        return ops.reshape(ops.convert(value, x.dtype), shape)

    factor = per_channel(scale) / ops.elementwise("sqrt", per_channel(variance) + epsilon)
    return (x - per_channel(average)) * factor + per_channel(bias)


@operator("Dropout")
def dropout(
    x: Value,
    rate: Value | None = None,
    training: Value | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
) -> list[Value]:
    if training is not None and host_number(training) and (rate is None or host_number(rate)):
        raise UnsupportedError("training mode is not supported")
    return [x, ops.full(x.shape, True, BOOL)]
