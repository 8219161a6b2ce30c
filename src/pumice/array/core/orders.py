"""The order in which NumPy would keep an array's axes in memory, from the slowest to the fastest.

Our data is always in row-major order. But NumPy's order decides whether `reshape` and `ravel` give
a view or a copy, and so what an assignment to their result changes.
"""

from typing import TypeAlias

import numpy as np

from pumice.array.lazy.sizes import by_shapes
from pumice.array.lazy.tape import Dims
from pumice.core.dtypes import NDArray

Order: TypeAlias = Dims | None
"""None is row-major."""


@by_shapes
def of_strides(shape: Dims, strides: Dims) -> Order:
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    moving = [axis for axis in order if shape[axis] > 1 and strides[axis]]
    return None if moving == sorted(moving) else tuple(order)


@by_shapes
def strides_of(shape: Dims, order: Order) -> Dims:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def shrunk(shape: Dims) -> Dims:
    """A shape of ints up to 2, which gives the same orders."""
    return tuple([2 if size >= 2 else 1 if size else 0 for size in shape])


def _miniature(shape: Dims, order: Order) -> NDArray:
    small = shrunk(shape)
    return np.ndarray(small, bool, np.zeros(small, bool), strides=strides_of(small, order))


@by_shapes
def of_elementwise(*operands: tuple[Dims, Order]) -> Order:
    """From the shape and the order of each operand."""
    small = [_miniature(*operand) for operand in operands]
    result = np.nditer([*small, None], ["zerosize_ok"]).operands[-1]
    return of_strides(result.shape, result.strides)


@by_shapes
def of_joined(axis: int, *operands: tuple[Dims, Order]) -> Order:
    result = np.concatenate([_miniature(*operand) for operand in operands], axis)
    return of_strides(result.shape, result.strides)


def of_reduced(shape: Dims, order: Order, axes: Dims, keepdims: bool) -> Order:
    if order is None or keepdims:
        return order
    kept, strides = [i for i in range(len(shape)) if i not in axes], strides_of(shape, order)
    return of_strides(tuple(shape[i] for i in kept), tuple(strides[i] for i in kept))
