"""Activations, most with the addition of a bias before them."""

from pumice import ops
from pumice.core import sizes
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn.activation import swish


def plus(x: Value, *terms: Value | None) -> Value:
    """`x` and those of `terms` that are given, which may not enlarge it."""
    for term in filter(None, terms):
        x = x + ops.broadcast_to(term, x.shape)
    return x


operator("com.microsoft.Gelu")(lambda x: ops.gelu(x))
operator("com.microsoft.BiasGelu")(lambda x, bias: ops.gelu(plus(x, bias)))
operator("com.microsoft.BiasAdd")(lambda x, bias, skip: plus(x, bias, skip))


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(plus(x, bias), approximate=True)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha)


@operator("com.microsoft.BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    x, last, half = plus(x, bias), x.ndim - 1, x.shape[-1] // 2
    if x.shape[-1] % 2 != 0:
        raise ShapeError(f"cannot halve the last axis of {describe(x.shape)}")
    return ops.slice_axis(x, last, 0, half) * ops.gelu(ops.slice_axis(x, last, half, 2 * half))


@operator("com.microsoft.BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """Each row of `bias` serves a run of rows with `is_inner_broadcast`. Without, they cycle."""
    if x.is_empty:
        return x
    width = sizes.product(x.shape[ops.normalize_axis(axis, x.ndim) :])
    total, given = sizes.product(x.shape), sizes.product(bias.shape)
    if given % width != 0 or total % given != 0:
        raise ShapeError(f"cannot repeat {describe(bias.shape)} over {describe(x.shape)}")
    rows, repeats = given // width, total // given
    full, own = ((rows, repeats), (rows, 1)) if is_inner_broadcast else ((repeats, rows), (rows,))
    scores = ops.reshape(x, (*full, width)) + ops.reshape(bias, (*own, width))
    return ops.reshape(ops.softmax(scores, [-1]), x.shape)
