"""Polyphase resampling, with the filter of `scipy.signal.resample_poly`.

The filter's phases repeat after a period of the result. As a matrix from inputs to outputs, a
period is a narrow band. So it is cut into tiles of neighbouring outputs, and each tile is a small
dense matmul with just the inputs that reach it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import shape_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.audio import checks, frames, windows
from pumice.audio.tables import table
from pumice.core import sizes
from pumice.core.dtypes import INT32, NDArray
from pumice.core.errors import UnsupportedError
from pumice.core.sizes import LEAST_SYMBOLIC, Size
from pumice.graph.value import Value
from pumice.ops.shaping import move_axis

_CROSSINGS = 10  # of the sinc through zero, on each side
_TILE = 32  # outputs; a wider tile multiplies more zeros
_MOST_JOINED = 4096  # inputs, in short periods that are joined to fill a tile
_LONGEST_SUM = 4096
_MOST_FACTOR = 200_000  # the tiles hold about 52 times as many weights


@dataclass(frozen=True)
class _Period:
    """In steps of the finer grid, input `k` lies at `k * up`, and output `m` at `m * down`."""

    up: int
    down: int

    @property
    def reach(self) -> int:
        """Of the filter to each side, in those steps."""
        return _CROSSINGS * max(self.up, self.down)

    @property
    def outputs(self) -> int:
        return self.up * max(min(_TILE // self.up, _MOST_JOINED // self.down), 1)

    @property
    def inputs(self) -> int:
        return self.outputs // self.up * self.down

    @property
    def tiles(self) -> int:
        return math.ceil(self.outputs / _TILE)

    @property
    def width(self) -> int:
        """The outputs of a tile. Those of the last may run past the period."""
        return math.ceil(self.outputs / self.tiles)

    @property
    def fan_in(self) -> int:
        """The inputs of a tile."""
        return ((self.width - 1) * self.down + 2 * self.reach) // self.up + 1

    def first_input(self, tile: Any) -> Any:
        return -((self.reach - tile * self.width * self.down) // self.up)

    def starts(self) -> NDArray:
        """Of each tile's inputs, from those of the first."""
        return np.asarray(self.first_input(np.arange(self.tiles)) - self.first_input(0))

    def weights(self, window: windows.NamedWindow) -> NDArray:
        """[tiles, fan_in, width]."""
        lags = np.arange(-self.reach, self.reach + 1)
        taps = np.sinc(lags / max(self.up, self.down)) * window.symmetric(len(lags))
        taps = np.pad(taps * (self.up / taps.sum()), 1)
        tile, row, column = np.ogrid[: self.tiles, : self.fan_in, : self.width]
        lags = (tile * self.width + column) * self.down - (self.first_input(tile) + row) * self.up
        return np.asarray(taps.take(lags + self.reach + 1, mode="clip"))


def _matmul_in_parts(inputs: Value, weights: Value) -> Value:
    """A long filter is summed in parts, since rounding errors pile up along a matmul's K axis."""
    (tiles, rows, _), fan_in, width = inputs.shape, int(weights.shape[1]), weights.shape[2]
    if (parts := -(-fan_in // _LONGEST_SUM)) == 1:
        return ops.matmul(inputs, weights)
    spare = -fan_in % parts
    each = (fan_in + spare) // parts
    inputs = ops.reshape(frames.pad_axis(inputs, 2, 0, spare), (tiles, rows, parts, each))
    weights = ops.reshape(frames.pad_axis(weights, 1, 0, spare), (tiles, parts, each, width))
    return ops.reduce("add", ops.matmul(move_axis(inputs, 2, 1), weights), [1], keepdims=False)


def _tiled(
    y: Value, weights: Value, starts: Value, count: Size, length: Size, *, period: _Period
) -> Value:
    """`count` periods, cut to `length`."""
    batch, tiles, fan_in, width = y.shape[:-1], period.tiles, period.fan_in, period.width
    before = -period.first_input(0)
    span = before + period.first_input(tiles - 1) + fan_in
    padded = frames.pad_axis(
        y, -1, before, (count - 1) * period.inputs + span - before - y.shape[-1]
    )
    inputs = frames.cut(padded, span, period.inputs)
    places = ops.reshape(starts, (tiles, 1)) + ops.arange(fan_in)
    inputs = ops.gather(inputs, [places], inputs.ndim - 1)
    rows = sizes.product(batch) * count
    inputs = move_axis(ops.reshape(inputs, (rows, tiles, fan_in)), 1, 0)
    outputs = _matmul_in_parts(inputs, ops.reshape(weights, (tiles, fan_in, width)))
    outputs = ops.reshape(move_axis(outputs, 0, 1), (rows, tiles * width))
    outputs = ops.slice_axis(outputs, 1, 0, period.outputs)
    outputs = ops.reshape(outputs, (*batch, count * period.outputs))
    return ops.slice_axis(outputs, len(batch), 0, length)


def resample(
    y: ArrayLike, orig_sr: int, target_sr: int, *, window: windows.WindowName = ("kaiser", 5.0)
) -> Array:
    """From [..., samples] to [..., ceil(samples * target_sr / orig_sr)], with no delay.

    The signal is silent beyond its ends. `window` shapes the low-pass filter.
    """
    y, shape = checks.signal("resample", y), windows.named("resample", window)
    orig_sr = checks.count("resample", "orig_sr", orig_sr)
    target_sr = checks.count("resample", "target_sr", target_sr)
    if orig_sr == target_sr:
        return xp.copy(y)
    common = math.gcd(orig_sr, target_sr)
    up, down = target_sr // common, orig_sr // common
    if max(up, down) > _MOST_FACTOR:
        raise UnsupportedError(
            f"resample: from {orig_sr} to {target_sr} is a ratio of {up}/{down}, and its terms may "
            f"be at most {_MOST_FACTOR}; round a rate, so that the two have a common factor"
        )
    period, length = _Period(up, down), -(-y.shape[-1] * up // down)
    shape_of("resample", (*y.shape[:-1], length))
    count = max(-(-length // period.outputs), LEAST_SYMBOLIC)
    weights = table(_Period.weights, period, shape, dtype=y.dtype, device=y.device)
    starts = table(_Period.starts, period, dtype=INT32, device=y.device)
    return record(_tiled, y, weights, starts, count, length, period=period, name="resample")
