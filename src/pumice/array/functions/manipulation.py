"""Functions that rearrange elements. Those that give views in NumPy do so here."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from pumice.array.core import blocks, orders
from pumice.array.core.arguments import (
    axes_of,
    axis_of,
    common_shape,
    integers,
    shape_of,
    size_of,
)
from pumice.array.core.blocks import ALL
from pumice.array.core.conversion import ArrayLike, astype, promoted, spread, to_array
from pumice.array.core.defaults import keeps_float64
from pumice.array.core.ndarray import Array
from pumice.array.core.rearranging import concatenated, permuted, require_stackable, reshaped
from pumice.array.core.recording import record
from pumice.array.core.views import layout, view_of
from pumice.array.functions import creation
from pumice.array.functions.creation import positions
from pumice.array.functions.info import ndim
from pumice.array.lazy.sizes import by_shapes
from pumice.array.lazy.tape import Dims
from pumice.core.dtypes import INT32
from pumice.core.errors import InputError, ShapeError


@by_shapes
def _restrided(shape: Dims, strides: Dims, wanted: Dims) -> Dims | None:
    """The strides that give `wanted` over the same memory, if there are any."""
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    result, left, stride = [], 1, 1
    for size in wanted[::-1]:
        while left % size:
            length, step = axes.pop()
            if left > 1 and step != stride * left:
                return None
            stride, left = step if left == 1 else stride, left * length
        result.append(stride)
        stride, left = stride * size, left // size
    return tuple(result[::-1])


@by_shapes
def _completed(old: Dims, given: Dims) -> Dims:
    size, known = math.prod(old), math.prod(n for n in given if n != -1)
    shape = tuple([size // known if n == -1 and known else n for n in given])
    if given.count(-1) > 1 or any(n < 0 for n in shape) or math.prod(shape) != size:
        raise ShapeError(f"reshape: an array of shape {old} cannot take shape {given}")
    return shape_of("reshape", shape)


def reshape(x: ArrayLike, /, shape: Any, *, copy: bool | None = None) -> Array:
    x = to_array(x)
    shape = _completed(x.shape, integers("reshape", shape))
    result = reshaped(x, shape)
    if 0 in shape:
        return result
    if copy:
        return result._like(x)
    offset, strides = layout(x)
    if (new := _restrided(x.shape, strides, shape)) is not None:
        return view_of(x, result, offset, new, box=None if x._order else blocks.whole(x.shape))
    if copy is False:
        raise InputError("reshape: these elements have no view of that shape, but copy=False")
    return result


def ravel(x: ArrayLike, /) -> Array:
    x = to_array(x)
    is_contiguous = not x.size or _restrided(x.shape, layout(x)[1], (x.size,)) == (1,)
    return reshape(x, -1, copy=None if is_contiguous else True)


def expand_dims(x: ArrayLike, /, axis: Any = 0) -> Array:
    x, added = to_array(x), integers("expand_dims", axis)
    axes = axes_of("expand_dims", added, x.ndim + len(added))
    return x[(*(None if i in axes else ALL for i in range(x.ndim + len(axes))), ...)]


def squeeze(x: ArrayLike, /, axis: Any = None) -> Array:
    x = to_array(x)
    ones = [i for i, size in enumerate(x.shape) if size == 1]
    axes = ones if axis is None else axes_of("squeeze", axis, x.ndim)
    if not set(axes) <= set(ones):
        raise ShapeError(f"squeeze: axis {axis} of shape {x.shape} is not of size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in axes])


def at_least(rank: int, arrays: Sequence[Any]) -> list[Array]:
    given = map(to_array, arrays)
    return [x if x.ndim >= rank else reshape(x, (1,) * (rank - x.ndim) + x.shape) for x in given]


def atleast_1d(x: ArrayLike, /) -> Array:
    return at_least(1, [x])[0]


def atleast_2d(x: ArrayLike, /) -> Array:
    return at_least(2, [x])[0]


def permute_dims(x: ArrayLike, /, axes: Any = None) -> Array:
    """None reverses them."""
    x = to_array(x)
    axes = axes_of("permute_dims", range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(axes) != x.ndim:
        raise ShapeError(f"permute_dims: {axes} are not the axes of shape {x.shape}")
    offset, strides = layout(x)
    result = permuted(x, axes)
    return view_of(x, result, offset, tuple([strides[i] for i in axes]), permutes=True)


def moveaxis(x: ArrayLike, /, source: Any, destination: Any) -> Array:
    x = to_array(x)
    source, destination = (axes_of("moveaxis", axes, x.ndim) for axes in (source, destination))
    if len(source) != len(destination):
        raise ShapeError(f"moveaxis: axes {source} cannot move to {destination}")
    moved = dict(zip(destination, source, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in source)
    return permute_dims(x, [moved[i] if i in moved else next(others) for i in range(x.ndim)])


def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Array:
    x = to_array(x)
    a, b = (axis_of("swapaxes", axis, x.ndim) for axis in (axis1, axis2))
    return permute_dims(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


def matrix_transpose(x: ArrayLike, /) -> Array:
    if (x := to_array(x)).ndim < 2:
        raise ShapeError(f"matrix_transpose: an array of shape {x.shape} is no matrix")
    return swapaxes(x, -1, -2)


def broadcast_to(x: ArrayLike, /, shape: Any) -> Array:
    x, shape = to_array(x), shape_of("broadcast_to", shape)
    if common_shape("broadcast_to", x.shape, shape) != shape:
        raise ShapeError(f"broadcast_to: shape {x.shape} cannot be broadcast to {shape}")
    offset, own = layout(x)
    strides = [0] * (len(shape) - x.ndim) + [s * (n > 1) for n, s in zip(x.shape, own, strict=True)]
    return view_of(x, record(spread, x, shape), offset, tuple(strides), is_writable=False)


def broadcast_shapes(*shapes: Any) -> Dims:
    return common_shape("broadcast_shapes", *(shape_of("broadcast_shapes", x) for x in shapes))


def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    given = [creation.asarray(x) for x in arrays]
    shape = common_shape("broadcast_arrays", *(x.shape for x in given))
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in given)


def diagonal(x: ArrayLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    """The diagonals lie along the last axis."""
    if (x := to_array(x)).ndim < 2:
        raise ShapeError(f"diagonal: an array of shape {x.shape} is no matrix")
    k = size_of("diagonal", offset)
    x = moveaxis(x, (axis1, axis2), (-2, -1))[..., max(-k, 0) :, max(k, 0) :]
    places, (start, strides) = positions(min(x.shape[-2:]), INT32, x.device), layout(x)
    strides = (*strides[:-2], sum(strides[-2:]))
    return view_of(x, x[..., places, places], start, strides, is_writable=False)


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """The key that takes `item` along `axis`."""
    return (*[ALL] * axis, item, ...)


def flip(x: ArrayLike, /, axis: Any = None) -> Array:
    x = to_array(x)
    axes = axes_of("flip", axis, x.ndim)
    return x[tuple(slice(None, None, -1) if i in axes else ALL for i in range(x.ndim))]


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    x = to_array(x)
    axis = axis_of("unstack", axis, x.ndim)
    return tuple(x[(*[ALL] * axis, i)] for i in range(x.shape[axis]))


def array_split(x: ArrayLike, /, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    x = to_array(x)
    axis = axis_of("split", axis, x.ndim)
    cuts: Sequence[int] = integers("split", indices_or_sections)
    if not ndim(indices_or_sections):
        if (count := cuts[0]) < 1:
            raise InputError(f"split: there cannot be {count} sections")
        size, longer = divmod(x.shape[axis], count)
        cuts = list(accumulate(size + (i < longer) for i in range(count - 1)))
    return [x[along(axis, slice(*ends))] for ends in pairwise([0, *cuts, x.shape[axis]])]


def split(x: ArrayLike, /, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = array_split(x, indices_or_sections, axis)
    if not ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        raise ShapeError(f"split: axis {axis} does not divide into {len(parts)} equal sections")
    return parts


@keeps_float64
def concat(arrays: Any, /, axis: int | None = 0, *, dtype: Any = None) -> Array:
    if not (parts := [ravel(x) if axis is None else to_array(x) for x in arrays]):
        raise InputError("concat: there are no arrays to join")
    if not parts[0].ndim:
        raise ShapeError("concat: arrays with no axes cannot be joined; `stack` them")
    axis = axis_of("concat", axis or 0, parts[0].ndim)
    parts = promoted(*parts) if dtype is None else [astype(x, dtype, copy=False) for x in parts]
    result = concatenated(parts, axis)
    if any(x._order for x in parts):
        kinds = dict.fromkeys((orders.shrunk(x.shape), x._order) for x in parts)
        result._order = orders.of_joined(axis, *kinds)
    return result


@keeps_float64
def stack(arrays: Any, /, axis: int = 0, *, dtype: Any = None) -> Array:
    parts = [to_array(x) for x in arrays]
    require_stackable(parts)
    return concat([expand_dims(x, axis) for x in parts], axis, dtype=dtype)


@keeps_float64
def vstack(arrays: Any, /, *, dtype: Any = None) -> Array:
    return concat(at_least(2, arrays), dtype=dtype)


@keeps_float64
def hstack(arrays: Any, /, *, dtype: Any = None) -> Array:
    parts = at_least(1, arrays)
    return concat(parts, int(any(x.ndim > 1 for x in parts)), dtype=dtype)


@keeps_float64
def column_stack(arrays: Any, /) -> Array:
    return concat([x if x.ndim > 1 else reshape(x, (x.size, 1)) for x in map(to_array, arrays)], 1)


def append(x: ArrayLike, /, values: Any, axis: int | None = None) -> Array:
    return concat([x, values], axis)


def roll(x: ArrayLike, /, shift: Any, axis: Any = None) -> Array:
    x, shifts = to_array(x), integers("roll", shift)
    if axis is None:
        return reshape(roll(reshape(x, -1), sum(shifts), 0), x.shape, copy=True)
    axes = [axis_of("roll", one, x.ndim) for one in integers("roll", axis)]
    (count,) = common_shape("roll", (len(shifts),), (len(axes),))
    order = x._order
    for i in range(count if x.size else 0):
        axis = axes[i % len(axes)]
        size = x.shape[axis]
        x = x[along(axis, positions(size, INT32, x.device) - shifts[i % len(shifts)] % size)]
    return creation.copy(x)._in_order(order)
