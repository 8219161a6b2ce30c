"""Operators that draw random numbers."""

import numpy as np

from pumice import ops
from pumice.core import dtypes
from pumice.core.dtypes import BOOL, FLOAT32, INT32, DType
from pumice.core.errors import InputError, ModelError, ShapeError
from pumice.graph.host import host_number
from pumice.onnx.operators.shaping import Ints
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value, random
from pumice.ops.random import Stream


def _seeded(stream: Stream, seed: float | None) -> Stream:
    """A node's `seed` takes the place of the session's. Calls still differ from each other."""
    return stream if seed is None else stream.seeded(int(np.float64(seed).view(np.uint64)))


def _dtype(attribute: int | None, default: DType) -> DType:
    return default if attribute is None else dtype_of(attribute)


def _floats(dtype: DType) -> DType:
    if not dtypes.is_float(dtype):
        raise ModelError(f"it draws floats, not {dtype}")
    return dtype


def _template(shape: Ints) -> Value:
    if any(size < 0 for size in shape):
        raise ShapeError(f"{list(shape)} is not a shape")
    return ops.full(tuple(shape), 0, FLOAT32)


@operator("RandomNormalLike")
def normal_like(
    x: Value,
    *,
    stream: Stream,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    wanted = _floats(_dtype(dtype, x.dtype))
    drawn = random.normal(_seeded(stream, seed), x.shape, dtypes.working(wanted))
    return ops.cast(drawn * scale + mean, wanted)


@operator("RandomNormal")
def normal(
    *,
    stream: Stream,
    shape: Ints,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    like = _template(shape)
    return normal_like(like, stream=stream, dtype=dtype, mean=mean, scale=scale, seed=seed)


@operator("RandomUniformLike")
def uniform_like(
    x: Value,
    *,
    stream: Stream,
    dtype: int | None = None,
    high: float = 1,
    low: float = 0,
    seed: float | None = None,
) -> Value:
    wanted = _floats(_dtype(dtype, x.dtype))
    drawn = random.uniform(_seeded(stream, seed), x.shape, dtypes.working(wanted))
    # Rounding must not reach `high`: the log of 1 - u would be infinite.
    last = float(np.nextafter(np.array(high, wanted), np.array(low, wanted)))
    return ops.cast(ops.clip(drawn * (high - low) + low, *sorted((low, last))), wanted)


@operator("RandomUniform")
def uniform(
    *,
    stream: Stream,
    shape: Ints,
    dtype: int | None = None,
    high: float = 1,
    low: float = 0,
    seed: float | None = None,
) -> Value:
    return uniform_like(_template(shape), stream=stream, dtype=dtype, high=high, low=low, seed=seed)


@operator("Bernoulli")
def bernoulli(
    chances: Value, *, stream: Stream, dtype: int | None = None, seed: float | None = None
) -> Value:
    return ops.cast(random.bernoulli(_seeded(stream, seed), chances), _dtype(dtype, chances.dtype))


@operator("Multinomial")
def multinomial(
    logits: Value,
    *,
    stream: Stream,
    dtype: int | None = None,
    sample_size: int = 1,
    seed: float | None = None,
) -> Value:
    drawn = random.categorical(_seeded(stream, seed), logits, sample_size)
    return ops.cast(drawn, _dtype(dtype, INT32))


@operator("Dropout", since=12)
def dropout(
    x: Value,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    stream: Stream,
    seed: int | None = None,
) -> list[Value]:
    if training is None or not host_number(training):
        return no_dropout(x)
    share = 0.5 if ratio is None else host_number(ratio)
    if not 0 <= share < 1:
        raise InputError(f"the ratio must be at least 0 and less than 1, not {share}")
    kept = random.uniform(_seeded(stream, seed), x.shape) >= share
    return [x * ops.convert(kept, x.dtype) * (1 / (1 - share)), kept]


@operator("Dropout", since=10, until=11)
def no_dropout(x: Value, *, ratio: float = 0.5) -> list[Value]:
    return [x, ops.full(x.shape, True, BOOL)]


@operator("Dropout", until=9)
def no_dropout_with_float_mask(x: Value, *, ratio: float = 0.5) -> list[Value]:
    return [x, ops.full(x.shape, 1, x.dtype)]
