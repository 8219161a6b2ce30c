"""Filters that smooth an image but keep its edges."""

import functools
import math
import operator

import numpy as np

from pumice import ops
from pumice.array.core.arguments import integer
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.formulas import isnan
from pumice.compiler.lower.recurrences import MOST_STEPS
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT64, INT32, INT64, UINT16
from pumice.core.errors import InputError, ShapeError
from pumice.graph.loops import repeat
from pumice.graph.value import Value
from pumice.image.arguments import Border, Pair, Window, border_of, odd_window, positive, scalar
from pumice.image.images import Axes, Layout, as_pixels, float_dtype, images
from pumice.image.neighborhoods import LONGEST_SQUARE, folded, framed, windows
from pumice.ops import borders, maximum, minimum
from pumice.ops.arithmetic import absolute, bitcast, equal
from pumice.ops.complex.vjps import with_gradient_of
from pumice.ops.indexing import unstack
from pumice.ops.vision.filters import blending_dtype

_WIDEST_BILATERAL = 127
_MOST_CHANNELS = 16  # each is a state of a loop
_NARROWEST = 1e-30  # a sigma, whose inverse is then finite in float32


def median_blur(
    x: ArrayLike, size: Window = 3, *, border: Border = "edge", layout: Layout = "HWC"
) -> Array:
    """The median of each window, channel by channel. It is NaN if the window holds one."""
    x, axes = images("median_blur", x, layout)
    float_dtype("median_blur", x.dtype)
    window, rule = odd_window("median_blur", size, LONGEST_SQUARE), border_of("median_blur", border)
    return record(_median_blur, x, axes=axes, window=window, border=rule)


def _median_blur(x: Value, *, axes: Axes, window: Pair, border: borders.Border | None) -> Value:
    wide = framed(x, axes, window, border)
    if window == (3, 3):
        return _median_of_nine(windows(wide, axes, window))
    if not dtypes.is_float(x.dtype):
        return _bisected(windows(wide, axes, window))
    keys, values = windows(_ordered(wide), axes, window), windows(wide, axes, window)
    found = ops.expand_dims(_bisected(keys), [-2, -1])

    def chosen(keys: Value, values: Value) -> Value:
        return ops.where(equal(keys, found) | isnan(values), values, -math.inf)

    return folded("maximum", chosen, keys, values)


def _median_of_nine(x: Value) -> Value:
    """Once the columns are sorted, the median is that of three candidates."""

    def middle(a: Value, b: Value, c: Value) -> Value:
        return maximum(minimum(a, b), minimum(maximum(a, b), c))

    columns = [unstack(column) for column in unstack(x)]
    lows, highs = ([functools.reduce(f, column) for column in columns] for f in (minimum, maximum))
    middles = middle(*(middle(*column) for column in columns))
    return middle(functools.reduce(maximum, lows), middles, functools.reduce(minimum, highs))


def _ordered(x: Value) -> Value:
    """Integers in the order of the floats `x`."""
    whole = INT64 if x.dtype == FLOAT64 else INT32
    bits = bitcast(ops.convert(x, dtypes.working(x.dtype)), whole)
    return ops.where(bits < 0, bits ^ dtypes.limits(whole)[1], bits)


def _bisected(keys: Value) -> Value:
    """The median of each window of integers, bit by bit: the greatest with at most half below."""
    dtype, half = keys.dtype, keys.shape[-2] * keys.shape[-1] // 2
    bits = dtypes.bits(dtype)

    def step(number: Value, states: list[Value]) -> tuple[list[Value], list[Value]]:
        (found,) = states
        # A signed integer's first bit wraps its least value round to 0.
        trial = found + ops.elementwise("shift_left", 1, ops.cast(bits - 1 - number, dtype))
        bound = ops.expand_dims(trial, [-2, -1])
        below = folded("add", lambda keys: ops.cast(keys < bound, UINT16), keys)
        return [ops.where(below <= half, trial, found)], []

    return repeat(bits, [ops.full(keys.shape[:-2], dtypes.limits(dtype)[0], dtype)], step)[0][0]


def bilateral_filter(
    x: ArrayLike,
    sigma_color: float,
    sigma_space: float,
    size: int | None = None,
    *,
    border: Border = "reflect",
    layout: Layout = "HWC",
) -> Array:
    """The mean over a disc of diameter `size`, weighted by Gaussians of distance and of colour.

    Colours differ by the sum of their channels' absolute differences, in the units of `x`. Without
    `size`, the disc's radius is 1.5 `sigma_space`.
    """
    name = "bilateral_filter"
    x, axes = images(name, x, layout)
    work, rule = float_dtype(name, x.dtype), border_of(name, border)
    sigmas = positive(name, "sigma_color", sigma_color), positive(name, "sigma_space", sigma_space)
    if axes.channels(x.shape) > _MOST_CHANNELS:
        raise ShapeError(
            f"{name}: images of shape {x.shape}, as {layout}, have over {_MOST_CHANNELS} channels"
        )
    if size is None:
        if 3 * sigmas[1] >= _WIDEST_BILATERAL:
            raise InputError(f"{name}: sigma_space {sigma_space} is too wide without a size")
        size = 2 * max(1, round(1.5 * sigmas[1])) + 1
    radius = odd_window(name, integer(name, size), _WIDEST_BILATERAL)[0] // 2
    rates = [scalar(1 / max(sigma, _NARROWEST), work) for sigma in sigmas]
    return record(_bilateral_filter, x, *rates, axes=axes, radius=radius, border=rule)


def _bilateral_filter(
    x: Value,
    by_color: Value,
    by_space: Value,
    *,
    axes: Axes,
    radius: int,
    border: borders.Border | None,
) -> Value:
    if x.is_empty:
        return x
    work, axis, side = blending_dtype(x.dtype), axes.channel, 2 * radius + 1
    wide = framed(x, axes, (side, side), border)
    count = int(axes.channels(x.shape))
    shape = tuple(1 if i == axis else size for i, size in enumerate(x.shape))
    places = tuple(ops.positions(size, i, x.ndim) for i, size in enumerate(shape))

    def planes(down: Value | int, across: Value | int) -> list[Value]:
        moved = axes.resized(places, (places[axes.height] + down, places[axes.width] + across))
        if axis is None:
            return [ops.convert(ops.gather(wide, moved), work)]
        indices = (
            [*moved[:axis], ops.constant(i, INT32), *moved[axis + 1 :]] for i in range(count)
        )
        return [ops.convert(ops.gather(wide, index), work) for index in indices]

    centre = planes(radius, radius)

    def step(taps: Value, number: Value, totals: list[Value]) -> tuple[list[Value], list[Value]]:
        down, across = (ops.gather(taps, [number, ops.constant(i, INT32)]) for i in (0, 1))
        near = planes(down + radius, across + radius)
        gaps = [a - b for a, b in zip(near, centre, strict=True)]
        color = functools.reduce(operator.add, map(absolute, gaps)) * by_color
        square = color * color
        if count == 1:  # then it has no corner at 0
            square = with_gradient_of(square, gaps[0] * gaps[0] * by_color * by_color)
        space = ops.convert(down * down + across * across, work) * by_space * by_space
        weight = ops.exp((square + space) * -0.5)
        terms = [weight, *(weight * plane for plane in near)]
        return [total + term for total, term in zip(totals, terms, strict=True)], []

    square = np.indices((side, side)).reshape(2, -1).T - radius
    disc = square[(square**2).sum(1) <= radius**2]
    totals = [ops.full(shape, 0, work)] * (1 + count)
    for start in range(0, len(disc), MOST_STEPS):
        taps = ops.constant(disc[start : start + MOST_STEPS], INT32)
        totals, _ = repeat(taps.shape[0], totals, functools.partial(step, taps))
    means = [as_pixels(total / totals[0], x.dtype) for total in totals[1:]]
    return means[0] if axis is None else ops.concat(means, axis)
