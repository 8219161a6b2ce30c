"""Which axes of an array are an image's, and what its dtype means."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypeVar

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.conversion import ArrayLike
from pumice.array.core.ndarray import Array
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, DType
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.core.sizes import Size
from pumice.graph.value import Value
from pumice.ops.vision.filters import from_blend

Layout: TypeAlias = Literal["HWC", "CHW", "HW"]
Widths: TypeAlias = tuple[Size, Size]
T = TypeVar("T")

_MOST_AXES = 16  # the functions add some of their own
_VECTOR = 4  # the elements that a thread moves at once


@dataclass(frozen=True)
class Axes:
    """Those before them all are the batch."""

    height: int
    channel: int | None

    @property
    def width(self) -> int:
        return self.height + 1

    @property
    def space(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def has_channels_last(self) -> bool:
        return self.channel == self.width + 1

    def batch(self, shape: tuple[T, ...]) -> tuple[T, ...]:
        return shape[: self.height - (self.channel == self.height - 1)]

    def size(self, shape: tuple[T, ...]) -> tuple[T, T]:
        return shape[self.height], shape[self.width]

    def channels(self, shape: tuple[T, ...]) -> T | int:
        return 1 if self.channel is None else shape[self.channel]

    def resized(self, shape: tuple[T, ...], size: tuple[T, T]) -> tuple[T, ...]:
        return (*shape[: self.height], *size, *shape[self.width + 1 :])

    def padding(self, rank: int, widths: Sequence[Widths]) -> tuple[Widths, ...]:
        """For each of `rank` axes, from those for the height and the width."""
        return self.resized(((0, 0),) * rank, (widths[0], widths[1]))


def real_array(name: str, given: ArrayLike, kinds: str = "biuf") -> Array:
    try:
        x = xp.asarray(given)
    except (ArgumentError, InputError) as error:
        raise type(error)(f"{name}: this {type(given).__name__} is no array: {error}") from None
    require_kind(name, x.dtype, kinds)
    return x


def images(name: str, x: ArrayLike, layout: Layout) -> tuple[Array, Axes]:
    if layout not in ("HWC", "CHW", "HW"):
        raise InputError(
            f"{name}: the layout is 'HWC', 'CHW' or 'HW', not {layout!r}; "
            "any axes before those are the batch"
        )
    x = real_array(name, x)
    if not 2 <= x.ndim <= _MOST_AXES:
        raise ShapeError(f"{name}: images have 2 to {_MOST_AXES} axes, not the shape {x.shape}")
    letters = "HW" if x.ndim == 2 else layout
    first = x.ndim - len(letters)
    if 0 in x.shape[first:]:
        raise ShapeError(f"{name}: images of shape {x.shape}, as {letters}, have no pixels")
    channel = first + letters.index("C") if "C" in letters else None
    return x, Axes(first + letters.index("H"), channel)


def float_dtype(name: str, dtype: DType) -> DType:
    """The one that pixels of `dtype` are computed in. It holds each of them exactly."""
    if dtypes.is_float(dtype):
        return dtypes.working(dtype)
    if dtypes.is_integer(dtype) and dtype.itemsize <= 2:
        return FLOAT32
    raise ArgumentError(f"{name} takes floats, or integers of up to 16 bits, not {dtype}")


def white(dtype: DType) -> float:
    return 1 if dtypes.is_float(dtype) else dtypes.limits(dtype)[1]


def as_pixels(x: Value, dtype: DType) -> Value:
    """Integers are rounded and saturate, and are 0 for NaN."""
    if dtypes.is_float(dtype):
        return ops.cast(x, dtype)
    return from_blend(ops.where(ops.elementwise("isnan", x), 0, x), dtype)


def evident_width(width: Size) -> Size:
    """The same number, in a form from which a kernel can tell that rows are whole vectors."""
    return width // _VECTOR * _VECTOR if width % _VECTOR == 0 else width


def with_fixed_channels(x: Value, axes: Axes) -> Value:
    """Compiles in the number of interleaved channels, which spares each thread a division."""
    return ops.reshape(x, (*x.shape[:-1], int(x.shape[-1]))) if axes.has_channels_last else x


def vectorized(x: Value, axes: Axes) -> Value:
    """The same images, with as much of their shape compiled in as vector accesses need."""
    x, (height, width) = with_fixed_channels(x, axes), axes.size(x.shape)
    return ops.reshape(x, axes.resized(x.shape, (height, evident_width(width))))
