"""Operators that draw random numbers."""

import numpy as np

from pumice import ops
from pumice.core import dtypes
from pumice.core.dtypes import DType
from pumice.core.errors import ModelError
from pumice.onnx.registry import operator
from pumice.onnx.tensors import dtype_of
from pumice.ops import Value, random
from pumice.ops.random import Stream


def seeded(stream: Stream, seed: float | None) -> Stream:
    """A node's `seed` takes the place of the session's. Calls still differ from each other."""
    return stream if seed is None else stream.seeded(int(np.float64(seed).view(np.uint64)))


def _floats(dtype: DType) -> DType:
    if not dtypes.is_float(dtype):
        raise ModelError(f"it draws floats, not {dtype}")
    return dtype


@operator("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    stream: Stream,
    dtype: int | None = None,
    mean: float = 0,
    scale: float = 1,
    seed: float | None = None,
) -> Value:
    wanted = _floats(x.dtype if dtype is None else dtype_of(dtype))
    drawn = random.normal(seeded(stream, seed), x.shape, dtypes.working(wanted))
    return ops.cast(drawn * scale + mean, wanted)
