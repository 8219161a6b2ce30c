"""Matmul, einsum and NumPy's other products. Those of float32 arrays compute in full float32."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pumice import ops
from pumice.array.core import views
from pumice.array.core.arguments import axes_of, axis_of, common_shape, integer, require_kind
from pumice.array.core.conversion import (
    ArrayLike,
    array_beside,
    astype,
    converted,
    promoted,
    scalar,
    to_array,
)
from pumice.array.core.defaults import is_narrow, keeps_float64
from pumice.array.core.dtypes import numpy_result_type, result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.elementwise import conj
from pumice.array.functions.formulas import rounded
from pumice.array.functions.manipulation import (
    diagonal,
    moveaxis,
    permute_dims,
    reshape,
    stack,
    unstack,
)
from pumice.array.functions.reductions import sum
from pumice.core.dtypes import BOOL, FLOAT32, INT32
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, Complex, as_dtype, part_dtype
from pumice.ops.linalg.einsum import parse

_MOST_COMPLEX = 8  # operands of one product: each doubles its work


def _expanded(product: Callable[..., Value], operands: Sequence[AnyValue]) -> AnyValue:
    """A product that is linear in each operand, of operands that may be complex."""
    for i, z in enumerate(operands):
        if isinstance(z, Complex):
            parts = (ops.broadcast_to(part, z.shape) for part in z.parts)
            a, b = (_expanded(product, [*operands[:i], x, *operands[i + 1 :]]) for x in parts)
            if isinstance(a, Complex) and isinstance(b, Complex):
                return Complex(a.real - b.imag, a.imag + b.real)
            assert isinstance(a, Value) and isinstance(b, Value)
            return Complex(a, b)
    return product(*operands)


def _product(product: Callable[..., Value], operands: Sequence[AnyValue]) -> AnyValue:
    dtype = numpy_result_type(*operands)
    work = INT32 if dtype == BOOL else dtype
    taken = [as_dtype(x, work if isinstance(x, Complex) else part_dtype(work)) for x in operands]
    return rounded(as_dtype(_expanded(product, taken), dtype))


def _factors(arrays: list[Array]) -> list[Array]:
    """With integers as float32, where NumPy's promotion would pass the default float."""
    if not is_narrow() or result_type(*arrays) == numpy_result_type(*arrays):
        return arrays
    return [converted(x, FLOAT32) if x.dtype.kind in "iu" else x for x in arrays]


def _matmul(a: AnyValue, b: AnyValue) -> AnyValue:
    return _product(ops.matmul, [a, b])


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return record(_matmul, *_factors([array_beside(x1, x2), array_beside(x2, x1)]))


def _einsum(operands: Sequence[AnyValue], *, equation: str) -> AnyValue:
    return _product(partial(ops.einsum, equation), operands)


@keeps_float64
def einsum(subscripts: str, /, *operands: Any, dtype: Any = None, optimize: Any = True) -> Array:
    """It always contracts the cheapest pair first, whatever `optimize` says."""
    if not isinstance(subscripts, str):
        raise ArgumentError("einsum: the subscripts are a string, such as 'ij,jk->ik'")
    arrays = [to_array(x, dtype) for x in operands]
    if [x.dtype.kind for x in arrays].count("c") > _MOST_COMPLEX:
        raise InputError(f"einsum takes at most {_MOST_COMPLEX} complex operands")
    result = record(_einsum, _factors(arrays), equation=subscripts)
    if len(arrays) > 1 or arrays[0] is not operands[0] or not result.ndim:
        return result
    return _view_unless_summed(subscripts, arrays[0], result)


def _view_unless_summed(subscripts: str, x: Array, result: Array) -> Array:
    (labels,), output = parse(subscripts, [x.shape])
    sizes = dict(zip(labels, x.shape, strict=True))
    if tuple([sizes[label] for label in labels]) != x.shape:
        raise ShapeError(f"einsum: {subscripts!r} takes a diagonal of unequal axes of {x.shape}")
    if len(output) < len(set(labels)):
        return result
    offset, own = views.layout(x)
    strides = dict.fromkeys(output, 0)
    for label, stride in zip(labels, own, strict=True):
        strides[label] += stride
    return views.view_of(x, result, offset, tuple(strides.values()), permutes=True)


@keeps_float64
def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: Any = 2) -> Array:
    a, b = to_array(x1), to_array(x2)
    if not isinstance(axes, Sequence):
        axes = range(-integer("tensordot", axes), 0), range(axes)
    left, right = (axes_of("tensordot", own, x.ndim) for own, x in zip(axes, (a, b), strict=True))
    if (joined := [a.shape[i] for i in left]) != [b.shape[i] for i in right]:
        raise ShapeError(f"tensordot: axes {left} of {a.shape} do not match {right} of {b.shape}")
    rows = [axis for axis in range(a.ndim) if axis not in left]
    columns = [axis for axis in range(b.ndim) if axis not in right]
    above, beside, contracted = (
        [a.shape[i] for i in rows],
        [b.shape[i] for i in columns],
        math.prod(joined),
    )
    a = reshape(permute_dims(a, [*rows, *left]), (math.prod(above), contracted))
    b = reshape(permute_dims(b, [*right, *columns]), (contracted, math.prod(beside)))
    return reshape(matmul(a, b), (*above, *beside), copy=True)._as_array()


@keeps_float64
def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """`x1` is conjugated."""
    a, b = (moveaxis(x, axis_of("vecdot", axis, x.ndim), -1) for x in map(to_array, (x1, x2)))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: vectors of {a.shape[-1]} and {b.shape[-1]} elements")
    common_shape("vecdot", a.shape, b.shape)
    dtype = result_type(a, b)
    wide = result_type(dtype, "float32") if dtype.kind in "fV" else dtype
    a = conj(a) if a.dtype.kind == "c" else a
    return astype(sum(astype(a, wide, copy=False) * b, -1, wide), dtype, copy=False)


@keeps_float64
def vdot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return vecdot(reshape(x1, -1), reshape(x2, -1))


@keeps_float64
def dot(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    a, b = to_array(x1), to_array(x2)
    if not a.ndim or not b.ndim:
        return a * b
    return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@keeps_float64
def inner(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    a, b = to_array(x1), to_array(x2)
    return scalar(tensordot(a, b, (-1, -1))) if a.ndim and b.ndim else a * b


@keeps_float64
def outer(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return reshape(x1, -1)[:, None] * reshape(x2, -1)


@keeps_float64
def trace(
    x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Array:
    return sum(diagonal(x, offset, axis1, axis2), -1, dtype)


@keeps_float64
def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    pair = promoted(to_array(x1), to_array(x2))
    left, right = (moveaxis(x, axis_of("cross", axis, x.ndim), -1) for x in pair)
    require_kind("cross", left.dtype, "iufc")
    if (lengths := (left.shape[-1], right.shape[-1])) != (3, 3):
        raise ShapeError(
            f"cross: it takes vectors of 3 elements, got {lengths[0]} and {lengths[1]}"
        )
    common_shape("cross", left.shape, right.shape)
    a, b = unstack(left, axis=-1), unstack(right, axis=-1)
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return stack(parts, axis)._in_order(None)


@keeps_float64
def kron(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    a, b = to_array(x1), to_array(x2)
    rank = max(a.ndim, b.ndim)
    outer, inner = ((1,) * (rank - x.ndim) + x.shape for x in (a, b))
    blocks = reshape(a, [n for size in outer for n in (size, 1)])
    within = reshape(b, [n for size in inner for n in (1, size)])
    shape = [m * n for m, n in zip(outer, inner, strict=True)]
    return reshape(blocks * within, shape, copy=True)
