"""MatMul, Gemm, Einsum and Det."""

from pumice import ops
from pumice.core import dtypes
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import describe
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.linalg.lu import determinant

operator("MatMul")(ops.matmul)
operator("Det", since=11)(determinant)


def _scaled(x: Value, factor: float) -> Value:
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype) or factor == int(factor):
        return x * factor
    raise UnsupportedError(f"scaling a matmul of {x.dtype} by {factor}")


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
