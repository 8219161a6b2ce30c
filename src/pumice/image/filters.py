"""Linear filters. Integer images are filtered in float32, and rounded once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import integer
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, FLOAT64, DType, NDArray
from pumice.core.errors import InputError, ShapeError
from pumice.graph.value import Value
from pumice.image.arguments import (
    Border,
    Pair,
    Window,
    border_of,
    numbers_of,
    odd_window,
    pair_of,
    positive_pair,
    result_dtype,
    scalar,
)
from pumice.image.images import Axes, Layout, as_pixels, float_dtype, images
from pumice.image.neighborhoods import LONGEST_LINE, LONGEST_SQUARE, framed, pooled
from pumice.ops import borders
from pumice.ops.vision.filters import blending_dtype

_LONGEST_DERIVATIVE = 31
_NARROWEST = 0.01  # a Gaussian as narrow as this is one tap, in every float type


def filter2d(
    x: ArrayLike,
    kernel: ArrayLike,
    *,
    border: Border = "reflect",
    dtype: Any = None,
    layout: Layout = "HWC",
) -> Array:
    """Correlates each channel with the matrix `kernel`, whose middle lies on the pixel."""
    x, axes = images("filter2d", x, layout)
    target = result_dtype("filter2d", dtype, x.dtype)
    weights = numbers_of("filter2d", "the kernel", kernel, _work("filter2d", x, target))
    longest = LONGEST_LINE if 1 in weights.shape else LONGEST_SQUARE
    if weights.ndim != 2 or not all(1 <= side <= longest for side in weights.shape):
        raise ShapeError(
            f"filter2d: the kernel is a matrix with sides from 1 to {LONGEST_SQUARE}, or a row or "
            f"column of up to {LONGEST_LINE}, not of shape {weights.shape}"
        )
    return _correlate("filter2d", x, axes, [weights], border, target)


def gaussian_blur(
    x: ArrayLike,
    sigma: float | Sequence[float],
    size: Window | None = None,
    *,
    border: Border = "reflect",
    layout: Layout = "HWC",
) -> Array:
    """Without `size`, the window reaches 3 `sigma` to each side for integers, and 4 for floats."""
    x, axes = images("gaussian_blur", x, layout)
    sigmas = positive_pair("gaussian_blur", "sigma", sigma)
    if size is None:
        span = 8 if dtypes.is_float(x.dtype) else 6
        if any(span * one + 1 > LONGEST_LINE for one in sigmas):
            raise InputError(f"gaussian_blur: sigma {sigma} needs a window of over {LONGEST_LINE}")
        size = [round(span * one + 1) | 1 for one in sigmas]
    window = odd_window("gaussian_blur", size, LONGEST_LINE)
    return blurred("gaussian_blur", x, axes, sigmas, window, border)


def blurred(
    name: str, x: Array, axes: Axes, sigmas: Sequence[float], window: Pair, border: Border
) -> Array:
    work, shapes = float_dtype(name, x.dtype), ((window[0], 1), (1, window[1]))
    bells = [
        record(_bell, scalar(1 / max(sigma, _NARROWEST), work), shape=shape, name=name)
        for sigma, shape in zip(sigmas, shapes, strict=True)
    ]
    return _correlate(name, x, axes, bells, border, x.dtype)


def _bell(rate: Value, *, shape: Pair) -> Value:
    length = max(shape)
    distance = ops.constant(np.arange(length) - length // 2, rate.dtype) * rate
    weights = ops.exp(distance * distance * -0.5)
    return ops.reshape(weights / ops.reduce("add", weights, [0]), shape)


def box_blur(
    x: ArrayLike, size: Window, *, border: Border = "reflect", layout: Layout = "HWC"
) -> Array:
    """The mean of each window."""
    x, axes = images("box_blur", x, layout)
    return averaged("box_blur", x, axes, pair_of("box_blur", "size", size, LONGEST_LINE), border)


def averaged(name: str, x: Array, axes: Axes, window: Pair, border: Border) -> Array:
    float_dtype(name, x.dtype)
    return record(_averaged, x, axes=axes, window=window, border=border_of(name, border), name=name)


def _averaged(x: Value, *, axes: Axes, window: Pair, border: borders.Border | None) -> Value:
    wide = ops.convert(framed(x, axes, window, border), blending_dtype(x.dtype))
    return as_pixels(pooled("add", wide, axes, window) / sizes.product(window), x.dtype)


def sobel(
    x: ArrayLike,
    *,
    dx: int = 0,
    dy: int = 0,
    size: int = 3,
    border: Border = "reflect",
    dtype: Any = None,
    layout: Layout = "HWC",
) -> Array:
    """The derivative of order `dx` across and `dy` down, unscaled. Integers give float32."""
    x, axes = images("sobel", x, layout)
    size, orders = _derivative_size("sobel", size), (integer("sobel", dy), integer("sobel", dx))
    if min(orders) < 0 or not 0 < max(orders) < max(size, 3):
        raise InputError(
            f"sobel: dx and dy are from 0 to {max(size, 3) - 1} and not both 0, not {dx} and {dy}"
        )
    down, across = (_difference(order, max(size, 3) if order else size) for order in orders)
    return _derive("sobel", x, axes, [down[:, None], across[None]], border, dtype)


def laplacian(
    x: ArrayLike,
    size: int = 1,
    *,
    border: Border = "reflect",
    dtype: Any = None,
    layout: Layout = "HWC",
) -> Array:
    """The sum of `sobel`'s two second derivatives. A size of 1 takes the four nearest pixels."""
    x, axes = images("laplacian", x, layout)
    size = _derivative_size("laplacian", size)
    smooth = np.pad(_difference(0, size), int(size == 1))
    down = np.outer(_difference(2, len(smooth)), smooth)
    return _derive("laplacian", x, axes, [down + down.T], border, dtype)


def _derivative_size(name: str, size: int) -> int:
    return odd_window(name, integer(name, size), _LONGEST_DERIVATIVE)[0]


def _difference(order: int, length: int) -> NDArray:
    """The finite difference, smoothed by binomial weights to `length`."""
    taps: NDArray = np.ones(1)
    for step in range(length - 1):
        taps = np.convolve(taps, [-1 if step < order else 1, 1])
    return taps


def _derive(
    name: str, x: Array, axes: Axes, kernels: Sequence[NDArray], border: Border, dtype: Any
) -> Array:
    target = result_dtype(name, dtype, x.dtype if dtypes.is_float(x.dtype) else FLOAT32)
    weights = [xp.asarray(kernel, _work(name, x, target)) for kernel in kernels]
    return _correlate(name, x, axes, weights, border, target)


def _work(name: str, x: Array, target: DType) -> DType:
    return FLOAT64 if FLOAT64 in (float_dtype(name, x.dtype), target) else FLOAT32


def _correlate(
    name: str, x: Array, axes: Axes, kernels: Sequence[Array], border: Border, dtype: DType
) -> Array:
    rule = border_of(name, border)
    return record(_correlated, x, kernels, axes=axes, border=rule, dtype=dtype, name=name)


def _correlated(
    x: Value, kernels: Sequence[Value], *, axes: Axes, border: borders.Border | None, dtype: DType
) -> Value:
    """With each of `kernels` in turn. Their shapes are compiled in."""
    shapes = [(int(kernel.shape[0]), int(kernel.shape[1])) for kernel in kernels]
    height, width = (1 + sum(side - 1 for side in sides) for sides in zip(*shapes, strict=True))
    wide = ops.convert(framed(x, axes, (height, width), border), kernels[0].dtype)
    # Interleaved channels are a third axis of space, along which the window is 1 long.
    wide = ops.reshape(wide, (sizes.product(x.shape[: axes.height]), 1, *wide.shape[axes.height :]))
    rank = wide.ndim - 2
    for kernel, shape in zip(kernels, shapes, strict=True):
        extents, ones = (*shape, 1)[:rank], (1,) * rank
        sliding = ops.Sliding(extents, ones, ones, ((0, 0),) * rank)
        wide = ops.conv(wide, ops.reshape(kernel, (1, 1, *extents)), sliding)
    return as_pixels(ops.reshape(wide, x.shape), dtype)
