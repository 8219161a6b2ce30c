"""The short-time Fourier transform and its inverse, by librosa's conventions."""

from functools import lru_cache
from typing import Any

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import one_of
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.checking import can_read, check_later
from pumice.audio import checks, frames, windows
from pumice.audio.framing import Framing, Window, host_weights
from pumice.core.dtypes import DType
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.core.sizes import LEAST_SYMBOLIC, Size
from pumice.graph.value import Value
from pumice.ops.borders import extend

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_LONGEST = 2**40  # samples


def _windowed(y: Value, weights: Value, *, n_fft: int, hop: int, margin: int, mode: Any) -> Value:
    widths = [*[(0, 0)] * (y.ndim - 1), (margin, margin)]
    padded = ops.pad(y, widths) if mode == "constant" else extend(y, widths, mode)
    return frames.cut(padded, n_fft, hop) * weights


def frame_spectra(name: str, y: ArrayLike, framing: Framing, pad_mode: str) -> Array:
    """[..., frames, frequencies], the order in which they are computed."""
    y, n_fft, margin = checks.signal(name, y), framing.n_fft, framing.margin
    one_of(name, "pad_mode", pad_mode, _PAD_MODES)
    if y.shape[-1] + 2 * margin < n_fft:
        raise ShapeError(
            f"{name}: with center=False, {y.shape[-1]} samples do not fill a frame of {n_fft}"
        )
    weights = framing.weights(y.dtype, y.device)
    windowed = record(
        _windowed, y, weights, n_fft=n_fft, hop=framing.hop, margin=margin, mode=pad_mode, name=name
    )
    return xp.fft.rfft(windowed)


def transposed(x: Array) -> Array:
    """A view would keep `x` alive, so that it would be stored too."""
    return x.mT.copy()


def stft(
    y: ArrayLike,
    *,
    n_fft: int = 2048,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Window = "hann",
    center: bool = True,
    pad_mode: str = "constant",
) -> Array:
    """From [..., samples] to the complex [..., n_fft // 2 + 1, frames].

    `win_length` is `n_fft` unless given, and `hop_length` a quarter of that. With `center`, frame
    `i` has its middle at sample `i * hop_length`; without, it starts there.
    """
    framing = Framing.of("stft", n_fft, hop_length, win_length, window, center)
    return transposed(frame_spectra("stft", y, framing, pad_mode))


def _has_gaps(weights: Any, hop: int) -> Any:
    """Whether undoing the overlapped windows would cost some sample over half of its digits.

    `weights` is an array of either library.
    """
    squares = np.pad(weights * weights, (0, -len(weights) % hop))
    coverage = squares.reshape(-1, hop).sum(axis=0)
    return ~(coverage.min() > float(np.finfo(weights.dtype).eps) * coverage.max())


@lru_cache(maxsize=64)
def _has_gaps_on_host(
    window: windows.NamedWindow | bytes, length: int, hop: int, dtype: DType
) -> bool:
    with np.errstate(over="ignore"):
        return bool(_has_gaps(host_weights(window, length).astype(dtype), hop))


def _invertible_weights(framing: Framing, dtype: DType, device: str) -> Array:
    window, hop, length = framing.window, framing.hop, framing.win_length
    weights = framing.weights(dtype, device)
    error = InputError(
        f"istft: this window of {length} cannot be inverted at a hop_length of {hop}: "
        "it gives some samples next to no weight in any frame"
    )
    if hop > length:
        is_lossy = True
    elif not isinstance(window, Array):
        is_lossy = _has_gaps_on_host(window, length, hop, dtype)
    elif can_read(window):
        is_lossy = bool(_has_gaps(weights, hop))
    else:
        return check_later(_has_gaps(weights, hop), weights, error)
    if is_lossy:
        raise error
    return weights


def _restored(
    pieces: Value, weights: Value, length: Size, spare: Size, *, hop: int, margin: int
) -> Value:
    """The signal whose windowed frames are nearest to `pieces`, by least squares."""

    def joined(x: Value) -> Value:
        total = frames.pad_axis(frames.overlap_add(x, hop), -1, 0, spare)
        return ops.slice_axis(total, total.ndim - 1, margin, margin + length)

    weights = ops.reshape(weights, pieces.shape[-1:])
    squares = weights * weights
    coverage = joined(ops.broadcast_to(squares, pieces.shape[-2:]))
    # At the very ends, a window may be 0 but for its rounding.
    floor = ops.reduce("maximum", squares, [0], keepdims=False) * np.finfo(pieces.dtype).eps ** 2
    is_bare = coverage <= floor
    return ops.where(is_bare, 0, joined(pieces * weights) / ops.where(is_bare, 1, coverage))


def istft(
    spectra: ArrayLike,
    /,
    *,
    n_fft: int | None = None,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Window = "hann",
    center: bool = True,
    length: int | None = None,
) -> Array:
    """From [..., frequencies, frames] to [..., samples], given the settings of `stft`.

    An odd `n_fft` has to be given. The result is cut or padded to `length`. Samples at its ends
    that no window reaches are 0.
    """
    spectra = checks.array("istft", "the spectra", spectra)
    if spectra.dtype.kind != "c":
        raise ArgumentError(f"istft: the spectra must be complex, not {spectra.dtype}")
    if spectra.ndim < 2 or 0 in spectra.shape[-2:]:
        raise ShapeError(f"istft: expected [..., frequencies, frames], got shape {spectra.shape}")
    bins, count = spectra.shape[-2:]
    n_fft = max(2 * (bins - 1), 1) if n_fft is None else n_fft
    framing = Framing.of("istft", n_fft, hop_length, win_length, window, center)
    n_fft, hop, margin = framing.n_fft, framing.hop, framing.margin
    if bins != n_fft // 2 + 1:
        raise ShapeError(f"istft: n_fft={n_fft} has {n_fft // 2 + 1} frequencies, not {bins}")
    covered = n_fft + hop * (count - 1) - margin
    if length is None:
        length = covered - margin
    elif length.__class__ is not int or not 1 <= length <= _LONGEST:  # a traced size stays open
        length = checks.count("istft", "length", length, _LONGEST)
    pieces = xp.fft.irfft(spectra.mT, n_fft)
    weights = _invertible_weights(framing, pieces.dtype, pieces.device)
    spare = max(length - covered, LEAST_SYMBOLIC)  # always padded, so that it is one program
    return record(_restored, pieces, weights, length, spare, hop=hop, margin=margin, name="istft")
