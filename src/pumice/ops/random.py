"""Random numbers, from Philox: each is a function of a stream and a position."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, FLOAT64, UINT32, DType
from pumice.core.errors import ShapeError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.value import Value, constant, elementwise, reshape
from pumice.ops.arithmetic import cast, convert, exp, log, sqrt, where
from pumice.ops.indexing import arange
from pumice.ops.reduction import reduce
from pumice.ops.scan import scan
from pumice.ops.shaping import expand_dims, slice_axis


@dataclass(frozen=True)
class Stream:
    """Scalars of uint32. Streams that differ in any of them are independent."""

    key: tuple[Value, Value]
    call: Value
    path: Value

    def branch(self, label: Value | int) -> Stream:
        """Another stream for each label: a node, a step of a loop, or one of several draws."""
        label = cast(label, UINT32) if isinstance(label, Value) else constant(label, UINT32)
        return replace(self, path=elementwise("philox", self.path, label, 0, 0, 0, 0, 0))

    def seeded(self, seed: int) -> Stream:
        low, high = (constant(seed >> shift & 0xFFFFFFFF, UINT32) for shift in (0, 32))
        return replace(self, key=(low, high))

    def bits(self, shape: Shape) -> Value:
        """Uniform uint32. They are the same on every device."""
        count = sizes.product(shape)
        blocks = sizes.ceil_divide(count, 4)
        counter = (reshape(arange(blocks, UINT32), (blocks, 1)), self.call, self.path, 0)
        words = elementwise("philox", *counter, *self.key, arange(4, UINT32))
        return reshape(slice_axis(reshape(words, (4 * blocks,)), 0, 0, count), shape)


def uniform(stream: Stream, shape: Shape, dtype: DType = FLOAT32) -> Value:
    """From 0 up to but not including 1, in float32 or float64."""
    coarse = cast(elementwise("shift_right", stream.bits(shape), 8), dtype) * 2.0**-24
    if dtype != FLOAT64:
        return coarse
    return (
        coarse + cast(elementwise("shift_right", stream.branch(0).bits(shape), 3), dtype) * 2.0**-53
    )


def normal(stream: Stream, shape: Shape, dtype: DType = FLOAT32) -> Value:
    """Box and Muller's transform, in float32 or float64."""
    radial, angular = (uniform(stream.branch(label), shape, dtype) for label in (1, 2))
    return sqrt(-2 * log(1 - radial)) * elementwise("cos", 2 * math.pi * angular)


def bernoulli(stream: Stream, chances: Value) -> Value:
    dtype = dtypes.working(chances.dtype)
    return uniform(stream, chances.shape, dtype) < convert(chances, dtype)


def categorical(stream: Stream, logits: Value, count: Size) -> Value:
    """`count` classes for each row of `logits`, as int32."""
    if logits.ndim != 2 or logits.shape[1] == 0 or count < 0:
        raise ShapeError(f"cannot draw {count} classes from logits of {describe(logits.shape)}")
    logits = expand_dims(convert(logits, dtypes.working(logits.dtype)), [1])
    weights = exp(logits - reduce("maximum", logits, [2]))
    points = uniform(stream, (logits.shape[0], count, 1), logits.dtype) * reduce(
        "add", weights, [2]
    )
    # A parallel scan rounds unevenly, so even a class of no weight may seem to have a share.
    reached = (scan("add", weights, 2, exclusive=True) <= points) & (weights > 0)
    return reduce("maximum", where(reached, arange(logits.shape[2]), 0), [2], keepdims=False)
