"""The mel scales, and banks of triangular filters on them. All on the host."""

import math
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pumice.array.core.arguments import one_of
from pumice.audio import checks
from pumice.audio.framing import MOST_FFT
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError, UnsupportedError

_MOST_WEIGHTS = 2**26

# Slaney's scale is linear up to a knee. Above it, 27 mels multiply the frequency by 6.4.
_KNEE_HERTZ, _KNEE_MELS, _GROWTH = 1000, 15, math.log(6.4) / 27
_HTK_CORNER = 700  # Hz


def _to_slaney(hertz: float) -> float:
    ratio = hertz / _KNEE_HERTZ
    return _KNEE_MELS * ratio if ratio < 1 else _KNEE_MELS + math.log(ratio) / _GROWTH


def _evenly_spaced(low: float, high: float, count: int, htk: bool) -> NDArray:
    """In hertz, with equal steps in mels."""
    if htk:
        return np.geomspace(low + _HTK_CORNER, high + _HTK_CORNER, count) - _HTK_CORNER
    mels = np.linspace(_to_slaney(low), _to_slaney(high), count)
    ratios = np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _GROWTH))
    return _KNEE_HERTZ * ratios


@dataclass(frozen=True)
class Bands:
    name: str = field(compare=False)
    sr: float
    n_fft: int
    n_mels: int
    fmin: float
    fmax: float
    htk: bool
    norm: str | None

    @classmethod
    def of(
        cls,
        name: str,
        sr: float,
        n_fft: int,
        n_mels: int,
        fmin: float,
        fmax: float | None,
        htk: bool,
        norm: str | None,
    ) -> Self:
        sr, fmin = checks.positive(name, "sr", sr), checks.real(name, "fmin", fmin, least=0)
        fmax = sr / 2 if fmax is None else checks.real(name, "fmax", fmax)
        if fmax > sr / 2:
            raise InputError(f"{name}: fmax={fmax:g} is above the Nyquist frequency of {sr / 2:g}")
        if fmin >= fmax:
            raise InputError(f"{name}: fmin={fmin:g} must be below fmax={fmax:g}")
        n_fft = checks.count(name, "n_fft", n_fft, MOST_FFT)
        n_mels = checks.count(name, "n_mels", n_mels)
        if n_mels * (n_fft // 2 + 1) > _MOST_WEIGHTS:
            raise UnsupportedError(
                f"{name}: n_mels={n_mels} and n_fft={n_fft} need over {_MOST_WEIGHTS} weights"
            )
        one_of(name, "the bands' norm", norm, ("slaney", None))
        return cls(name, sr, n_fft, n_mels, fmin, fmax, bool(htk), norm)

    def weights(self) -> NDArray:
        """[frequencies, bands]."""
        corners = _evenly_spaced(self.fmin, self.fmax, self.n_mels + 2, self.htk)
        left, peak, right = corners[:-2], corners[1:-1], corners[2:]
        hertz = np.arange(self.n_fft // 2 + 1)[:, None] * (self.sr / self.n_fft)
        with np.errstate(divide="ignore", invalid="ignore"):  # of a band with no width
            slopes = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak))
        if empty := np.count_nonzero(~(slopes.max(axis=0) > 0)):
            raise InputError(
                f"{self.name}: {empty} of {self.n_mels} mel bands are empty, since the frequencies "
                f"are {self.sr / self.n_fft:.4g} Hz apart; lower n_mels or raise n_fft"
            )
        triangles: NDArray = np.maximum(slopes, 0)
        return triangles * (2 / (right - left)) if self.norm == "slaney" else triangles
