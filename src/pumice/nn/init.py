"""Initialisers. Each function here returns one, which takes a shape and gives an array.

A weight is [outputs, inputs, *window], and its fans count the window in.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from pumice import array as xp
from pumice.array.core.ndarray import Array
from pumice.array.lazy.tape import Dims
from pumice.core.dtypes import FLOAT32
from pumice.core.errors import ArgumentError, ShapeError
from pumice.nn import checks

__all__ = ["constant", "he", "normal", "uniform", "xavier"]

Initializer: TypeAlias = Callable[[Dims], Any]

_source = np.random.default_rng()


def seed(number: int) -> None:
    """Make the layers that are created from now on, and their dropout, the same in every run."""
    _source.bit_generator.state = np.random.PCG64(checks.count("seed", "a seed", number, 0)).state


def generator() -> xp.random.Generator:
    return xp.random.Generator(int(_source.integers(2**63)))


def constant(value: float) -> Initializer:
    return lambda shape: np.full(shape, value, FLOAT32)


def uniform(low: float, high: float) -> Initializer:
    return lambda shape: low + (high - low) * _source.random(shape, np.float32)


def normal(deviation: float = 1.0) -> Initializer:
    return lambda shape: deviation * _source.standard_normal(shape, np.float32)


def _scaled(name: str, distribution: str, deviation: Callable[[int, int], float]) -> Initializer:
    checks.choice(name, "distribution", distribution, ("normal", "uniform"))

    def draw(shape: Dims) -> Any:
        if len(shape) < 2 or 0 in shape:
            raise ShapeError(f"{name}: a shape of {shape} has no inputs and outputs to count")
        spread = deviation(math.prod(shape[1:]), shape[0] * math.prod(shape[2:]))
        bound = math.sqrt(3) * spread
        return (normal(spread) if distribution == "normal" else uniform(-bound, bound))(shape)

    return draw


def he(distribution: str = "normal", *, gain: float = math.sqrt(2), fan: str = "in") -> Initializer:
    """A deviation of `gain / sqrt(fan)`. The default gain is that for `relu`."""
    is_out = checks.choice("he", "fan", fan, ("in", "out")) == "out"
    return _scaled("he", distribution, lambda *fans: gain / math.sqrt(fans[is_out]))


def xavier(distribution: str = "uniform", *, gain: float = 1.0) -> Initializer:
    """A deviation of `gain * sqrt(2 / (fan in + fan out))`."""
    return _scaled("xavier", distribution, lambda *fans: gain * math.sqrt(2 / sum(fans)))


def around_zero(fan: int) -> Initializer:
    """The layers' default, as in PyTorch."""
    return uniform(-(fan**-0.5), fan**-0.5)


def parameter(initializer: Initializer, *shape: int) -> Array:
    if not callable(initializer):
        raise ArgumentError(f"an initialiser is a function of a shape, not {initializer!r}")
    if (x := xp.array(initializer(shape), FLOAT32)).shape != shape:
        raise ShapeError(f"an initialiser gave a shape of {x.shape} for one of {shape}")
    return x
