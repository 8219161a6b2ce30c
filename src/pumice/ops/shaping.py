"""Functions that rearrange elements."""

from collections.abc import Iterable, Sequence

from pumice.core import sizes
from pumice.core.errors import AxisError, ShapeError, UnsupportedError
from pumice.core.sizes import Size, describe, negative_part
from pumice.graph import primitives as p
from pumice.graph.value import Operand, Value, apply, constant, full, permute, reshape

MOST_PARTS = 100_000
_CONCAT_WIDTH = 4  # wider ones become a tree, which fusion can cut to fit a kernel's bindings


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise AxisError(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    ordered = sorted(normalize_axis(axis, rank) for axis in axes)
    if len(set(ordered)) < len(ordered):
        raise ShapeError(f"axes {ordered} name one axis twice")
    return tuple(ordered)


def expand_dims(x: Value, axes: Sequence[int]) -> Value:
    shape = list(x.shape)
    for axis in normalize_axes(axes, x.ndim + len(axes)):
        shape.insert(axis, 1)
    return reshape(x, tuple(shape))


def squeeze(x: Value, axes: Sequence[int]) -> Value:
    dropped = normalize_axes(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"cannot squeeze axes {list(axes)} of {describe(x.shape)}")
    return reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def slice_axis(x: Value, axis: int, start: Size, stop: Size, step: int = 1) -> Value:
    """The elements that `range(start, stop, step)` names. Nothing is clamped or wrapped."""
    distance = stop - start if step > 0 else start - stop
    length = sizes.ceil_divide(distance, abs(step)) if distance > 0 else 0
    if abs(step) > 1 and length == 1:  # a step that is never taken may be of any size
        length = step = 1
    if step == 1 and sizes.term(length) == sizes.term(x.shape[axis]):
        return x
    return apply(p.Slice(axis, start, step, length), x)


def part_count(count: Size) -> int:
    """`count`, if a tensor can be cut into as many. Each is a node of its own."""
    if count > MOST_PARTS:
        raise UnsupportedError(
            f"a tensor may be split into {MOST_PARTS:,} parts, not {sizes.current(count):,}"
        )
    return int(count)


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, x.shape[axis] - 1, -1, -1)


def pad(x: Value, widths: Sequence[tuple[Size, Size]], fill: Operand = 0) -> Value:
    """A negative width crops."""
    if any(size + sum(pair) < 0 for size, pair in zip(x.shape, widths, strict=True)):
        raise ShapeError(f"cannot crop more than there is from {describe(x.shape)}")
    added = tuple((max(before, 0), max(after, 0)) for before, after in widths)
    if any(sizes.terms(pair) != (0, 0) for pair in added):
        fill = reshape(fill, ()) if isinstance(fill, Value) else constant(fill, x.dtype)
        padded = apply(p.Pad(added), x, fill)
        x = full(padded.shape, fill, x.dtype) if x.is_empty else padded
    for axis, (before, after) in enumerate(widths):
        x = slice_axis(x, axis, -negative_part(before), x.shape[axis] + negative_part(after))
    return x


def concat(parts: Sequence[Value], axis: int) -> Value:
    axis = normalize_axis(axis, parts[0].ndim)
    others = [(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts]
    if any(other != others[0] for other in others):
        shapes = ", ".join(describe(part.shape) for part in parts)
        raise ShapeError(f"cannot concatenate {shapes} along axis {axis}")
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    while len(parts) > 1:
        runs = (parts[i : i + _CONCAT_WIDTH] for i in range(0, len(parts), _CONCAT_WIDTH))
        parts = [apply(p.Concat(axis), *run) if len(run) > 1 else run[0] for run in runs]
    return parts[0]


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([expand_dims(part, [axis]) for part in parts], axis)


def move_axis(x: Value, source: int, target: int) -> Value:
    axes = list(range(x.ndim))
    axes.insert(normalize_axis(target, x.ndim), axes.pop(normalize_axis(source, x.ndim)))
    return permute(x, axes)
