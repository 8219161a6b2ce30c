"""Packs floats into GGUF's block formats, on the host.

A run is the 16 or 32 neighbours that share a scale. Each run tries a few scales, refits each by
least squares to the codes that it gives, and keeps the best. The codes are rounded again once
the scale is as coarse as the format stores it.

Runs are held as [position, block, run]: NumPy is many times faster along a long last axis.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from pumice.core.blocks import DOUBLED_FLOAT4, FORMATS, NONLINEAR
from pumice.core.dtypes import FLOAT16, FLOAT32, INT8, UINT8, NDArray, is_float
from pumice.core.errors import ArgumentError, InputError, ShapeError, UnsupportedError

_CHUNK = 2**17
"""Elements at a time, so that the temporaries stay in a core's cache."""


@dataclass(frozen=True)
class _Range:
    low: int
    high: int

    def nearest(self, x: NDArray) -> NDArray:
        rounded: NDArray = np.rint(x)
        return rounded.clip(self.low, self.high, out=rounded)

    def codes(self, x: NDArray) -> NDArray:
        return (self.nearest(x) - self.low).astype(UINT8)


class _Table:
    """Integer levels, so that the nearest changes only at multiples of a half."""

    def __init__(self, levels: NDArray) -> None:
        middles = np.arange(-128, 128, 0.5) + 0.25
        self._codes = np.abs(middles[:, None] - levels).argmin(1).astype(UINT8)
        self._levels = levels[self._codes]

    def nearest(self, x: NDArray) -> NDArray:
        return self._look_up(self._levels, x)

    def codes(self, x: NDArray) -> NDArray:
        return self._look_up(self._codes, x)

    @staticmethod
    def _look_up(table: NDArray, x: NDArray) -> NDArray:
        found: NDArray = table.take((x * 2 + 256).clip(0, 511).astype(np.intp), mode="clip")
        return found


_IQ4, _FLOAT4 = _Table(np.array(NONLINEAR, FLOAT32)), _Table(np.array(DOUBLED_FLOAT4, FLOAT32))
_IQ4_PEAKS = (-133, -127, -121, -114, 108, 114, 120)


def _runs(blocks: NDArray, length: int) -> NDArray:
    return np.ascontiguousarray(blocks.reshape(len(blocks), -1, length).transpose(2, 0, 1))


def _in_order(runs: NDArray) -> NDArray:
    return runs.transpose(1, 2, 0).reshape(runs.shape[1], -1)


def _inverse(x: NDArray) -> NDArray:
    """0 for what is too small for any format's scale."""
    inverse: NDArray = np.divide(1, x, out=np.zeros_like(x), where=np.abs(x) > 1e-25)
    return inverse


def _dot(a: NDArray, b: NDArray) -> NDArray:
    sums: NDArray = np.einsum("i...,i...->...", a, b)
    return sums


def _peak(x: NDArray, axis: int) -> NDArray:
    """The element of the largest magnitude, with its sign."""
    low, high = x.min(axis), x.max(axis)
    peak: NDArray = np.where(high > -low, high, low)
    return peak


def _half(x: NDArray) -> NDArray:
    if np.abs(x).max() > 65504:
        raise InputError("encode: the numbers are too large for a float16 scale")
    return x.astype(FLOAT16)


def _fit_scale(x: NDArray, grid: _Range | _Table, peaks: tuple[float, ...]) -> NDArray:
    """Each trial puts a run's peak at one of `peaks` on the grid."""
    unit = x * _inverse(_peak(x, 0))
    scales, gains = [], []
    for peak in peaks:
        levels = grid.nearest(unit * peak)
        agreement = _dot(x, levels)
        scales.append(agreement * _inverse(_dot(levels, levels)))
        gains.append(scales[-1] * agreement)
    return _best(scales, gains)


def _fit_affine(x: NDArray, top: int, spans_zero: bool) -> tuple[NDArray, NDArray]:
    """The scale and the offset for codes from 0 to `top`."""
    low = np.minimum(x.min(0), 0) if spans_zero else x.min(0)
    above = x - low
    unit, mean = above * _inverse(above.max(0)), above.mean(0)
    ceiling = -low if spans_zero else np.inf
    scales, offsets, gains = [], [], []
    for start, stop in ((0, 0), (-0.35, 0.35), (-0.35, -0.25), (0.25, 0.35), (0.25, -0.25)):
        codes = _Range(0, top).nearest(unit * (top + stop - start) + start)
        total, squares, agreement = codes.sum(0), _dot(codes, codes), _dot(above, codes)
        slope = (agreement - mean * total) * _inverse(squares - total * total / len(x))
        offset = np.minimum(mean - slope * total / len(x), ceiling)
        rest = agreement - offset * total
        scales.append(rest * _inverse(squares))
        offsets.append(low + offset)
        gains.append(scales[-1] * rest + len(x) * offset * (2 * mean - offset))
    return _best(scales, gains), _best(offsets, gains)


def _best(choices: list[NDArray], gains: list[NDArray]) -> NDArray:
    chosen, most = choices[0], gains[0]
    for choice, gain in zip(choices[1:], gains[1:], strict=True):
        chosen, most = np.where(gain > most, choice, chosen), np.maximum(gain, most)
    return chosen


def _signed(bits: int) -> tuple[_Range, tuple[float, ...]]:
    low = -(2 ** (bits - 1))
    return _Range(low, -low - 1), tuple(low + step for step in (0, -0.7, -0.35, 0.4, 0.8))


def _factored(scales: NDArray, grid: _Range) -> tuple[NDArray, NDArray, NDArray]:
    """One float16 for each block, an integer for each run, and their products."""
    factor = _half(_peak(scales, 1)[:, None] / (grid.low or grid.high))
    counts = grid.nearest(scales * _inverse(factor.astype(FLOAT32)))
    return factor, counts.astype(INT8), factor * counts


def _planes(fields: NDArray, bits: int, width: int) -> NDArray:
    """Each `width` bytes take that many fields in their lowest bits, the next above, and so on."""
    groups = (fields.view(UINT8) & (2**bits - 1)).reshape(len(fields), -1, 8 // bits, width)
    packed: NDArray = groups[:, :, 0].copy()
    for index in range(1, 8 // bits):
        packed |= groups[:, :, index] << (index * bits)
    return packed.reshape(len(fields), -1)


def _small_codes(codes: NDArray, bits: int) -> list[NDArray]:
    fifth = [_planes(codes >> 4, 1, 1)] if bits == 5 else []
    return [*fifth, _planes(codes, 4, 16)]


def _symmetric(
    blocks: NDArray, bits: int, grid: _Range | _Table, peaks: tuple[float, ...]
) -> list[NDArray]:
    scale = _half(_fit_scale(_runs(blocks, 32), grid, peaks))
    return [scale, *_small_codes(grid.codes(blocks * _inverse(scale.astype(FLOAT32))), bits)]


def _affine(blocks: NDArray, bits: int) -> list[NDArray]:
    scale, offset = map(_half, _fit_affine(_runs(blocks, 32), 2**bits - 1, spans_zero=False))
    steps = (blocks - offset.astype(FLOAT32)) * _inverse(scale.astype(FLOAT32))
    return [scale, offset, *_small_codes(_Range(0, 2**bits - 1).codes(steps), bits)]


def _q8_0(blocks: NDArray) -> list[NDArray]:
    scale = _half(np.abs(_runs(blocks, 32)).max(0) / 127)
    codes = _Range(-127, 127).nearest(blocks * _inverse(scale.astype(FLOAT32)))
    return [scale, codes.astype(INT8)]


def _symmetric_k(
    x: NDArray, scale_bits: int, grid: _Range | _Table, peaks: tuple[float, ...]
) -> tuple[NDArray, NDArray, NDArray]:
    factor, counts, scales = _factored(_fit_scale(x, grid, peaks), _signed(scale_bits)[0])
    return factor, counts, _in_order(grid.codes(x * _inverse(scales)))


def _affine_k(x: NDArray, bits: int, scale_bits: int) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """The two factors, the counts of scales and of minima, and the codes."""
    grid = _Range(0, 2**scale_bits - 1)
    scales, offsets = _fit_affine(x, 2**bits - 1, spans_zero=True)
    factor, counts, scales = _factored(scales, grid)
    least_factor, least_counts, least = _factored(-offsets, grid)
    codes = _in_order(_Range(0, 2**bits - 1).codes((x + least) * _inverse(scales)))
    return np.hstack([factor, least_factor]), counts.view(UINT8), least_counts.view(UINT8), codes


def _q2_k(blocks: NDArray) -> list[NDArray]:
    factors, scales, least, codes = _affine_k(_runs(blocks, 16), 2, 4)
    return [scales | least << 4, _planes(codes, 2, 32), factors]


def _q3_k(blocks: NDArray) -> list[NDArray]:
    factor, counts, codes = _symmetric_k(_runs(blocks, 16), 6, *_signed(3))
    scales = [_planes(counts + 32, 4, 8), _planes((counts + 32) >> 4, 2, 4)]
    return [_planes(codes >> 2, 1, 32), _planes(codes, 2, 32), *scales, factor]


def _with_six_bit_scales(blocks: NDArray, bits: int) -> list[NDArray]:
    factors, scales, least, codes = _affine_k(_runs(blocks, 32), bits, 6)
    first = [counts[:, :4] | counts[:, 4:] >> 4 << 6 for counts in (scales, least)]
    last = scales[:, 4:] & 15 | least[:, 4:] << 4
    fifth = [_planes(codes >> 4, 1, 32)] if bits == 5 else []
    return [factors, *first, last, *fifth, _planes(codes, 4, 32)]


def _q6_k(blocks: NDArray) -> list[NDArray]:
    factor, counts, codes = _symmetric_k(_runs(blocks, 16), 8, *_signed(6))
    return [_planes(codes, 4, 64), _planes(codes >> 4, 2, 32), counts, factor]


def _iq4_xs(blocks: NDArray) -> list[NDArray]:
    factor, counts, codes = _symmetric_k(_runs(blocks, 32), 6, _IQ4, _IQ4_PEAKS)
    scales = [_planes((counts + 32) >> 4, 2, 1), _planes(counts + 32, 4, 1)]
    return [factor, *scales, _planes(codes, 4, 16)]


def _mxfp4(blocks: NDArray) -> list[NDArray]:
    """The scale is a power of two, which puts the peak between 7 and 14 where the top is 12."""
    exponent = np.frexp(np.abs(_runs(blocks, 32)).max(0) / 14)[1].clip(-126, 124)
    codes = _FLOAT4.codes(blocks * np.ldexp(np.float32(1), -exponent))
    return [(exponent + 128).astype(UINT8), _planes(codes, 4, 16)]


ENCODERS: dict[str, Callable[[NDArray], list[NDArray]]] = {
    "q4_0": lambda blocks: _symmetric(blocks, 4, *_signed(4)),
    "q4_1": partial(_affine, bits=4),
    "q5_0": lambda blocks: _symmetric(blocks, 5, *_signed(5)),
    "q5_1": partial(_affine, bits=5),
    "q8_0": _q8_0,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": partial(_with_six_bit_scales, bits=4),
    "q5_k": partial(_with_six_bit_scales, bits=5),
    "q6_k": _q6_k,
    "iq4_nl": lambda blocks: _symmetric(blocks, 4, _IQ4, _IQ4_PEAKS),
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
}
"""From float32 [blocks, elements] to the fields of each block, in order."""


def encode(array: NDArray, format: str) -> NDArray:
    """The flat bytes of `array` in blocks along its last axis."""
    if format not in ENCODERS:
        raise UnsupportedError(f"encode: {format!r} is not one of {', '.join(ENCODERS)}")
    if not is_float(array.dtype):
        raise ArgumentError(f"encode: needs floats, got {array.dtype}")
    elements, length = FORMATS[format][:2]
    if array.ndim == 0 or array.shape[-1] % elements:
        raise ShapeError(f"encode: {list(array.shape)} does not end in whole blocks of {elements}")
    packed = np.empty((array.size // elements, length), UINT8)

    def fill(start: int) -> None:
        flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
        blocks = flat[start : start + _CHUNK].astype(FLOAT32).reshape(-1, elements)
        if not np.abs(blocks).max() < 1e15:  # squares must be finite too
            raise InputError("encode: a number is NaN, infinite or too large")
        fields = [np.ascontiguousarray(field).view(UINT8) for field in ENCODERS[format](blocks)]
        packed[start // elements :][: len(blocks)] = np.hstack(fields)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        list(pool.map(fill, range(0, array.size, _CHUNK)))
    return packed.reshape(-1)
