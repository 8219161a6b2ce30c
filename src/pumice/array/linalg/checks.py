"""Checks of the matrices that go into a function, and of whether it had a result for them."""

import math

from pumice import ops
from pumice.array.core.conversion import ArrayLike, astype, to_array
from pumice.array.core.dtypes import inexact
from pumice.array.core.ndarray import Array
from pumice.array.functions.checking import can_read, check_later
from pumice.core.errors import ArgumentError, LinAlgError
from pumice.core.sizes import Shape
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, by_parts
from pumice.ops.linalg.matrices import COLUMNS, ROWS, reshaped


def floats(name: str, x: ArrayLike) -> Array:
    x = to_array(x)
    if (dtype := inexact(x.dtype)).itemsize < 4:
        raise ArgumentError(f"{name} is not defined for {dtype}; convert it to float32")
    return astype(x, dtype, copy=False)


def require_matrices(name: str, x: Array, *, square: bool = False) -> Array:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        wanted = "square matrices" if square else "matrices"
        raise LinAlgError(f"{name}: an array of shape {x.shape} holds no {wanted}")
    return x


def matrices(name: str, x: ArrayLike, *, square: bool = False) -> Array:
    """As floats."""
    return require_matrices(name, floats(name, x), square=square)


def flagged(result: AnyValue, is_bad: Value, shape: Shape) -> tuple[AnyValue, Value]:
    """`result` as `shape`, NaN for each matrix with a bad element; and whether there is one."""
    failed = ops.reduce("maximum", is_bad, [ROWS, COLUMNS])
    result = by_parts(lambda part: ops.where(failed, math.nan, part), result)
    return reshaped(result, shape), ops.reduce("maximum", failed, range(3), keepdims=False)


def raise_if_failed(failed: Array, message: str, result: Array) -> Array:
    """A trace cannot read the flag, so there the error comes when `result` is computed."""
    if not can_read(failed):
        return check_later(failed, result, LinAlgError(message))
    if failed:
        raise LinAlgError(message)
    return result
