"""Operators that make tensors, measure them, or rearrange them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from pumice import ops
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32, FLOAT64, INT64
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph.host import host_number, host_sizes
from pumice.graph.value import broadcast_shapes
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.borders import Border, extend
from pumice.ops.shaping import MOST_PARTS, part_count

Ints = Sequence[int]
_BORDERS: dict[str, Border] = {"edge": "edge", "reflect": "reflect", "wrap": "wrap"}


def given_ints(attribute: Ints | None, operand: Value | None) -> list[int] | None:
    """A list that older opsets have as an attribute, and newer ones as an input."""
    if operand is not None:
        return [int(size) for size in host_sizes(operand)]
    return None if attribute is None else list(attribute)


def trailing_axes(x: Value, axis: int) -> range:
    return range(ops.normalize_axis(axis, x.ndim), x.ndim)


def along_channels(vector: Value, x: Value) -> Value:
    """Line `vector` up with axis 1 of `x`."""
    return ops.reshape(vector, (x.shape[1], *[1] * (x.ndim - 2)))


def _shape(operand: Value) -> tuple[Size, ...]:
    shape = tuple(host_sizes(operand))
    if any(size < 0 for size in shape):
        raise ShapeError(f"{describe(shape)} is not a shape")
    return shape


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Constant")
def constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    numbers = (
        (value_float, FLOAT32),
        (value_floats, FLOAT32),
        (value_int, INT64),
        (value_ints, INT64),
    )
    given = [ops.constant(data, dtype) for data, dtype in numbers if data is not None]
    (result,) = filter(None, [value, sparse_value, *given])
    return result


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = ops.constant(0, FLOAT32) if value is None else ops.reshape(value, ())
    return ops.full(_shape(shape), fill, fill.dtype)


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    step = host_number(delta)
    if step == 0:
        raise ShapeError("the step of a range cannot be 0")
    wide = dtypes.working(start.dtype)
    first, stride = (ops.cast(ops.reshape(x, ()), wide) for x in (start, delta))
    if not dtypes.is_float(start.dtype):
        count = -((host_sizes(start)[0] - host_sizes(limit)[0]) // int(step))
        return ops.cast(first + ops.arange(max(count, 0), wide) * stride, start.dtype)
    # With such steps, the span can overflow although every element fits. Half of it cannot.
    is_huge = abs(step) > float(np.finfo(wide).max) / 2**32
    # As in onnxruntime and NumPy. A narrower difference may round past a whole step.
    low, high = ops.cast(start, FLOAT64), ops.cast(limit, FLOAT64)
    span, step = (0.5 * high - 0.5 * low, 0.5 * step) if is_huge else (high - low, step)
    if abs(math.frexp(step)[0]) == 0.5:  # only a power of two divides exactly on every device
        (count,) = host_sizes(ops.cast(ops.elementwise("ceil", span / step), INT64))
    else:
        count = math.ceil(host_number(span) / step)
    steps = ops.arange(max(count, 0), wide)
    result = 2 * (0.5 * first + steps * (0.5 * stride)) if is_huge else first + steps * stride
    return ops.cast(result, start.dtype)


@operator("Shape")
def shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.constant(x.shape[start:end], INT64)


@operator("Size")
def size(x: Value) -> Value:
    return ops.constant(sizes.product(x.shape), INT64)


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = host_sizes(shape)
    problem = ShapeError(f"cannot reshape {describe(x.shape)} to {describe(wanted)}")
    if not allowzero:
        if any(size == 0 for size in wanted[x.ndim :]):
            raise problem
        wanted = [x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted)]
    open_axes = [axis for axis, size in enumerate(wanted) if size < 0]
    if open_axes:
        known = -sizes.product(wanted)
        if len(open_axes) > 1 or wanted[open_axes[0]] != -1 or known == 0:
            raise problem
        wanted[open_axes[0]] = sizes.product(x.shape) // known
    if sizes.product(wanted) != sizes.product(x.shape):
        raise problem
    return ops.reshape(x, tuple(wanted))


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else ops.normalize_axis(axis, x.ndim)
    return ops.reshape(x, (sizes.product(x.shape[:axis]), sizes.product(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, operand: Value | None = None, *, axes: Ints | None = None) -> Value:
    given = given_ints(axes, operand)
    return ops.squeeze(x, given or [axis for axis, size in enumerate(x.shape) if size == 1])


@operator("Unsqueeze")
def unsqueeze(x: Value, operand: Value | None = None, *, axes: Ints | None = None) -> Value:
    return ops.expand_dims(x, given_ints(axes, operand) or [])


@operator("Transpose")
def transpose(x: Value, *, perm: Ints | None = None) -> Value:
    return ops.permute(x, range(x.ndim)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast_to(x, broadcast_shapes(x.shape, _shape(shape)))


@operator("Concat")
def concat(first: Value, *others: Value, axis: int) -> Value:
    return ops.concat([first, *others], axis)


@operator("Split")
def split(
    x: Value,
    operand: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Ints | None = None,
    num_outputs: int | None = None,
) -> list[Value]:
    axis = ops.normalize_axis(axis, x.ndim)
    total, count = x.shape[axis], part_count(num_outputs or outputs)
    lengths: Sequence[Size] | None = split if operand is None else host_sizes(operand, MOST_PARTS)
    if not lengths:
        share = sizes.ceil_divide(total, count)
        lengths = [min(share, max(total - i * share, 0)) for i in range(count)]
    if sum(lengths) != total or any(length < 0 for length in lengths):
        raise ShapeError(f"cannot split a size of {sizes.current(total)} into {describe(lengths)}")
    return [ops.slice_axis(x, axis, *ends) for ends in pairwise([0, *accumulate(lengths)])]


@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
) -> Value:
    return _pad(x, host_sizes(pads), 0 if fill is None else fill, given_ints(None, axes), mode)


@operator("Pad", until=10)
def pad_by_attributes(x: Value, *, pads: Ints, value: float = 0, mode: str = "constant") -> Value:
    return _pad(x, pads, value, None, mode)


def _pad(
    x: Value, pads: Sequence[Size], fill: Value | float, axes: Ints | None, mode: str
) -> Value:
    if mode != "constant" and mode not in _BORDERS:
        raise ModelError(f"{mode!r} is not a mode of padding")
    axes = range(x.ndim) if axes is None else axes
    if len(pads) != 2 * len(axes):
        raise ModelError(f"{len(pads)} widths cannot pad {len(axes)} axes")
    widths: list[tuple[Size, Size]] = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[ops.normalize_axis(axis, x.ndim)] = before, after
    return ops.pad(x, widths, fill) if mode == "constant" else extend(x, widths, _BORDERS[mode])
