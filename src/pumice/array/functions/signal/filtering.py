"""Recursive filters, as SciPy's, but parallel along time.

Blocks of samples are matmuls, and a scan of logarithmic depth finds the state at which each
block starts.
"""

import math
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.arguments import axis_of
from pumice.array.core.conversion import ArrayLike, astype
from pumice.array.core.defaults import keeps_float64, narrowed
from pumice.array.core.dtypes import checked, inexact, result_type
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import reductions
from pumice.array.functions.checking import on_host
from pumice.array.functions.creation import arange, asarray, zeros_like
from pumice.array.functions.elementwise import isfinite
from pumice.array.functions.manipulation import broadcast_to, moveaxis, reshape, stack
from pumice.array.functions.padding import pad
from pumice.array.functions.searching import where
from pumice.array.functions.signal.convolution import sliding_sums
from pumice.array.functions.signal.state_space import blocks_of
from pumice.array.lazy.tape import Dims
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT64, DType, NDArray
from pumice.core.errors import InputError, ShapeError, UnsupportedError
from pumice.graph.loops import repeat
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, Complex, by_parts

_MOST_ORDER = 256  # the host's work grows with its cube
_MOST_JOINED = 64  # zeros; a longer numerator is a convolution of its own


def _parts(x: AnyValue) -> list[Value]:
    return [ops.broadcast_to(part, x.shape) for part in x.parts] if isinstance(x, Complex) else [x]


def _joined(parts: list[Value]) -> Any:
    return Complex(*parts) if len(parts) == 2 else parts[0]


def _times(x: AnyValue, matrix: AnyValue) -> Any:
    products = [ops.matmul(a, b) for a in _parts(x) for b in _parts(matrix)]
    if len(products) == 1:
        return products[0]
    return Complex(products[0] - products[3], products[1] + products[2])


def _scan(gains: AnyValue, powers: AnyValue) -> AnyValue:
    """Each step joins a run of blocks with the one before it, and so doubles its length."""
    count = gains.shape[1]

    def step(number: Value, parts: list[Value]) -> tuple[list[Value], list[Value]]:
        earlier = ops.arange(count) - ops.elementwise("shift_left", 1, number)
        has_earlier = ops.reshape(earlier >= 0, (count, 1))
        moved = [
            ops.where(has_earlier, ops.gather(x, [ops.maximum(earlier, 0)], 1), 0) for x in parts
        ]
        power = by_parts(lambda part: ops.gather(part, [number]), powers)
        return _parts(_joined(parts) + _times(_joined(moved), power)), []

    return _joined(repeat(powers.shape[0], _parts(gains), step)[0])  # type: ignore[no-any-return]


def _in_blocks(
    x: AnyValue,
    first: AnyValue,
    response: AnyValue,
    release: AnyValue,
    intake: AnyValue,
    powers: AnyValue,
    *,
    block: int,
) -> AnyValue:
    """`x` is [rows, samples], and `first` is [rows, 1, state]."""
    rows, length = x.shape
    count = length // block + 2  # never 1, and never without padding: either would be compiled in

    def cut(part: Value) -> Value:
        padded = ops.pad(part, [(0, 0), (0, 2 * block - length % block)])
        return ops.reshape(padded, (rows, count, block))

    def delayed(start: Value, gains: Value) -> Value:
        return ops.slice_axis(ops.concat([start, gains], 1), 1, 0, count)

    def whole(part: Value) -> Value:
        return ops.slice_axis(ops.reshape(part, (rows, count * block)), 1, 0, length)

    x = by_parts(cut, x)
    states = _scan(by_parts(delayed, first, _times(x, intake)), powers)
    return by_parts(whole, _times(x, response) + _times(states, release))  # type: ignore[no-any-return]


def _like(x: Array, matrix: NDArray) -> Array:
    """An unstable filter's numbers stay finite, so that silence gives zeros."""
    with np.errstate(over="ignore"):
        return asarray(np.nan_to_num(matrix.astype(x.dtype)))


def _recursive(name: str, b: NDArray, a: NDArray, x: Array, delays: Array | None) -> Array:
    with np.errstate(all="ignore"):
        blocks = blocks_of(tuple(b.tolist()), tuple(a.tolist()))
        block = len(blocks.response)
        powers = blocks.powers(max((x.shape[1] // block).bit_length(), 2))
    if delays is None:
        first = zeros_like(x, shape=(x.shape[0], len(a) - 1))
    else:
        first = delays @ _like(x, blocks.from_delays)
    # A block's matmul would carry a NaN back in time, through the zeros of its matrix.
    is_finite, times = isfinite(x), arange(x.shape[1], dtype=dtypes.INT32)
    spoilt = reductions.min(where(is_finite, x.shape[1], times), 1, keepdims=True)
    matrices = (_like(x, m) for m in (blocks.response, blocks.release, blocks.intake, powers))
    y = record(
        _in_blocks, where(is_finite, x, 0), first[:, None], *matrices, block=block, name=name
    )
    lost = complex(math.nan, math.nan) if x.dtype.kind == "c" else math.nan
    return where(times < spoilt, y, where(times == spoilt, x * _like(x, b[0]), lost))


def _overhang(name: str, taps: NDArray, x: Array) -> Array:
    """What the convolution with `taps` has beyond the end of `x`."""
    order = len(taps) - 1
    return sliding_sums(name, _last(x, order), _like(x, taps[:0:-1]), 0, order - 1)


def _last(x: Array, count: int) -> Array:
    return pad(x[:, -count:], ((0, 0), (max(count - x.shape[1], 0), 0)))


def _widened(x: Array, length: int) -> Array:
    return pad(x, ((0, 0), (0, length - x.shape[1])))


def _filtered(
    name: str, b: NDArray, a: NDArray, x: Array, delays: Array | None
) -> tuple[Array, Any]:
    """Of rows, with `a[0] == 1`. With `delays`, also those at the end."""
    length, order = x.shape[1], max(len(a), len(b)) - 1
    if not x.size:
        return x, delays
    if len(a) == 1 or len(b) > max(len(a), _MOST_JOINED):
        y = sliding_sums(name, x, _like(x, b[::-1]), len(b) - 1, 0)
        y = y if delays is None else y + _widened(delays[:, :length], length)
        if len(a) > 1:
            y = _recursive(name, np.eye(1, len(a), dtype=a.dtype)[0], a, y, None)
    else:
        b, a = (np.pad(taps, (0, order + 1 - len(taps))) for taps in (b, a))
        y = _recursive(name, b, a, x, delays)
    if delays is None or not order:
        return y, delays
    final = _overhang(name, b, x)
    if length < order:
        final = _widened(delays[:, length:], order) + final
    return y, final - _widened(_overhang(name, a, y), order) if len(a) > 1 else final


def _coefficients(name: str, given: Any) -> tuple[NDArray, DType]:
    """In double precision, and the dtype that they had."""
    numbers = on_host(name, given, "biufc")
    wide = numbers.astype(result_type(numbers, FLOAT64))
    if not np.isfinite(wide).all():
        raise InputError(f"{name}: the coefficients must be finite")
    return wide, narrowed(numbers.dtype, given)


class _Signals:
    """Arrays as rows along one axis, in the dtype of the arithmetic, and back."""

    def __init__(self, name: str, x: Array, axis: int, zi: Array | None, *others: DType) -> None:
        self.axis = axis_of(name, axis, x.ndim)
        self._dtype = inexact(result_type(x, *others, *([] if zi is None else [zi])))
        self._others = (*x.shape[: self.axis], *x.shape[self.axis + 1 :])

    def shape(self, length: int) -> Dims:
        return (*self._others[: self.axis], length, *self._others[self.axis :])

    def to_rows(self, x: Array) -> Array:
        shape = math.prod(self._others), x.shape[self.axis]
        return astype(reshape(moveaxis(x, self.axis, -1), shape), dtypes.working(self._dtype))

    def from_rows(self, rows: Array) -> Array:
        x = reshape(rows, (*self._others, rows.shape[1]))
        return astype(moveaxis(x, -1, self.axis), self._dtype)


@keeps_float64
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: Any = None) -> Any:
    """As `scipy.signal.lfilter`: the output, and with `zi` also the state at the end.

    The coefficients are read on the host. Their dtype counts for that of the result.
    """
    (b, b_dtype), (a, a_dtype) = _coefficients("lfilter", b), _coefficients("lfilter", a)
    if b.ndim > 1 or a.ndim > 1 or not b.size or not a.size:
        raise ShapeError(f"lfilter: b {b.shape} and a {a.shape} must be vectors, and not empty")
    b, a = np.atleast_1d(b, a)
    if a[0] == 0:
        raise InputError("lfilter: a[0] cannot be 0")
    if len(a) - 1 > _MOST_ORDER:
        raise UnsupportedError(
            f"lfilter: the order of a is at most {_MOST_ORDER}, not {len(a) - 1}"
        )
    x, zi = asarray(x), None if zi is None else asarray(zi)
    signals = _Signals("lfilter", x, axis, zi, a_dtype, b_dtype)
    if zi is not None:
        shape = signals.shape(max(len(a), len(b)) - 1)
        if zi.ndim != x.ndim or any(n not in (1, m) for n, m in zip(zi.shape, shape, strict=True)):
            raise ShapeError(f"lfilter: zi must have shape {shape}, not {zi.shape}")
        zi = signals.to_rows(broadcast_to(zi, shape))
    b, a = (taps.astype(np.result_type(a, b)) / a[0] for taps in (b, a))
    y, final = _filtered("lfilter", b, a, signals.to_rows(x), zi)
    return signals.from_rows(y) if zi is None else (signals.from_rows(y), signals.from_rows(final))


@keeps_float64
def sosfilt(
    sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: Any = None, *, dtype: Any = None
) -> Any:
    """As `scipy.signal.sosfilt`: the output, and with `zi` also the state at the end.

    The coefficients are read on the host. Their dtype counts for that of the result, or `dtype` in
    its place: they are not rounded to that, which would change a filter with a low corner.
    """
    sections, own = _coefficients("sosfilt", sos)
    dtype = own if dtype is None or own.kind == "c" else checked(dtype)
    sections = np.atleast_2d(sections)
    if sections.shape[1:] != (6,) or not sections.size:
        raise ShapeError(f"sosfilt: sos must have shape (sections, 6), not {sections.shape}")
    if (sections[:, 3] != 1).any():
        raise InputError("sosfilt: sos[:, 3] must be all ones")
    x, zi = asarray(x), None if zi is None else asarray(zi)
    signals = _Signals("sosfilt", x, axis, zi, dtype)
    if zi is not None and zi.shape != (shape := (len(sections), *signals.shape(2))):
        raise ShapeError(f"sosfilt: zi must have shape {shape}, not {zi.shape}")
    y, finals = signals.to_rows(x), []
    for i, section in enumerate(sections):
        delays = None if zi is None else signals.to_rows(zi[i])
        y, final = _filtered("sosfilt", section[:3], section[3:], y, delays)
        finals.append(final)
    y = signals.from_rows(y)
    return y if zi is None else (y, stack([signals.from_rows(final) for final in finals]))
