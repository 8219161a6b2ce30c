"""Fourier transforms. A complex tensor has a last axis of two: real part, imaginary part."""

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant, permute, reshape
from pumice.ops.arithmetic import convert, where
from pumice.ops.linalg.matmul import matmul, transpose
from pumice.ops.shaping import concat, pad, slice_axis

_SHORT_FRAME = 64


def conjugate(x: Value) -> Value:
    return x * constant([1, -1], x.dtype)


def as_pairs(x: Value) -> Value:
    """A real tensor as a complex one."""
    return pad(reshape(x, (*x.shape, 1)), [*[(0, 0)] * x.ndim, (0, 1)])


def fft(x: Value, *, inverse: bool = False, divisor: float | None = None) -> Value:
    """Along the last axis but one. Each length is compiled for itself.

    The result is divided by `divisor`: unless given, by the length for an inverse.
    """
    if x.ndim < 2 or x.shape[-1] != 2:
        raise ShapeError(f"a tensor of shape {describe(x.shape)} does not hold complex numbers")
    length = int(x.shape[-2])
    if length < 2:
        return x
    # All of this is done to the input: it fuses into the kernel's loads, but not into its stores.
    x = reshape(x, (*x.shape[:-2], length, 2))
    x = _mirrored(x, length) if inverse else x
    divisor = divisor or (length if inverse else 1)
    return apply(p.Fourier(), x if divisor == 1 else x / divisor)


def _mirrored(x: Value, count: int) -> Value:
    """The elements 0, -1, -2 and so on, `count` of them, where indices wrap around."""
    axis, length = x.ndim - 2, x.shape[-2]
    return concat(
        [slice_axis(x, axis, 0, 1), slice_axis(x, axis, length - 1, length - count, -1)], axis
    )


def _roots(length: int) -> NDArray:
    """The first half circle of the roots of unity, clockwise, with both ends exact."""
    return np.append(np.exp(-2j * np.pi * np.arange(length // 2) / length), -1)


def times(x: Value, factors: NDArray, *, conjugated: bool = False) -> Value:
    """`x` or its conjugate, times a factor for each element, without taking the pairs apart."""
    turned = (-1j if conjugated else 1j) * factors
    a, b = (constant(np.stack([z.real, z.imag], -1).astype(x.dtype)) for z in (factors, turned))
    return slice_axis(x, x.ndim - 1, 0, 1) * a + slice_axis(x, x.ndim - 1, 1, 2) * b


def half_fft(x: Value, *, inverse: bool, divisor: float) -> Value:
    """The first `length // 2 + 1` elements of the transform of real rows.

    An even length takes a transform of half that length, of the neighbours as pairs.
    """
    length, axis = int(x.shape[-1]), x.ndim - 1
    half = length // 2
    if length % 2:
        return slice_axis(fft(as_pairs(x), inverse=inverse, divisor=divisor), axis, 0, half + 1)
    z = fft(reshape(x, (*x.shape[:-1], half, 2)))
    ahead, turns = concat([z, slice_axis(z, axis, 0, 1)], axis), 1j * _roots(length)
    result = times(ahead, (1 - turns) / (2 * divisor))
    result += times(_mirrored(z, half + 1), (1 + turns) / (2 * divisor), conjugated=True)
    return conjugate(result) if inverse else result


def _zero_parts(length: int, count: int) -> Value:
    """Which parts of its first `count` elements are 0 in the transform of any real row."""
    is_zero = np.zeros((count, 2), bool)
    is_zero[[0, 0 if length % 2 else length // 2], 1] = True
    return constant(is_zero)


def real_fft(x: Value, length: int, *, inverse: bool, divisor: float) -> Value:
    """The real transform of Hermitian rows of `length`, from their first `length // 2 + 1`.

    The imaginary parts that the symmetry makes zero are ignored.
    """
    half, axis = length // 2, x.ndim - 2
    x = where(_zero_parts(length, half + 1), 0, conjugate(x) if inverse else x)
    behind = slice_axis(x, axis, half, 0, -1)
    if length % 2:
        result = fft(concat([x, conjugate(behind)], axis), divisor=divisor)
        return reshape(slice_axis(result, axis + 1, 0, 1), result.shape[:-1])
    turns = 1j * _roots(length)[:half]
    z = times(slice_axis(x, axis, 0, half), (1 + turns) / divisor)
    z += times(behind, (1 - turns) / divisor, conjugated=True)
    return reshape(fft(z), (*x.shape[:-2], length))


def dft(x: Value, axis: int, length: Size, *, inverse: bool, onesided: bool) -> Value:
    """Of a complex `x`, or a real one with a last axis of one, cut or padded to `length`.

    With `onesided`, a spectrum is only its first `length // 2 + 1` elements, and the result of the
    inverse is real.
    """
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ShapeError(f"{describe(x.shape)} holds neither real nor complex numbers")
    if length < 1:
        raise ShapeError(f"a transform cannot have a length of {int(length)}")
    inner, half = x.ndim - 2, length // 2 + 1
    swap = [{axis: inner, inner: axis}.get(other, other) for other in range(x.ndim)]
    rows = permute(convert(x, dtypes.working(x.dtype)), swap)
    if inverse and onesided:
        rows = _fit(rows, half)
        rows = concat([rows, conjugate(slice_axis(rows, inner, length - half, 0, -1))], inner)
    rows = fft(_fit(rows, length), inverse=inverse)
    if onesided:
        rows = slice_axis(rows, inner + 1, 0, 1) if inverse else slice_axis(rows, inner, 0, half)
    if x.shape[-1] == 1 and rows.shape[-1] == 2:  # rounding noise would pick the sign of a phase
        rows = where(_zero_parts(int(length), int(rows.shape[-2])), 0, rows)
    return permute(convert(rows, x.dtype), swap)


def _fit(x: Value, length: Size) -> Value:
    return pad(x, [*[(0, 0)] * (x.ndim - 2), (0, length - x.shape[-2]), (0, 2 - x.shape[-1])])


def stft(signal: Value, length: int, hop: int, window: Value | None, *, onesided: bool) -> Value:
    """From [batch, samples, 1 or 2] to [batch, frames, frequencies, 2]."""
    if signal.ndim != 3 or not (0 < length < 2**31 and 0 < hop < 2**31):
        raise ShapeError(f"cannot cut {describe(signal.shape)} into frames of {length} every {hop}")
    frames = transpose(apply(p.Window((1,), (length,), (hop,), (1,)), signal))
    if window is not None and window.shape != (length,):
        raise ShapeError(f"a window of {describe(window.shape)} does not fit frames of {length}")
    weights = constant(1, signal.dtype) if window is None else reshape(window, (length, 1))
    if length <= _SHORT_FRAME and signal.shape[2] == 1 and signal.dtype != dtypes.FLOAT64:
        return _by_matmul(frames, weights, length // 2 + 1 if onesided else length)
    return dft(frames * weights, 2, length, inverse=False, onesided=onesided)


def _by_matmul(frames: Value, weights: Value, count: int) -> Value:
    """Butterflies cancel a flat frame to exactly 0 + 0i, of which a vocoder takes 0 / 0.

    Such models count on rounding noise, which a matmul with the window in its matrix leaves.
    """
    batch, length, dtype = frames.shape[:2], int(frames.shape[2]), dtypes.working(frames.dtype)
    turns = np.outer(np.arange(length), np.arange(count)) % length / length
    roots = constant(np.exp(-2j * np.pi * turns).view(np.float64).astype(dtype))
    rows = reshape(convert(frames, dtype), (*batch, length))
    spectra = matmul(rows, roots * convert(weights, dtype))
    return convert(reshape(spectra, (*batch, count, 2)), frames.dtype)
