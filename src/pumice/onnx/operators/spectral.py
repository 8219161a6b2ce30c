"""Fourier transforms, and the mel scale."""

import math

import numpy as np

from pumice import ops
from pumice.core.dtypes import FLOAT32, FLOAT64
from pumice.core.errors import InputError, ShapeError, UnsupportedError
from pumice.graph.host import host_number
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value, fourier
from pumice.ops.arithmetic import equal

_LONGEST = 2**26  # the host makes a table as long as a transform
_MOST_BANDS = 2**20


@operator("DFT", since=20)
def dft(
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Value:
    along = -2 if axis is None else int(host_number(axis))
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


@operator("DFT", since=17, until=19)
def dft_by_attribute(
    x: Value, length: Value | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = ops.normalize_axis(axis, x.ndim)
    if axis == x.ndim - 1:
        raise ShapeError("the last axis holds the parts of each number, and cannot be transformed")
    implied = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = implied if length is None else int(host_number(length))
    if length is not None and size > max(_LONGEST, implied):
        raise UnsupportedError(f"a transform may be padded to {_LONGEST:,} elements, not {size:,}")
    return fourier.dft(x, axis, size, inverse=bool(inverse), onesided=bool(onesided))


@operator("STFT", since=17)
def stft(
    signal: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    if signal.ndim == 2:  # as PyTorch exports a real signal, and onnxruntime takes it
        signal = ops.expand_dims(signal, [2])
    implied = signal.shape[1] if window is None else window.shape[0]
    length = int(implied if frame_length is None else host_number(frame_length))
    hop = int(host_number(frame_step))
    return fourier.stft(signal, length, hop, window, onesided=bool(onesided))


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    """ONNX rounds the corners of each triangle down to whole bins."""
    bands, length, rate = (int(host_number(x)) for x in (num_mel_bins, dft_length, sample_rate))
    edges, bins = [host_number(x) for x in (lower_edge_hertz, upper_edge_hertz)], length // 2 + 1
    if not 0 <= bands <= _MOST_BANDS or min(length, rate) < 1:
        raise InputError(f"cannot make {bands} bands of a transform of {length} at {rate} Hz")
    if not all(0 <= edge * (length + 1) / rate < bins for edge in edges):
        raise InputError(f"the edges {edges} lie outside the spectrum of a rate of {rate} Hz")
    lowest, highest = (math.log1p(edge / 700) for edge in edges)
    hertz = 700 * np.expm1(np.linspace(lowest, highest, bands + 2, endpoint=False))
    corners = (length + 1) * hertz // rate

    wanted = dtype_of(output_datatype)
    dtype = FLOAT64 if wanted == FLOAT64 else FLOAT32
    left, peak, right = (ops.constant(corners[i : i + bands].astype(dtype)) for i in range(3))
    places = ops.cast(ops.positions(bins, 0, 2), dtype)
    foot = ops.where(places < peak, left, right)
    slopes = ops.where((places > left) & (places < right), (places - foot) / (peak - foot), 0)
    return ops.cast(ops.where(equal(places, peak), 1, slopes), wanted)
