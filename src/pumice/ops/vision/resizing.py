"""Resampling on a regular grid.

Positions are quotients of integers. Floats would land just under a whole number on some devices,
and lose the fraction on a long axis.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, assert_never

from pumice.core import algebra, sizes
from pumice.core.dtypes import FLOAT32, INT32, INT64, DType
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Shape, Size, describe
from pumice.graph.value import Value, broadcast_to, constant, elementwise, full, reshape
from pumice.ops.arithmetic import absolute, clip, convert, maximum, minimum, where
from pumice.ops.indexing import arange, gather, positions
from pumice.ops.rearranging import repeat
from pumice.ops.vision.blending import Taps, along, blend_long, blend_short, blend_square, enlarge
from pumice.ops.vision.filters import Filter, Triangle, blending_dtype, from_blend

_MOST_FACTOR = 4096  # the host makes a table as long

Rounding: TypeAlias = Literal["floor", "ceil", "half_down", "half_up"]
Alignment: TypeAlias = Literal["edges", "middles", "corners", "starts", "edge_to_start"]
"""What of the result lies on what of the source.

- edges: the leading edges of the first elements, as in most image libraries
- middles: the middles of the axes; this differs from "edges" only if the length was rounded
- corners: the centres of the first elements, and those of the last
- starts: the centres of the first elements
- edge_to_start: the result's leading edge, on the centre of the source's first element
"""


@dataclass(frozen=True)
class Scale:
    """`new` elements take the place of `old` ones."""

    new: Size
    old: Size

    def reduced(self) -> "Scale":
        """A whole factor between symbolic sizes becomes a plain number."""
        new, old = sizes.term(self.new), sizes.term(self.old)
        if isinstance(factor := algebra.exact_quotient(new, old), int):
            return Scale(factor, 1)
        if isinstance(factor := algebra.exact_quotient(old, new), int):
            return Scale(1, factor)
        return self


@dataclass(frozen=True)
class Crop:
    """Where the first and last samples lie, as scalars: 0 and 1 are the source's end elements."""

    start: Value
    end: Value


@dataclass(frozen=True)
class Resampling:
    """What becomes of one axis."""

    length: Size
    scale: Scale
    placement: Alignment | Crop = "edges"


def resize_nearest(
    x: Value, axes: Mapping[int, Resampling], rounding: Rounding = "half_down", fill: float = 0
) -> Value:
    """`fill` is the result where a `Crop` leaves the source."""
    if (empty := _empty_result(x, axes)) is not None:
        return empty
    result = x
    for axis, how in axes.items():
        size = x.shape[axis]
        if _changes_nothing(size, how):
            continue
        if isinstance(how.placement, Crop):
            index = _round(_points(how.placement, size, how.length, FLOAT32), rounding)
        else:
            line = _line(how.placement, size, how).rounded(rounding)
            if (times := line.repeats()) and size * times == how.length:
                result = repeat(result, times, axis)
                continue
            index, _ = line.split((how.length,))
        result = gather(result, [clip(index, 0, size - 1)], axis)
    return _fill_outside(result, x, axes, fill, FLOAT32)


def resize(
    x: Value,
    axes: Mapping[int, Resampling],
    kernel: Filter,
    *,
    antialias: bool = False,
    exclude_outside: bool = False,
    fill: float = 0,
) -> Value:
    """Beyond its ends the source repeats its edge, or with `exclude_outside` has no weight.

    `antialias` widens the filter by as much as an axis shrinks. `fill` is the result where a
    `Crop` leaves the source.
    """
    if (empty := _empty_result(x, axes)) is not None:
        return empty
    dtype = blending_dtype(x.dtype)
    changed = {axis: how for axis, how in axes.items() if not _changes_nothing(x.shape[axis], how)}
    widened = {axis for axis, how in changed.items() if antialias and how.scale.new < how.scale.old}
    taps = {
        axis: _filter_taps(
            x.shape[axis], how, kernel, dtype, widens=axis in widened, inside=exclude_outside
        )
        for axis, how in changed.items()
    }
    regions = {axis for axis, how in changed.items() if isinstance(how.placement, Crop)}
    result, first = convert(x, dtype), min(changed, default=0)
    if kernel == Triangle() and changed.keys() == {first, first + 1} and not widened | regions:
        down, across = (_whole_factor(x.shape[axis], changed[axis]) for axis in (first, first + 1))
        if down and across:
            result = enlarge(result, first, (down, across))
        else:
            result = blend_square(result, first, taps[first], taps[first + 1])
    else:
        for axis in changed:
            # A region may be all of the batch axis, along which one image's NaN must not spread.
            blend = blend_long if axis in widened | regions else blend_short
            result = blend(result, axis, taps[axis])
    return from_blend(_fill_outside(result, x, axes, fill, dtype), x.dtype)


def resize_area(x: Value, lengths: Mapping[int, Size]) -> Value:
    """Each element is the mean of what it covers. None of the axes is empty."""
    result = convert(x, blending_dtype(x.dtype))
    for axis, length in lengths.items():
        if length != x.shape[axis]:
            result = blend_long(result, axis, _area_taps(x.shape[axis], length, result.dtype))
    return from_blend(result, x.dtype)


def _empty_result(x: Value, axes: Mapping[int, Resampling]) -> Value | None:
    shape = tuple(axes[axis].length if axis in axes else size for axis, size in enumerate(x.shape))
    if any(size < 0 for size in shape) or (x.is_empty and 0 not in shape):
        raise ShapeError(f"cannot resize {describe(x.shape)} to {describe(shape)}")
    return full(shape, 0, x.dtype) if 0 in shape else None


def _changes_nothing(size: Size, how: Resampling) -> bool:
    """Skipping such an axis also keeps a NaN from reaching the next channel, or image."""
    if isinstance(how.placement, Crop) or how.placement == "edge_to_start":
        return False
    return how.scale.new == how.scale.old and how.length == size


def _whole_factor(size: Size, how: Resampling) -> int | None:
    """The plain number of samples that evidently take the place of each element."""
    scale = how.scale.reduced()
    if how.placement != "edges" or not isinstance(scale.new, int) or sizes.term(scale.old) != 1:
        return None
    return scale.new if scale.new <= _MOST_FACTOR and how.length == size * scale.new else None


# Where the samples lie


@dataclass(frozen=True)
class _Line:
    """Sample `i` lies at `(i * step + start) / unit - 1`.

    The 1 keeps all three from being negative, where a device's division would round up.
    """

    step: Size
    start: Size
    unit: Size

    def rounded(self, rounding: Rounding) -> "_Line":
        """The line whose floors are the roundings of this one."""
        unit = self.unit
        shift = {"floor": 0, "ceil": 2 * unit - 1, "half_down": unit - 1, "half_up": unit}[rounding]
        return _Line(2 * self.step, 2 * self.start + shift, 2 * unit)

    def repeats(self) -> int | None:
        """The `n` for which the floor of sample `i` is `i // n`, if there evidently is one."""
        step, start, unit = self.step, self.start, self.unit
        if not (isinstance(step, int) and isinstance(start, int) and isinstance(unit, int)):
            return None
        return unit // step if 0 <= start - unit < step and unit % step == 0 else None

    def split(self, shape: Shape, dtype: DType = FLOAT32) -> tuple[Value, Value]:
        """The floor of each sample's position, and the fraction that is left.

        Samples run along the last axis. To broadcast these later would take further kernels.
        """
        length = shape[-1]
        greatest = length * self.step + self.start + self.unit
        if greatest >= 2**63:
            raise UnsupportedError("a scale this far from 1 is not supported")
        whole = INT32 if greatest < 2**31 else INT64
        step, start, unit = (  # a symbolic size has 32 bits on the device
            constant(size if size < 2**31 else int(size), whole)
            for size in (self.step, self.start, self.unit)
        )
        numerator = broadcast_to(arange(length, whole), shape) * step + start
        quotient = numerator / unit
        fraction = convert(numerator - quotient * unit, dtype) / convert(unit, dtype)
        return convert(quotient, INT32) - 1, fraction


def _line(alignment: Alignment, size: Size, how: Resampling) -> _Line:
    scale = how.scale.reduced()
    new, old = scale.new, scale.old
    match alignment:
        case "edges":
            return _Line(2 * old, old + new, 2 * new)
        case "middles":
            return _Line(2 * old, old + new + size * new - how.length * old, 2 * new)
        case "corners" if how.length == 1:
            return _Line(0, 1, 1)
        case "corners":
            return _Line(size - 1, how.length - 1, how.length - 1)
        case "starts":
            return _Line(old, new, new)
        case "edge_to_start":
            return _Line(2 * old, old + 2 * new, 2 * new)
    assert_never(alignment)


def _points(region: Crop, size: Size, length: Size, dtype: DType) -> Value:
    start, end = (convert(bound, dtype) * (size - 1) for bound in (region.start, region.end))
    if length == 1:
        return reshape((start + end) * 0.5, (1,))
    between = start + arange(length, dtype) * (end - start) / (length - 1)
    return where(arange(length) < length - 1, between, end)  # rounding must not push it outside


def _split(points: Value) -> tuple[Value, Value]:
    points = clip(points, -(2**30), 2**30)
    below = elementwise("floor", points)
    return convert(below, INT32), points - below


def _round(points: Value, rounding: Rounding) -> Value:
    below, fraction = _split(points)
    if rounding == "floor":
        return below
    up = {"ceil": fraction > 0, "half_down": fraction > 0.5, "half_up": fraction >= 0.5}[rounding]
    return where(up, below + 1, below)


def _fill_outside(
    result: Value, x: Value, axes: Mapping[int, Resampling], fill: float, dtype: DType
) -> Value:
    for axis, how in axes.items():
        if isinstance(how.placement, Crop):
            points = _points(how.placement, x.shape[axis], how.length, dtype)
            inside = (points >= 0) & (points <= x.shape[axis] - 1)
            result = where(along(inside, axis, x.ndim), result, fill)
    return result


# Weights


def _filter_taps(
    size: Size, how: Resampling, kernel: Filter, dtype: DType, *, widens: bool, inside: bool
) -> Taps:
    scale = how.scale.reduced()
    reach = sizes.ceil_divide(kernel.radius * scale.old, scale.new) if widens else kernel.radius
    shape = (2 * reach, how.length)
    if isinstance(how.placement, Crop):
        below, fraction = _split(_points(how.placement, size, how.length, dtype))
    else:
        below, fraction = _line(how.placement, size, how).split(shape, dtype)
    steps = broadcast_to(positions(shape[0], 0, 2), shape) - (reach - 1)
    index, distance = below + steps, absolute(convert(steps, dtype) - fraction)
    weights = kernel.weight(distance * scale.new / scale.old if widens else distance)
    if inside:
        weights = where((index >= 0) & (index < size), weights, 0)
    taps = Taps(clip(index, 0, size - 1), weights)
    return taps.normalized() if widens or inside else taps


def _area_taps(size: Size, length: Size, dtype: DType) -> Taps:
    shape = (sizes.ceil_divide(size, length) + 1, length)
    first, start = _Line(size, length, length).split(shape, dtype)
    steps, span = broadcast_to(positions(shape[0], 0, 2), shape), full(shape, size, dtype) / length
    near = convert(steps, dtype) - start
    covered = maximum(minimum(near + 1, span) - maximum(near, 0), 0)
    return Taps(minimum(first + steps, size - 1), covered / span)
