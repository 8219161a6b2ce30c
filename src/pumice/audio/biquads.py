"""Second-order filters, with the responses of Robert Bristow-Johnson's Audio EQ Cookbook.

Each is an analogue prototype, taken through the bilinear transform.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from pumice.array.core.arguments import one_of
from pumice.audio import checks
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError

_Quadratic: TypeAlias = tuple[float, float, float]
"""The factors of s², s and 1, where s is i at the filter's frequency."""
_Prototype: TypeAlias = tuple[_Quadratic, _Quadratic]

_MOST_GAIN = 200  # dB

# `d` is 1 / Q, and `g` the fourth root of the gain in amplitude.
_PLAIN: dict[str, Callable[[float], _Prototype]] = {
    "lowpass": lambda d: ((0, 0, 1), (1, d, 1)),
    "highpass": lambda d: ((1, 0, 0), (1, d, 1)),
    "bandpass": lambda d: ((0, d, 0), (1, d, 1)),
    "notch": lambda d: ((1, 0, 1), (1, d, 1)),
    "allpass": lambda d: ((1, -d, 1), (1, d, 1)),
}
_WITH_GAIN: dict[str, Callable[[float, float], _Prototype]] = {
    "peaking": lambda d, g: ((1, d * g**2, 1), (1, d / g**2, 1)),
    "lowshelf": lambda d, g: ((1, d * g, g**2), (1, d / g, 1 / g**2)),
    "highshelf": lambda d, g: ((g**2, d * g, 1), (1 / g**2, d / g, 1)),
}


def _prototype(kind: str, q: float, gain_db: float | None) -> _Prototype:
    one_of("biquad", "the kind", kind, [*_PLAIN, *_WITH_GAIN])
    damping = 1 / checks.positive("biquad", "q", q)
    if (gain_db is None) != (kind in _PLAIN):
        verb = "needs a" if gain_db is None else "takes no"
        raise InputError(f"biquad: {kind!r} {verb} gain_db")
    if gain_db is None:
        return _PLAIN[kind](damping)
    if abs(gain_db := checks.real("biquad", "gain_db", gain_db)) > _MOST_GAIN:
        raise InputError(f"biquad: gain_db must be within ±{_MOST_GAIN}, got {gain_db:g}")
    return _WITH_GAIN[kind](damping, 10 ** (gain_db / 80))


def _bilinear(quadratic: _Quadratic, warp: float) -> _Quadratic:
    """The factors of 1, 1/z and 1/z², where s is `(z - 1) / (z + 1) / warp`."""
    high, middle, low = quadratic[0], quadratic[1] * warp, quadratic[2] * warp**2
    return high + middle + low, 2 * (low - high), high - middle + low


def biquad(
    kind: str,
    frequency: float,
    sr: float,
    *,
    q: float = math.sqrt(0.5),
    gain_db: float | None = None,
) -> NDArray:
    """One section for `sosfilt`: a NumPy array of `b0, b1, b2, 1, a1, a2`, in float64.

    The kinds "peaking", "lowshelf" and "highshelf" need a `gain_db`. The others are "lowpass",
    "highpass", "bandpass", "notch" and "allpass". `frequency` is the corner or the middle, in Hz.
    """
    prototype = _prototype(kind, q, gain_db)
    sr = checks.positive("biquad", "sr", sr)
    if (frequency := checks.positive("biquad", "the frequency", frequency)) >= sr / 2:
        raise InputError(
            f"biquad: {frequency:g} Hz is not below the Nyquist frequency of {sr / 2:g} Hz"
        )
    b, a = (_bilinear(part, math.tan(math.pi * (frequency / sr))) for part in prototype)
    section = [x / a[0] for x in (*b, *a)]
    a1, a2 = section[4:]
    if not abs(a1) - 1 < a2 < 1:
        raise InputError(
            f"biquad: at {frequency:g} Hz of {sr:g} with q={q}, rounding makes the filter unstable"
        )
    return np.array(section)
