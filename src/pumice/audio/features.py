"""Mel spectrograms, decibels and cepstral coefficients, by librosa's conventions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice import array as xp
from pumice.array.core import dtypes
from pumice.array.core.arguments import common_shape
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.lazy import offload
from pumice.audio import checks
from pumice.audio.framing import Framing, Window
from pumice.audio.mel import Bands
from pumice.audio.spectra import frame_spectra, transposed
from pumice.audio.tables import table
from pumice.core.dtypes import NDArray
from pumice.core.errors import ArgumentError, InputError, ShapeError

_LEAST_POWER = 1e-10


def mel_filters(
    sr: float,
    n_fft: int,
    *,
    n_mels: int = 128,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    norm: str | None = "slaney",
    dtype: Any = "float32",
    device: Any = None,
) -> Array:
    """[n_mels, n_fft // 2 + 1]: triangles from `fmin` to `fmax`, which is `sr / 2` unless given.

    They are spaced on Slaney's scale, or on HTK's. Each has an area of 1 in hertz, or with
    `norm=None` a height of 1.
    """
    bands = Bands.of("mel_filters", sr, n_fft, n_mels, fmin, fmax, htk, norm)
    if dtypes.kind(dtype := dtypes.checked(dtype)) != "f":
        raise ArgumentError(f"mel_filters: the dtype must be a real float, not {dtype}")
    return transposed(table(Bands.weights, bands, dtype=dtype, device=offload.label(device)))


def _mel_frames(y: ArrayLike, framing: Framing, pad_mode: str, power: float, bands: Bands) -> Array:
    """[..., frames, bands]."""
    power = checks.positive(bands.name, "power", power)
    z = frame_spectra(bands.name, y, framing, pad_mode)
    energies = z.real * z.real + z.imag * z.imag if power == 2 else abs(z) ** power
    return energies @ table(Bands.weights, bands, dtype=energies.dtype, device=energies.device)


def melspectrogram(
    y: ArrayLike,
    sr: float = 22050,
    *,
    n_fft: int = 2048,
    hop_length: int | None = 512,
    win_length: int | None = None,
    window: Window = "hann",
    center: bool = True,
    pad_mode: str = "constant",
    power: float = 2.0,
    n_mels: int = 128,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    norm: str | None = "slaney",
) -> Array:
    """From [..., samples] to [..., n_mels, frames]: `mel_filters(...) @ abs(stft(y)) ** power`."""
    framing = Framing.of("melspectrogram", n_fft, hop_length, win_length, window, center)
    bands = Bands.of("melspectrogram", sr, n_fft, n_mels, fmin, fmax, htk, norm)
    return transposed(_mel_frames(y, framing, pad_mode, power, bands))


def _clip_axes(x: Array) -> tuple[int, ...]:
    return tuple(range(x.ndim))[-2:]


def _decibels(power: Array, least: float) -> Array:
    return 10 * xp.log10(xp.maximum(power, least))


def _floored(name: str, levels: Array, top_db: float | None) -> Array:
    if top_db is None:
        return levels
    top_db = checks.real(name, "top_db", top_db, least=0)
    return xp.maximum(levels, xp.max(levels, _clip_axes(levels), keepdims=True) - top_db)


def _reference(S: Array, ref: Any, amin: float) -> Array | float:
    """In decibels."""
    if callable(ref):
        try:
            ref = ref(S, axis=_clip_axes(S), keepdims=True)
        except TypeError as error:
            raise ArgumentError(
                f"power_to_db: ref must be a reduction with `axis` and `keepdims`; {error}"
            ) from error
    if not isinstance(ref, list | tuple | np.ndarray | Array):
        return 10 * math.log10(max(abs(checks.real("power_to_db", "ref", ref)), amin))
    ref = checks.reals("power_to_db", "ref", ref, S.dtype)
    common_shape("power_to_db", S.shape, ref.shape)
    return _decibels(abs(ref), amin)


def power_to_db(
    S: ArrayLike,
    *,
    ref: ArrayLike | Callable[..., Array] = 1.0,
    amin: float = _LEAST_POWER,
    top_db: float | None = 80.0,
) -> Array:
    """`10 * log10(S / ref)`, with both at least `amin`, and at most `top_db` below a clip's peak.

    A clip is the last two axes. `ref` is a number, an array, or a reduction such as `np.max`,
    which is taken of each clip.
    """
    S = checks.floats("power_to_db", "the power", S)
    if 0 in S.shape[-2:]:
        raise ShapeError(f"power_to_db: the clips of shape {S.shape} are empty")
    limits = np.finfo(S.dtype)
    if (amin := checks.real("power_to_db", "amin", amin, float(limits.tiny))) > float(limits.max):
        raise InputError(f"power_to_db: amin={amin:g} is too large for {S.dtype}")
    return _floored("power_to_db", _decibels(S, amin) - _reference(S, ref, amin), top_db)


def _cosine_basis(n_mels: int, n_mfcc: int, lifter: float) -> NDArray:
    """[bands, coefficients] of the orthonormal DCT-II, with the lifter's gains."""
    orders = np.arange(n_mfcc)
    basis = np.cos(np.pi / n_mels * np.outer(np.arange(n_mels) + 0.5, orders))
    gains = 1 + lifter / 2 * np.sin(np.pi * (orders + 1) / lifter) if lifter else 1
    return np.asarray(basis * np.sqrt(np.where(orders, 2, 1) / n_mels) * gains)


def mfcc(
    y: ArrayLike,
    sr: float = 22050,
    *,
    n_mfcc: int = 20,
    lifter: float = 0,
    top_db: float | None = 80.0,
    n_fft: int = 2048,
    hop_length: int | None = 512,
    win_length: int | None = None,
    window: Window = "hann",
    center: bool = True,
    pad_mode: str = "constant",
    power: float = 2.0,
    n_mels: int = 128,
    fmin: float = 0.0,
    fmax: float | None = None,
    htk: bool = False,
    mel_norm: str | None = "slaney",
) -> Array:
    """From [..., samples] to [..., n_mfcc, frames].

    They are the first terms of the orthonormal DCT-II of `power_to_db(melspectrogram(y))`.
    """
    framing = Framing.of("mfcc", n_fft, hop_length, win_length, window, center)
    bands = Bands.of("mfcc", sr, n_fft, n_mels, fmin, fmax, htk, mel_norm)
    n_mfcc = checks.count("mfcc", "n_mfcc", n_mfcc, bands.n_mels)
    lifter = checks.real("mfcc", "lifter", lifter, least=0)
    energies = _mel_frames(y, framing, pad_mode, power, bands)
    levels = _floored("mfcc", _decibels(energies, _LEAST_POWER), top_db)
    basis = table(
        _cosine_basis, bands.n_mels, n_mfcc, lifter, dtype=levels.dtype, device=levels.device
    )
    return transposed(levels @ basis)
