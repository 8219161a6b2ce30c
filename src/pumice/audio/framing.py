"""The settings of a short-time transform, checked, with librosa's defaults filled in."""

from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from pumice import array as xp
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.array.functions.checking import on_host
from pumice.audio import checks, windows
from pumice.audio.tables import table
from pumice.core.dtypes import FLOAT64, DType, NDArray
from pumice.core.errors import ArgumentError, InputError, ShapeError

Window: TypeAlias = windows.WindowName | ArrayLike

MOST_FFT = 2**20


@dataclass(frozen=True)
class Framing:
    n_fft: int
    hop: int
    win_length: int
    window: windows.NamedWindow | bytes | Array
    """An array from the host is its float64 bytes, by which its table is found again."""
    margin: int
    """The samples that centring adds at each end."""

    @classmethod
    def of(
        cls, name: str, n_fft: int, hop: int | None, length: int | None, window: Any, center: bool
    ) -> Self:
        n_fft = checks.count(name, "n_fft", n_fft, MOST_FFT)
        length = n_fft if length is None else checks.count(name, "win_length", length, n_fft)
        hop = max(length // 4, 1) if hop is None else checks.count(name, "hop_length", hop)
        return cls(n_fft, hop, length, _window(name, window, length), n_fft // 2 if center else 0)

    def weights(self, dtype: DType, device: str) -> Array:
        """The window, in the middle of `n_fft` samples."""
        spare = self.n_fft - self.win_length
        widths = (spare // 2, spare - spare // 2)
        if isinstance(self.window, Array):
            return xp.pad(xp.astype(self.window, dtype), widths)
        return table(_padded, self.window, self.win_length, widths, dtype=dtype, device=device)


def host_weights(window: windows.NamedWindow | bytes, length: int) -> NDArray:
    return np.frombuffer(window) if isinstance(window, bytes) else window.periodic(length)


def _padded(window: windows.NamedWindow | bytes, length: int, widths: tuple[int, int]) -> NDArray:
    return np.pad(host_weights(window, length), widths)


def _window(name: str, window: Any, length: int) -> windows.NamedWindow | bytes | Array:
    if windows.is_name(window):
        return windows.named(name, window)
    weights = window if isinstance(window, Array) else on_host(name, window, "biufcOSU")
    if kind(weights.dtype) not in "biuf":
        raise ArgumentError(f"{name}: a window is a name or holds reals, not {weights.dtype}")
    if weights.shape != (length,):
        raise ShapeError(
            f"{name}: a window of shape {weights.shape} does not fit a win_length of {length}"
        )
    if isinstance(weights, Array):
        return weights
    if not np.isfinite(weights).all():
        raise InputError(f"{name}: the window must be finite")
    return weights.astype(FLOAT64).tobytes()
