"""Windows by SciPy's names. They are made on the host, in float64."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pumice.audio import checks
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError

WindowName: TypeAlias = str | tuple[str, float]
_Shape: TypeAlias = Callable[..., NDArray]
"""Of the distances from the middle, which are 1 at the ends, and of any parameter."""

_MOST_BETA = 700  # beyond it, the Bessel function overflows


def _cosines(*weights: float) -> _Shape:
    return lambda t: np.sum([a * np.cos(k * np.pi * t) for k, a in enumerate(weights)], 0)


def _tukey(t: NDArray, alpha: float) -> NDArray:
    alpha = min(alpha, 1)
    tapered = np.maximum(t - (1 - alpha), 0) / (alpha or 1)
    return _PLAIN["hann"](tapered)


_PLAIN: dict[str, _Shape] = {
    "bartlett": lambda t: 1 - t,
    "blackman": _cosines(0.42, 0.5, 0.08),
    "blackmanharris": _cosines(0.35875, 0.48829, 0.14128, 0.01168),
    "boxcar": np.ones_like,
    "cosine": lambda t: np.cos(np.pi / 2 * t * (1 - 1 / len(t))),
    "hamming": _cosines(0.54, 0.46),
    "hann": _cosines(0.5, 0.5),
}
_WITH_PARAMETER: dict[str, _Shape] = {
    "gaussian": lambda t, deviation: np.exp(-((t * (len(t) - 1) / deviation) ** 2) / 8),
    "kaiser": lambda t, beta: np.i0(beta * np.sqrt(1 - t * t)) / np.i0(beta),
    "tukey": _tukey,
}


@dataclass(frozen=True)
class NamedWindow:
    shape: _Shape
    parameters: tuple[float, ...] = ()

    def symmetric(self, length: int) -> NDArray:
        distances = np.abs(np.arange(1 - length, length, 2)) / (length - 1)
        with np.errstate(over="ignore"):  # of a Gaussian that is far narrower than a sample
            return self.shape(distances, *self.parameters)

    def periodic(self, length: int) -> NDArray:
        return self.symmetric(length + 1)[:-1] if length > 1 else np.ones(1)


def is_name(window: Any) -> bool:
    first = window[0] if isinstance(window, tuple) and window else window
    return isinstance(first, str)


def named(name: str, window: Any) -> NamedWindow:
    match window:
        case str() if window in _PLAIN:
            return NamedWindow(_PLAIN[window])
        case (str(kind), parameter) if kind in _WITH_PARAMETER:
            what = f"the parameter of a {kind} window"
            value = checks.real(name, what, parameter, least=0)
            if (kind == "gaussian" and value == 0) or (kind == "kaiser" and value > _MOST_BETA):
                raise InputError(f"{name}: {what} cannot be {parameter}")
            return NamedWindow(_WITH_PARAMETER[kind], (value,))
    known = [*map(repr, _PLAIN), *(f"({kind!r}, number)" for kind in _WITH_PARAMETER)]
    raise InputError(f"{name}: the named windows are {', '.join(known)}; got {window!r}")
