"""Random numbers from Philox. They fuse into what reads them, and are the same on every device.

The methods are those of NumPy's `Generator`. The numbers are not NumPy's.
"""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.array.core.arguments import (
    axis_of,
    common_shape,
    integer,
    require_kind,
    shape_of,
    size_of,
)
from pumice.array.core.conversion import WEAK, astype, to_array
from pumice.array.core.dtypes import checked
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.checking import unless
from pumice.array.functions.elementwise import add, multiply
from pumice.array.functions.searching import take
from pumice.array.functions.sorting import argsort
from pumice.array.lazy import offload, tracing
from pumice.array.lazy.tape import Dims
from pumice.array.transforms.draws import Counter
from pumice.core.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType
from pumice.core.errors import (
    ArgumentError,
    Error,
    InputError,
    NumberError,
    ShapeError,
    TracingError,
)
from pumice.core.sizes import Shape
from pumice.core.variates import Kind
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply

__all__ = ["Generator", "default_rng"]

_HALF = 0xFFFFFFFF


def _random(words: tuple[Value, ...], shape: Shape, *, kind: Kind, dtype: DType) -> Value:
    return apply(p.Random(kind, shape, dtype), *words)


def _high_product(a: Any, b: int) -> Any:
    """The upper 64 bits."""
    high, low = divmod(b, 2**32)
    first = (a >> 32) * low + ((a & _HALF) * low >> 32)
    second = (a & _HALF) * high + (first & _HALF)
    return (a >> 32) * high + (first >> 32) + (second >> 32)


def _parameter(x: Any, dtype: DType) -> Any:
    return x if type(x) in WEAK else to_array(x, dtype)


def _shape(name: str, size: Any, *parameters: Any) -> Dims:
    if not parameters:
        return () if size is None else shape_of(name, size)
    own = common_shape(name, *(x.shape for x in parameters if isinstance(x, Array)))
    shape = own if size is None else shape_of(name, size)
    if common_shape(name, own, shape) != shape:
        raise ShapeError(f"{name}: parameters of shape {own} do not fit size {shape}")
    return shape


def _sized(result: Array, size: Any) -> Array:
    """Only a draw with no `size` is a scalar."""
    return result if size is None else result._as_array()


def _checked(test: Callable[[Any], Any], x: Any, error: Error) -> Any:
    """A parameter, unless `test` holds for any of its elements."""
    if isinstance(x, Array):
        return unless(test, x, error)
    if test(x):
        raise error
    return x


def _scale(name: str, scale: Any) -> Any:
    return _checked(lambda x: x < 0, scale, InputError(f"{name}: the scale cannot be negative"))


class Generator:
    """`seed` is an integer from 0 to 2**64 - 1, or None for a fresh one."""

    def __init__(self, seed: int | None = None, *, device: Any = None) -> None:
        if seed is None and tracing.repeating():
            raise TracingError(
                "a generator without a seed would repeat itself under `jit` or `loop`: "
                "make it outside the function"
            )
        seed = secrets.randbits(64) if seed is None else integer("a seed", seed)
        if not 0 <= seed < 2**64:
            raise InputError(f"a seed is an integer from 0 to 2**64 - 1, got {seed}")
        self._counter, self._device = Counter(seed), offload.label(device)

    def _draw(self, kind: Kind, shape: Dims, dtype: DType) -> Array:
        words = (*self._counter.key, *self._counter.take(1))
        return record(_random, words, shape, kind=kind, dtype=dtype, device=self._device)

    def _floats(self, name: str, kind: Kind, size: Any, dtype: Any, *given: Any) -> Any:
        """The standard numbers, and then `given` in their dtype."""
        if (dtype := checked(dtype, given)) not in (FLOAT32, FLOAT64):
            raise ArgumentError(f"{name} gives float32 or float64, not {dtype}")
        parameters = [_parameter(x, dtype) for x in given]
        drawn = self._draw(kind, _shape(name, size, *parameters), dtype)
        return (drawn, *parameters) if given else _sized(drawn, size)

    def random(self, size: Any = None, dtype: Any = float) -> Array:
        """Uniform, from 0 to below 1."""
        return to_array(self._floats("random", "uniform", size, dtype))

    def standard_normal(self, size: Any = None, dtype: Any = float) -> Array:
        return to_array(self._floats("standard_normal", "normal", size, dtype))

    def standard_exponential(self, size: Any = None, dtype: Any = float) -> Array:
        return to_array(self._floats("standard_exponential", "exponential", size, dtype))

    def uniform(
        self, low: Any = 0.0, high: Any = 1.0, size: Any = None, *, dtype: Any = float
    ) -> Array:
        drawn, low, high = self._floats("uniform", "uniform", size, dtype, low, high)
        most = float(np.finfo(drawn.dtype).max)
        error = NumberError(f"uniform: high - low must be a finite {drawn.dtype}")
        span = _checked(lambda x: (abs(x) <= most) ^ True, high - low, error)  # or if it is NaN
        return _sized(add(drawn * span, low), size)

    def normal(
        self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, dtype: Any = float
    ) -> Array:
        drawn, loc, scale = self._floats("normal", "normal", size, dtype, loc, scale)
        return _sized(add(drawn * _scale("normal", scale), loc), size)

    def exponential(self, scale: Any = 1.0, size: Any = None, *, dtype: Any = float) -> Array:
        drawn, scale = self._floats("exponential", "exponential", size, dtype, scale)
        return _sized(multiply(drawn, _scale("exponential", scale)), size)

    def integers(
        self,
        low: int,
        high: int | None = None,
        size: Any = None,
        dtype: Any = INT64,
        endpoint: bool = False,
    ) -> Array:
        """From `low` to below `high`, or from 0 to below `low`. The bias is under 2**-32."""
        require_kind("integers", dtype := checked(dtype), "iu")
        low, high = (size_of("integers", x) for x in ((0, low) if high is None else (low, high)))
        span, limits = high + bool(endpoint) - low, np.iinfo(dtype)
        if span < 1 or low < limits.min or low + span - 1 > limits.max:
            raise InputError(f"integers: {dtype} has no range from {low} to {high}")
        bits = self._draw("bits", shape := _shape("integers", size), UINT64)
        chosen = bits if span == 2**64 else _high_product(bits, span)
        if 2**32 < span < 2**64:  # the carry from 64 bits more
            carried = _high_product(self._draw("bits", shape, UINT64), span)
            chosen += bits * span + carried < carried
        return _sized(astype(chosen + low % 2**64, dtype), size)

    def permutation(self, x: Any, axis: int = 0) -> Array:
        """Of the slices of `x` along `axis`, or of `range(x)`."""
        if not hasattr(x, "__len__") or not getattr(x, "ndim", 1):
            return argsort(self._draw("bits", shape_of("permutation", x), UINT64))
        x = to_array(x)
        return take(x, self.permutation(x.shape[axis_of("permutation", axis, x.ndim)]), axis)

    def shuffle(self, x: Array, axis: int = 0) -> None:
        if not isinstance(x, Array):
            raise ArgumentError(f"shuffle works in place on an Array, not a {type(x).__name__}")
        x[...] = self.permutation(x, axis)


def default_rng(seed: int | Generator | None = None, *, device: Any = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)
