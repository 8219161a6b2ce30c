"""Fourier transforms: the array API standard's extension, with NumPy's further functions.

Each length of a transform is compiled for itself. The other axes may have any size.
"""

import math
from collections.abc import Iterable
from typing import Any

from pumice import ops
from pumice.array.core.arguments import axes_of, axis_of, integer, integers, require_kind, size_of
from pumice.array.core.conversion import ArrayLike, astype, duplicate, to_array
from pumice.array.core.defaults import default_float, keeps_float64
from pumice.array.core.dtypes import COMPLEX64, checked, inexact, result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.creation import arange, zeros_like
from pumice.array.functions.manipulation import roll
from pumice.array.functions.searching import where
from pumice.core import dtypes
from pumice.core.dtypes import INT32, INT64
from pumice.core.errors import ArgumentError, AxisError, InputError, ShapeError
from pumice.graph.value import Value
from pumice.ops import fourier
from pumice.ops.complex.tensor import AnyValue, Complex, part_dtype
from pumice.ops.shaping import move_axis

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]


def _rows(x: Value, axis: int, last: int, length: int) -> Value:
    """With `axis` moved to `last`, and cropped or padded to `length`."""
    x = move_axis(x, axis, last)
    if x.shape[last] == length:
        return ops.reshape(x, (*x.shape[:last], length, *x.shape[last + 1 :]))
    return ops.pad(x, [(0, length - n if i == last else 0) for i, n in enumerate(x.shape)])


def _to_complex(x: AnyValue, *, axis: int, length: int, inverse: bool, divisor: float) -> Complex:
    last = x.ndim - 1
    pairs = x.pairs if isinstance(x, Complex) else fourier.as_pairs(x)
    result = fourier.fft(_rows(pairs, axis, last, length), inverse=inverse, divisor=divisor)
    return Complex.of(move_axis(result, last, axis))


def _to_half(x: Value, *, axis: int, length: int, inverse: bool, divisor: float) -> Complex:
    last = x.ndim - 1
    result = fourier.half_fft(_rows(x, axis, last, length), inverse=inverse, divisor=divisor)
    return Complex.of(move_axis(result, last, axis))


def _to_real(x: AnyValue, *, axis: int, length: int, inverse: bool, divisor: float) -> Value:
    last = x.ndim - 1
    pairs = x.pairs if isinstance(x, Complex) else fourier.as_pairs(x)
    half = _rows(pairs, axis, last, length // 2 + 1)
    return move_axis(fourier.real_fft(half, length, inverse=inverse, divisor=divisor), last, axis)


def _divisor(name: str, norm: str | None, length: int, inverse: bool) -> float:
    if norm not in (None, "backward", "ortho", "forward"):
        raise InputError(f"{name}: norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    return math.sqrt(length) if norm == "ortho" else 1 if inverse == (norm == "forward") else length


def _transform(name: str, build: Any, x: ArrayLike, n: Any, axis: Any, norm: str | None) -> Array:
    """Along one axis. It is an inverse one if `name` says so."""
    x, inverse = to_array(x), name.startswith("i")
    axis = axis_of(name, axis, x.ndim)
    require_kind(name, x.dtype, "biuf" if build is _to_half else "biufc")
    own = 2 * (x.shape[axis] - 1) if build is _to_real else x.shape[axis]
    if (length := own if n is None else integer(name, n)) < 1:
        raise ShapeError(f"{name}: a transform cannot have a length of {length}")
    divisor = _divisor(name, norm, length, inverse)
    x = astype(x, dtypes.working(inexact(x.dtype)), copy=False)
    if not x.size:
        dtype = part_dtype(x.dtype) if build is _to_real else result_type(x, COMPLEX64)
        count = length // 2 + 1 if build is _to_half else length
        return zeros_like(x, dtype, shape=(*x.shape[:axis], count, *x.shape[axis + 1 :]))
    result = record(build, x, axis=axis, length=length, inverse=inverse, divisor=divisor, name=name)
    return result._in_order(x._order)


def _transforms(name: str, build: Any, x: ArrayLike, s: Any, axes: Any, norm: str | None) -> Array:
    """`build` is for the last of `axes`. The others are complex transforms."""
    x = to_array(x)
    if s is not None and not isinstance(s, Iterable):
        raise ArgumentError(f"{name}: `s` holds a length for each axis, got {s!r}")
    lengths = None if s is None else list(s)
    if axes is None:
        axes = range(x.ndim) if lengths is None else range(-len(lengths), 0)
    axes = [axis_of(name, axis, x.ndim) for axis in integers(name, axes)]
    lengths = [None] * len(axes) if lengths is None else lengths
    if len(lengths) != len(axes):
        raise ShapeError(f"{name}: {len(lengths)} lengths do not match {len(axes)} axes")
    if not axes:
        if build is not _to_complex:
            raise AxisError(f"{name}: it needs at least one axis")
        _divisor(name, norm, 1, inverse=False)
        return duplicate(x)
    steps = [
        (_to_complex, x.shape[axis] if n == -1 else n, axis)
        for n, axis in zip(lengths, axes, strict=True)
    ]
    steps[-1] = (build, *steps[-1][1:])
    for kind, n, axis in steps if build is _to_real else reversed(steps):
        x = _transform(name, kind, x, n, axis, norm)
    return x


def fft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = "backward") -> Array:
    return _transform("fft", _to_complex, a, n, axis, norm)


def ifft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    return _transform("ifft", _to_complex, a, n, axis, norm)


def rfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The first `n // 2 + 1` frequencies of a real signal."""
    return _transform("rfft", _to_half, a, n, axis, norm)


def irfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """`n` is the length of the result: `2 * (a.shape[axis] - 1)` unless given."""
    return _transform("irfft", _to_real, a, n, axis, norm)


def hfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The real spectrum of a Hermitian signal, from its first half. `n` is as for `irfft`."""
    return _transform("hfft", _to_real, a, n, axis, norm)


def ihfft(
    a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    return _transform("ihfft", _to_half, a, n, axis, norm)


def fftn(a: ArrayLike, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    return _transforms("fftn", _to_complex, a, s, axes, norm)


def ifftn(a: ArrayLike, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    return _transforms("ifftn", _to_complex, a, s, axes, norm)


def rfftn(a: ArrayLike, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    return _transforms("rfftn", _to_half, a, s, axes, norm)


def irfftn(a: ArrayLike, s: Any = None, axes: Any = None, norm: str | None = "backward") -> Array:
    return _transforms("irfftn", _to_real, a, s, axes, norm)


def fft2(a: ArrayLike, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward") -> Array:
    return _transforms("fft2", _to_complex, a, s, axes, norm)


def ifft2(
    a: ArrayLike, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward"
) -> Array:
    return _transforms("ifft2", _to_complex, a, s, axes, norm)


def rfft2(
    a: ArrayLike, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward"
) -> Array:
    return _transforms("rfft2", _to_half, a, s, axes, norm)


def irfft2(
    a: ArrayLike, s: Any = None, axes: Any = (-2, -1), norm: str | None = "backward"
) -> Array:
    return _transforms("irfft2", _to_real, a, s, axes, norm)


@keeps_float64
def _frequencies(name: str, n: Any, d: Any, dtype: Any, device: Any, *, half: bool) -> Array:
    n, dtype = size_of(name, n), default_float() if dtype is None else checked(dtype)
    require_kind(name, dtype, "f")
    if n < 1:
        raise ShapeError(f"{name}: a transform cannot have a length of {n}")
    cycles = arange(n // 2 + 1 if half else n, dtype=INT32 if n < 2**31 else INT64, device=device)
    cycles = cycles if half else where(cycles < (n + 1) // 2, cycles, cycles - n)
    return astype(astype(cycles, dtypes.working(dtype)) / (n * d), dtype, copy=False)


def fftfreq(n: int, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Array:
    """In cycles for each unit of `d`, the spacing of the samples."""
    return _frequencies("fftfreq", n, d, dtype, device, half=False)


def rfftfreq(n: int, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Array:
    return _frequencies("rfftfreq", n, d, dtype, device, half=True)


def _shifted(name: str, x: ArrayLike, axes: Any, direction: int) -> Array:
    x = to_array(x)
    axes = axes_of(name, axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


def fftshift(x: ArrayLike, axes: Any = None) -> Array:
    """Moves the zero frequency to the centre."""
    return _shifted("fftshift", x, axes, 1)


def ifftshift(x: ArrayLike, axes: Any = None) -> Array:
    return _shifted("ifftshift", x, axes, -1)
