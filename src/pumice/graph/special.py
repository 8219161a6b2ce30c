"""The special functions that NumPy lacks."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.core.dtypes import NDArray

_ERF_STEPS, _ERF_END = 256, 6


@functools.cache
def _erf_series() -> NDArray:
    """Taylor coefficients of erf at each point of a grid: its derivatives are Hermite functions."""
    x = np.arange(_ERF_END * _ERF_STEPS + 1) / _ERF_STEPS
    slope = 2 / math.sqrt(math.pi) * np.exp(-x * x)
    rows = [np.array([math.erf(point) for point in x])]
    for n in range(6):
        hermite = np.polynomial.hermite.hermval(x, [0] * n + [1])
        rows.append((-1) ** n * hermite * slope / math.factorial(n + 1))
    return np.array(rows)


def erf(x: NDArray) -> Any:
    series = _erf_series()[: 4 if x.dtype.itemsize == 4 else None].astype(x.dtype)
    magnitude = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(np.fmin(magnitude, _ERF_END) * _ERF_STEPS)
    point, distance = nearest.astype(np.intp), magnitude - nearest / _ERF_STEPS
    total = series[-1][point]
    for row in series[-2::-1]:
        total = total * distance + row[point]
    return np.copysign(total, x)


def _each(function: Callable[[float], float], x: NDArray) -> Any:
    return np.vectorize(function, otypes=[np.float64])(x).astype(x.dtype)


def _gamma(x: float) -> float:
    try:
        return math.gamma(x)
    except (OverflowError, ValueError):
        return math.copysign(math.inf, x) if x > -1 else math.nan


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (OverflowError, ValueError):
        return math.inf


def erfc(x: NDArray) -> Any:
    return _each(math.erfc, x)


def gamma(x: NDArray) -> Any:
    return _each(_gamma, x)


def lgamma(x: NDArray) -> Any:
    return _each(_lgamma, x)
