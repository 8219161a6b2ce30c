"""Changes of the range of an image's values."""

from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT32, DType
from pumice.core.errors import ArgumentError, InputError
from pumice.graph.value import Value
from pumice.image.arguments import (
    by_channel,
    finite_numbers,
    numbers_of,
    real,
    result_dtype,
    scalar,
)
from pumice.image.images import (
    Axes,
    Layout,
    as_pixels,
    float_dtype,
    images,
    real_array,
    vectorized,
    white,
)
from pumice.ops.arithmetic import sqrt
from pumice.ops.complex.vjps import with_gradient_of

_PLASTIC = 1.324717957244746
_PROBES = (0.5 + np.outer([1 / _PLASTIC, 1 / _PLASTIC**2], np.arange(128))) % 1
"""Fractions of the height and the width that cover an image evenly, but follow no grid."""


def convert_dtype(x: ArrayLike, dtype: Any) -> Array:
    """White stays white: it is 1 in floats, and the greatest value in integers."""
    x = real_array("convert_dtype", x)
    target = result_dtype("convert_dtype", dtype, x.dtype)
    own = FLOAT32 if x.dtype == dtypes.BOOL else float_dtype("convert_dtype", x.dtype)
    return record(_convert_dtype, x, dtype=target, work=FLOAT64 if target == FLOAT64 else own)


def _convert_dtype(x: Value, *, dtype: DType, work: DType) -> Value:
    result = ops.convert(x, work)
    if not dtypes.is_float(x.dtype):
        result = result / white(x.dtype)
    return as_pixels(result if dtypes.is_float(dtype) else result * white(dtype), dtype)


def normalize(
    x: ArrayLike,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
    per_channel: bool = False,
    gain: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    clamp: bool = False,
    gamma: ArrayLike | None = None,
    dtype: Any = None,
    layout: Layout = "HWC",
) -> Array:
    """`(x - mean) / std`, then times `gain`, plus `bias`, clamped at 0, to the power of `gamma`.

    Without `mean` and `std`, each image, or with `per_channel` each of its channels, gives its
    own: its mean, and `sqrt(variance + epsilon)`. Given ones are in the units of `x`.
    """
    x, axes = images("normalize", x, layout)
    own = float_dtype("normalize", x.dtype)
    target = result_dtype("normalize", dtype, x.dtype if dtypes.is_float(x.dtype) else own)
    if not dtypes.is_float(target):
        raise ArgumentError(f"normalize: the result is of floats, not {target}")
    if (mean is None) != (std is None):
        raise ArgumentError("normalize: give both mean and std, or neither")
    work, shape = FLOAT64 if target == FLOAT64 else own, x.shape

    def parameter(what: str, given: ArrayLike | None) -> Array | None:
        if given is None:
            return None
        values = numbers_of("normalize", what, given, work)
        return by_channel("normalize", what, values, shape, axes)

    if std is None:
        small = scalar(real("normalize", "epsilon", epsilon, least=0), work)
        x = record(_standardized, x, small, axes=axes, apart=bool(per_channel), name="normalize")
    elif not isinstance(std, Array) and (finite_numbers("normalize", "std", std) <= 0).any():
        raise InputError(f"normalize: std must be positive, not {std}")
    else:
        statistics = parameter("mean", mean), parameter("std", std)
        x = record(_by_statistics, x, *statistics, axes=axes, name="normalize")
    steps = parameter("gain", gain), parameter("bias", bias), parameter("gamma", gamma)
    return record(_adjusted, x, *steps, clamp=bool(clamp), dtype=target, name="normalize")


def _by_statistics(x: Value, mean: Value, std: Value, *, axes: Axes) -> Value:
    return (ops.convert(vectorized(x, axes), mean.dtype) - mean) / std


def _standardized(x: Value, epsilon: Value, *, axes: Axes, apart: bool) -> Value:
    """Both moments come from one pass. Around a rough mean, their difference does not cancel."""
    x = ops.convert(x, epsilon.dtype)
    over = axes.space if apart else range(len(axes.batch(x.shape)), x.ndim)
    rough = ops.mean(_probed(x, axes), over)
    near = x - rough
    offset, squares = ops.mean(near, over), ops.mean(near * near, over)
    variance = squares - offset * offset
    factor = 1 / sqrt(with_gradient_of(ops.maximum(variance, 0), variance) + epsilon)
    # Only here: two sums over a reshaped image would not share their pass.
    return (vectorized(x, axes) - rough - offset) * factor


def _probed(x: Value, axes: Axes) -> Value:
    """An image of one row, of pixels from all over `x`."""
    indices = [
        ops.convert(ops.constant(fractions[None], FLOAT32) * size, INT32)
        for fractions, size in zip(_PROBES, axes.size(x.shape), strict=True)
    ]
    return ops.gather(x, indices, axes.height)


def _adjusted(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    gamma: Value | None,
    *,
    clamp: bool,
    dtype: DType,
) -> Value:
    x = x if gain is None else x * gain
    x = x if bias is None else x + bias
    x = ops.maximum(x, 0) if clamp else x
    return ops.cast(x if gamma is None else ops.power(x, gamma), dtype)
