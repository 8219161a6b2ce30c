"""Symmetric windows for signals, and the Bessel function that Kaiser's is made of."""

import math
from collections.abc import Callable
from typing import Any

from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.conversion import ArrayLike, astype
from pumice.array.core.defaults import default_float, keeps_float64
from pumice.array.core.dtypes import checked, inexact
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions import elementwise
from pumice.array.functions.creation import arange, asarray, ones
from pumice.array.functions.elementwise import cos, divide, maximum
from pumice.array.lazy.sizes import SizeTracer
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64
from pumice.core.errors import InputError
from pumice.graph.value import Value
from pumice.ops.arithmetic import absolute, sqrt
from pumice.ops.complex.vjps import with_gradient_of

# The asymptotic series diverges, after a least term of about exp(-2x). Below the bound that this
# sets, the power series is taken.
_SERIES = {FLOAT32: (10, 18, 10), FLOAT64: (20, 36, 24)}
"""The bound, and the terms of each series."""


def _folded(x: Value) -> Value:
    """`|x|` for an even function, whose derivatives at 0 are those of either side."""
    return with_gradient_of(absolute(x), ops.where(x < 0, -x, x))


def _damped_i0(x: Value, damping: Value) -> Value:
    """`i0(x) * exp(-damping)`, which stays finite where they would not."""
    bound, powers, inverse_powers = _SERIES[x.dtype]
    x = _folded(x)
    near = far = ops.full((), 1, x.dtype)
    for k in range(powers, 0, -1):
        near = 1 + near * (x * x * (1 / (2 * k) ** 2))
    for k in range(inverse_powers, 0, -1):
        far = 1 + far * (1 / x * ((2 * k - 1) ** 2 / (8 * k)))
    far = far / sqrt(x * (2 * math.pi))
    return ops.where(x < bound, near * ops.exp(-damping), far * ops.exp(x - damping))


def i0(x: ArrayLike, /) -> Array:
    """The modified Bessel function of the first kind, of order 0."""
    x = asarray(x)
    require_kind("i0", x.dtype, "biuf")
    work = dtypes.working(dtype := inexact(x.dtype))
    result = record(_damped_i0, astype(x, work), asarray(0, work), name="i0")
    return astype(result, dtype)._as_array()


def _window(name: str, length: Any, dtype: Any, device: Any, at: Callable[[Array], Array]) -> Array:
    """`at` is an even function, over -1 to 1."""
    dtype = default_float() if dtype is None else checked(dtype)
    require_kind(name, dtype, "f")
    if type(length) is not SizeTracer and not math.isfinite(length := float(length)):
        raise InputError(f"{name}: the length cannot be {length}")
    if length <= 1:
        return ones(int(length == 1), dtype, device=device)
    steps = arange(1 - length, length, 2, dtypes.working(dtype), device=device)
    return astype(at(elementwise.abs(steps) / (length - 1)), dtype, copy=False)


def bartlett(M: int, *, dtype: Any = None, device: Any = None) -> Array:
    return _window("bartlett", M, dtype, device, lambda t: 1 - t)


def blackman(M: int, *, dtype: Any = None, device: Any = None) -> Array:
    def at(t: Array) -> Array:
        return 0.42 + 0.5 * cos(math.pi * t) + 0.08 * cos(2 * math.pi * t)

    return _window("blackman", M, dtype, device, at)


def hamming(M: int, *, dtype: Any = None, device: Any = None) -> Array:
    return _window("hamming", M, dtype, device, lambda t: 0.54 + 0.46 * cos(math.pi * t))


def hanning(M: int, *, dtype: Any = None, device: Any = None) -> Array:
    return _window("hanning", M, dtype, device, lambda t: 0.5 + 0.5 * cos(math.pi * t))


@keeps_float64
def kaiser(M: int, beta: Any, *, dtype: Any = None, device: Any = None) -> Array:
    def at(t: Array) -> Array:
        peak = record(_folded, asarray(beta, t.dtype), name="kaiser")
        # A GPU's division may leave `t` just above 1.
        heights = peak * elementwise.sqrt(maximum((1 - t) * (1 + t), 0))
        return divide(*(record(_damped_i0, x, peak, name="kaiser") for x in (heights, peak)))

    return _window("kaiser", M, dtype, device, at)
