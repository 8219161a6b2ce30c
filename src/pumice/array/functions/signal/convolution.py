"""Convolution and correlation, as direct sums. Only the shorter length is compiled in."""

import math

from pumice import ops
from pumice.array.core.conversion import ArrayLike, promoted
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import reductions
from pumice.array.functions.creation import arange, asarray, copy
from pumice.array.functions.elementwise import conj, isnan
from pumice.array.functions.formulas import rounded
from pumice.array.functions.manipulation import atleast_1d
from pumice.array.functions.searching import where
from pumice.core.dtypes import BOOL, INT32
from pumice.core.errors import InputError, ShapeError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, Complex, as_dtype


def _sums(x: Value, taps: Value, padding: tuple[int, int]) -> Value:
    rows, count = x.shape[0], int(taps.shape[0])
    sliding = ops.Sliding((count,), (1,), (1,), (padding,))
    result = ops.conv(ops.expand_dims(x, [1]), ops.reshape(taps, (1, 1, count)), sliding)
    return ops.reshape(result, (rows, result.shape[-1]))


def _slide(x: AnyValue, taps: AnyValue, *, padding: tuple[int, int]) -> AnyValue:
    if isinstance(x, Value) and isinstance(taps, Value):
        work = INT32 if x.dtype == BOOL else x.dtype
        return rounded(as_dtype(_sums(ops.cast(x, work), ops.cast(taps, work), padding), x.dtype))
    assert isinstance(x, Complex) and isinstance(taps, Complex)
    a, b, c, d = (ops.broadcast_to(part, z.shape) for z in (x, taps) for part in z.parts)
    return Complex(
        _sums(a, c, padding) - _sums(b, d, padding), _sums(a, d, padding) + _sums(b, c, padding)
    )


def sliding_sums(name: str, rows: Array, taps: Array, before: int, after: int) -> Array:
    """`taps` times each window of the rows, which are padded with zeros. Both have one dtype."""
    return record(_slide, rows, taps, padding=(before, after), name=name)


def _correlated(name: str, signal: Array, taps: Array, mode: str) -> Array:
    reach = taps.size - 1
    paddings = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in paddings:
        raise InputError(f"{name}: the mode is 'full', 'same' or 'valid', not {mode!r}")
    before, after = paddings[mode]
    if not before or kind(taps.dtype) not in "fc":
        return copy(sliding_sums(name, signal[None], taps, before, after)[0])
    # A tap that is NaN would spoil the sums in which it meets only the padding.
    is_nan, places = isnan(taps), arange(taps.size, dtype=INT32)
    sums = sliding_sums(name, signal[None], where(is_nan, 0, taps), before, after)[0]
    first, last = (
        reductions.min(where(is_nan, places, reach + 1)),
        reductions.max(where(is_nan, places, -1)),
    )
    starts = arange(sums.size, dtype=INT32) - before
    is_spoilt = (last >= 0) & (starts + last >= 0) & (starts + first < signal.size)
    return where(
        is_spoilt, complex(math.nan, math.nan) if taps.dtype.kind == "c" else math.nan, sums
    )


def _vectors(name: str, a: Array, v: Array) -> list[Array]:
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ShapeError(f"{name}: shapes {a.shape} and {v.shape} must be vectors, and not empty")
    return promoted(a, v)


@keeps_float64
def convolve(a: ArrayLike, v: ArrayLike, mode: str = "full") -> Array:
    a, v = _vectors("convolve", atleast_1d(a), atleast_1d(v))
    signal, taps = (v, a) if v.size > a.size else (a, v)
    return _correlated("convolve", signal, taps[::-1], mode)


@keeps_float64
def correlate(a: ArrayLike, v: ArrayLike, mode: str = "valid") -> Array:
    """`v` is conjugated."""
    a, v = _vectors("correlate", asarray(a), asarray(v))
    v = conj(v) if v.dtype.kind == "c" else v
    if v.size > a.size:
        return copy(_correlated("correlate", v, a, mode)[::-1])
    return _correlated("correlate", a, v, mode)
