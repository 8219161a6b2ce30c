"""The weights that interpolation gives to the elements around a point."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, DType
from pumice.core.errors import UnsupportedError
from pumice.graph.value import Value, elementwise
from pumice.ops.arithmetic import clip, convert, maximum, where


@dataclass(frozen=True)
class Triangle:
    radius: ClassVar[int] = 1

    def weight(self, distance: Value) -> Value:
        return where(distance > 1, 0, 1 - distance)  # `maximum` would split the gradient at 1


@dataclass(frozen=True)
class Cubic:
    """Keys' filter. `slope` is that at distance 1: -0.75 in PyTorch and OpenCV, -0.5 in Pillow."""

    slope: float = -0.75
    radius: ClassVar[int] = 2

    def weight(self, distance: Value) -> Value:
        # In factors, so that it is exactly 0 at 1 and at 2.
        past, left = distance - 1, maximum(2 - distance, 0)
        near = past * (((self.slope + 2) * distance - 1) * distance - 1)
        return where(distance < 1, near, self.slope * past * left * left)


Filter: TypeAlias = Triangle | Cubic


def blending_dtype(dtype: DType) -> DType:
    """The float type in which elements of `dtype` are weighted."""
    if dtypes.is_float(dtype):
        return dtypes.working(dtype)
    if dtypes.is_integer(dtype) and dtype.itemsize <= 2:
        return FLOAT32
    raise UnsupportedError(f"interpolation of {dtype} is not supported, except by the nearest")


def from_blend(x: Value, dtype: DType) -> Value:
    """Integers are rounded, and saturate where a cubic overshoots."""
    if dtypes.is_integer(dtype):
        x = clip(elementwise("round", x), *dtypes.limits(dtype))
    return convert(x, dtype)
