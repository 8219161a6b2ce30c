"""Scaling by powers of two, which rounds nothing and keeps products and squares in range."""

from collections.abc import Sequence

import numpy as np

from pumice.core.dtypes import INT32, DType
from pumice.graph.value import Value, elementwise
from pumice.ops.arithmetic import absolute, bitcast, clip, convert, maximum, sqrt
from pumice.ops.complex.tensor import AnyValue, Complex
from pumice.ops.reduction import reduce


def _layout(dtype: DType) -> tuple[DType, int, int]:
    """The integer of the same size, the bits of the fraction, and the bias of the exponent."""
    info = np.finfo(dtype)
    return np.dtype(f"int{info.bits}"), info.nmant, info.maxexp - 1


def largest_part(x: AnyValue) -> Value:
    return maximum(*map(absolute, x.parts)) if isinstance(x, Complex) else absolute(x)


def squared_length(x: AnyValue) -> Value:
    return x.real * x.real + x.imag * x.imag if isinstance(x, Complex) else x * x


def exponent_of(x: Value) -> Value:
    """`floor(log2(|x|))` as int32, kept to where that power of two and its inverse are normal."""
    whole, fraction, bias = _layout(x.dtype)
    field = convert(elementwise("shift_right", bitcast(x, whole), fraction), INT32)
    return clip((field & 2 * bias + 1) - bias, 1 - bias, bias - 1)


def power_of_two(exponent: Value, dtype: DType) -> Value:
    """For an exponent in the range of `exponent_of`."""
    whole, fraction, bias = _layout(dtype)
    return bitcast(elementwise("shift_left", convert(exponent + bias, whole), fraction), dtype)


def ldexp(x: Value, exponent: Value) -> Value:
    """`x * 2 ** exponent` for any exponent, where `x` is near 1, zero or not finite."""
    most = 2 * (_layout(x.dtype)[2] - 1)
    exponent = clip(exponent, -most, most)
    half = exponent / 2
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def euclidean_norm(x: AnyValue, axes: Sequence[int]) -> Value:
    """It overflows or underflows only if the result does. The axes stay, with a size of 1."""
    peak = reduce("maximum", largest_part(x), axes)
    exponent = exponent_of(peak)
    squares = squared_length(x * power_of_two(-exponent, peak.dtype))
    return sqrt(reduce("add", squares, axes)) * power_of_two(exponent, peak.dtype)
