"""Runs second-order sections over a signal, whole or as a stream, and keeps its dtype."""

from functools import lru_cache
from typing import overload

import numpy as np

from pumice import array as xp
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.array.functions.checking import on_host
from pumice.audio import checks
from pumice.core.dtypes import FLOAT32, FLOAT64, NDArray
from pumice.core.errors import InputError, ShapeError

_MOST_CHANGE = 1e-5  # of the frequency response, relative to its peak
_PROBES = 64  # frequencies, besides those of the poles


def _response(sections: NDArray, angles: NDArray) -> NDArray:
    delays = np.exp(-1j * np.outer(np.arange(3), angles))
    return np.asarray(np.prod((sections[:, :3] @ delays) / (sections[:, 3:] @ delays), axis=0))


@lru_cache(maxsize=256)
def _survives_float32(coefficients: bytes) -> bool:
    """Poles near 1 or -1, as of a low corner, make a filter sensitive to its state's rounding."""
    sections = np.frombuffer(coefficients).reshape(-1, 6)
    poles = np.concatenate([np.roots(a) for a in sections[:, 3:]])
    angles = np.concatenate([np.angle(poles), np.linspace(0, np.pi, _PROBES)])
    with np.errstate(all="ignore"):
        rounded = sections.astype(FLOAT32)
        wanted = _response(sections, angles)
        change = np.abs(_response(rounded, angles) - wanted).max()
        return bool((rounded == sections).all() or change <= _MOST_CHANGE * np.abs(wanted).max())


def _sections(sos: ArrayLike) -> NDArray:
    sections = np.atleast_2d(on_host("sosfilt", sos)).astype(FLOAT64)
    if sections.shape[1:] != (6,) or not sections.size:
        raise ShapeError(f"sosfilt: sos must have shape (sections, 6), not {sections.shape}")
    if not np.isfinite(sections).all():
        raise InputError("sosfilt: the coefficients must be finite")
    if (sections[:, 3] != 1).any():
        raise InputError("sosfilt: sos[:, 3] must be all ones")
    return sections


@overload
def sosfilt(sos: ArrayLike, y: ArrayLike, *, zi: None = None) -> Array: ...
@overload
def sosfilt(sos: ArrayLike, y: ArrayLike, *, zi: ArrayLike) -> tuple[Array, Array]: ...
def sosfilt(
    sos: ArrayLike, y: ArrayLike, *, zi: ArrayLike | None = None
) -> Array | tuple[Array, Array]:
    """Filters [..., samples] by one section, or by each of several in turn.

    With `zi`, it also returns the state for the next chunk, which is SciPy's [sections, ..., 2].
    A stream starts with `zi=0`. Unlike `pumice.array.sosfilt`, the output has the dtype of `y`.
    """
    sections, y = _sections(sos), checks.signal("sosfilt", y)
    if zi is None:
        return xp.asarray(xp.sosfilt(sections, y, dtype=y.dtype))
    dtype = y.dtype if _survives_float32(sections.tobytes()) else FLOAT64
    state = checks.reals("sosfilt", "zi", zi, dtype)
    if not state.ndim:
        state = xp.broadcast_to(state, (len(sections), *y.shape[:-1], 2))
    filtered, state = xp.sosfilt(sections, y, zi=state, dtype=dtype)
    return xp.astype(filtered, y.dtype, copy=False), state
