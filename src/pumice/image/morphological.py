"""Erosion, dilation and the operations built on them. They ignore what lies outside an image."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, TypeAlias, get_args

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.checking import on_host
from pumice.array.functions.formulas import rounded
from pumice.core import dtypes
from pumice.core.dtypes import BOOL, NDArray
from pumice.core.errors import InputError, ShapeError
from pumice.graph.value import Value, identity
from pumice.image.arguments import Pair, Window, bounded, pair_of
from pumice.image.images import Axes, Layout, images
from pumice.image.neighborhoods import LONGEST_LINE, LONGEST_SQUARE, folded, framed, pooled, windows

Operation: TypeAlias = Literal["open", "close", "gradient", "top_hat", "black_hat"]
Shape: TypeAlias = Literal["rectangle", "ellipse", "cross"]

_MOST_ITERATIONS = 1000


def erode(
    x: ArrayLike, element: Window | ArrayLike = 3, *, iterations: int = 1, layout: Layout = "HWC"
) -> Array:
    """The least pixel under `element`: the size of a rectangle, or a matrix that marks a shape."""
    return _apply("erode", x, ["minimum"], element, iterations, layout)


def dilate(
    x: ArrayLike, element: Window | ArrayLike = 3, *, iterations: int = 1, layout: Layout = "HWC"
) -> Array:
    """As `erode`, with the greatest pixel."""
    return _apply("dilate", x, ["maximum"], element, iterations, layout)


def morphology(
    x: ArrayLike,
    operation: Operation,
    element: Window | ArrayLike = 3,
    *,
    iterations: int = 1,
    layout: Layout = "HWC",
) -> Array:
    """To "open" is to erode and then dilate, and to "close" is the reverse.

    The others are differences: dilated less eroded, `x` less opened, and closed less `x`.
    """
    one_of("morphology", "operation", operation, get_args(Operation))
    x, _ = images("morphology", x, layout)

    def after(*functions: str) -> Array:
        return _apply("morphology", x, functions, element, iterations, layout)

    match operation:
        case "open":
            return after("minimum", "maximum")
        case "close":
            return after("maximum", "minimum")
        case "gradient":
            pair = after("maximum"), after("minimum")
        case "top_hat":
            pair = x, after("minimum", "maximum")
        case "black_hat":
            pair = after("maximum", "minimum"), x
    return record(_excess, *pair, name="morphology")


def structuring_element(shape: Shape, size: Window) -> NDArray:
    """A NumPy matrix of bools, for `erode`, `dilate` and `morphology`."""
    one_of("structuring_element", "shape", shape, get_args(Shape))
    height, width = pair_of("structuring_element", "size", size, LONGEST_SQUARE)
    down, across = abs(np.arange(height) - height // 2)[:, None], abs(np.arange(width) - width // 2)
    reaches = {
        "rectangle": np.full(down.shape, width),
        "cross": np.where(down == 0, width, 0),
        "ellipse": np.rint(width // 2 * np.sqrt(1 - (down / max(height // 2, 1)) ** 2)),
    }
    return np.asarray(across <= reaches[shape])


def _apply(
    name: str,
    x: ArrayLike,
    functions: Sequence[str],
    element: Window | ArrayLike,
    iterations: int,
    layout: Layout,
) -> Array:
    x, axes = images(name, x, layout)
    iterations = bounded(name, "iterations", iterations, 0, _MOST_ITERATIONS)
    mask, window = _element(name, element)
    for function in functions:
        for _ in range(iterations):
            x = record(_extreme, x, mask, axes=axes, function=function, window=window, name=name)
    return x if iterations else xp.copy(x)


def _element(name: str, element: Window | ArrayLike) -> tuple[Array | None, Pair]:
    """A whole rectangle needs no mask."""
    marks = element if isinstance(element, Array) else on_host(name, element)
    if marks.ndim < 2:
        return None, pair_of(name, "the element's size", element, LONGEST_LINE)
    if marks.ndim > 2:
        raise ShapeError(f"{name}: the element is a size or a matrix, not of shape {marks.shape}")
    if not isinstance(marks, Array):
        if not marks.any():
            raise InputError(f"{name}: the element marks no pixel")
        if marks.all():
            return _element(name, marks.shape)
    window = pair_of(name, "the element's size", marks.shape, LONGEST_SQUARE)
    return xp.asarray(marks, BOOL), window


def _extreme(x: Value, mask: Value | None, *, axes: Axes, function: str, window: Pair) -> Value:
    nothing = identity(function, x.dtype)
    wide = framed(x, axes, window, None, nothing)
    if mask is None:
        return pooled(function, wide, axes, window)
    return folded(function, partial(ops.where, no=nothing), mask, windows(wide, axes, window))


def _excess(a: Value, b: Value) -> Value:
    """`a - b`. Integers saturate."""
    if a.dtype == BOOL:
        return a & ~b
    if dtypes.is_float(a.dtype):
        return rounded(a - b)
    least, most = dtypes.limits(a.dtype)
    return ops.clip(a, ops.maximum(b, 0) + least, ops.minimum(b, 0) + most) - b
