"""The cases of primitives that a device runs as several others."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from pumice import ops
from pumice.core import dtypes, sizes
from pumice.core.features import Features
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, rewrite
from pumice.graph.value import Value, apply
from pumice.kernels.fourier import radices
from pumice.ops.arithmetic import equal
from pumice.ops.fourier import fft, times
from pumice.ops.indexing import flat_positions, flatten, scatter
from pumice.ops.sorting import argsort


def expand(outputs: Sequence[Value], device: Features) -> Sequence[Value]:
    def rule(value: Value, inputs: list[Value]) -> Value | None:
        match value.primitive:
            case p.Scatter(_, str()) if device.lanes:
                return _scatter_wide(value, *inputs)
            case p.Scatter(axis, str(function)):
                return _scatter_in_order(axis, function, *inputs)
            case p.Fourier() if radices(int(value.shape[-2])) is None:
                return _by_convolution(*inputs)
        return None

    needed = any(isinstance(value.primitive, p.Scatter | p.Fourier) for value in nodes(outputs))
    return rewrite(outputs, rule) if needed else outputs


def _scatter_wide(value: Value, x: Value, updates: Value, *rest: Value) -> Value:
    """A CPU joins one update after the other, and a long sum of narrower floats would drift."""
    is_sum = cast(p.Scatter, value.primitive).function == "add" and dtypes.is_float(x.dtype)
    wide = dtypes.FLOAT64 if is_sum else dtypes.working(x.dtype)
    both = (ops.convert(own, wide) for own in (x, updates))
    return ops.convert(apply(value.primitive, *both, *rest), x.dtype)


def _scatter_in_order(
    axis: int, function: str, x: Value, updates: Value, mask: Value, *indices: Value
) -> Value:
    """Sort the updates by their target, total each run, and let its last member store.

    Unlike atomics, this takes every dtype, and gives the same bits in every call.
    """
    stop, count = axis + len(indices), sizes.product(mask.shape)
    before, targets, after = map(
        sizes.product, (x.shape[:axis], x.shape[axis:stop], x.shape[stop:])
    )
    numbered = flat_positions(x.shape[axis:stop])
    flat = ops.gather(numbered, [ops.where(mask, index, 0) for index in indices])
    flat = flatten(ops.where(mask, flat, -1))
    order = argsort(flat, 0)
    flat = ops.gather(flat, [order])
    starts, ends = (~equal(flat, ops.pad(flat, [(by, -by)], -1)) for by in (1, -1))

    updates = ops.gather(ops.reshape(updates, (before, count, after)), [order], 1)
    starts = ops.broadcast_to(ops.reshape(starts, (count, 1)), updates.shape)
    rows = ops.reshape(x, (before, targets, after))
    totals = apply(p.Scan(function, 1), updates, starts)
    totals = ops.elementwise(function, ops.gather(rows, [flat], 1), totals)
    return ops.reshape(scatter(rows, [flat], totals, 1, mask=ends & (flat >= 0)), x.shape)


def _by_convolution(x: Value) -> Value:
    """Bluestein's transform, for a length with a large prime factor."""
    length, dtype = int(x.shape[-2]), dtypes.working(x.dtype)
    padded = 1 << (2 * length - 2).bit_length()
    chirp = np.exp(-1j * np.pi * (np.arange(length) ** 2 % (2 * length)) / length)
    gap = np.zeros(padded - 2 * length + 1)
    response = np.fft.fft(np.concatenate([chirp, gap, chirp[:0:-1]]).conj())
    widths = [*[(0, 0)] * (x.ndim - 2), (0, padded - length), (0, 0)]
    spectrum = fft(ops.pad(times(ops.convert(x, dtype), chirp), widths))
    result = fft(times(spectrum, response), inverse=True)
    return ops.convert(times(ops.slice_axis(result, x.ndim - 2, 0, length), chirp), x.dtype)
