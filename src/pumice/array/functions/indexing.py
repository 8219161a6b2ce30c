"""NumPy's indexing: `x[key]` and `x[key] = value`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice import ops
from pumice.array.core import blocks, views
from pumice.array.core.arguments import common_shape
from pumice.array.core.blocks import ALL
from pumice.array.core.conversion import astype, spread, to_array
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import array_of, record
from pumice.array.functions.creation import arange, copy
from pumice.array.functions.manipulation import permute_dims, reshape
from pumice.array.functions.searching import nonzero, where
from pumice.array.lazy import bounding, tracing
from pumice.array.lazy.tape import Dims
from pumice.core import sizes
from pumice.core.dtypes import BOOL, INT64
from pumice.core.errors import ArgumentError, InputError, OutOfRangeError, ShapeError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, by_parts
from pumice.ops.indexing import flat_positions, scatter
from pumice.ops.sorting import argsort


class _Picking(NamedTuple):
    """The part of a key that is arrays, over a view that the rest of it has made."""

    view: Array
    axis: int
    indices: list[Array]
    is_distinct: bool
    """Whether no element can be named twice."""
    is_checked: bool


def get(x: Array, key: Any) -> Array:
    items, has_arrays = _items(x, key)
    if not has_arrays:
        is_view = type(key) is slice or len(items) != len(x._node.shape) or _spans(items)
        return _basic(x, items, is_view=is_view)
    view, axis, indices, *_ = _picking(x, items)
    result = record(_index, view, indices, axis=axis)
    if not result.ndim and not any(item is Ellipsis for item in items):
        return result
    is_by_numbers = all(x.dtype != BOOL and x._is_scalar for x in items if type(x) is Array)
    return _as_view(x, items, result) if is_by_numbers and result.size else result._as_array()


def _as_view(x: Array, items: Sequence[Any], result: Array) -> Array:
    """In NumPy an index that was computed is a scalar, which gives a view."""
    shifts, axis, strides = [], 0, views.layout(x)[1]
    for item in items:
        if type(item) is Array:  # picking it from all positions checks it
            shifts.append(arange(x.shape[axis])[item] * strides[axis])
        axis += x.ndim - sum(map(_axes_taken, items)) if item is Ellipsis else _axes_taken(item)
    first = _basic(x, [0 if type(item) is Array else item for item in items], is_view=True)
    return views.shifted(result, first, sum(shifts[1:], shifts[0]))


def put(x: Array, key: Any, value: Any) -> None:
    if x._is_scalar:
        return _through_array(put, x, key, value)
    with views.assigning:
        _put(x, key, value.item() if isinstance(value, np.floating) else value)


def add_at(x: Array, key: Any, value: Any) -> None:
    """As `x[key] += value`, where an element that is named several times gets each value."""
    if x._is_scalar:
        return _through_array(add_at, x, key, value)
    items, has_arrays = _items(x, key)
    with views.assigning:
        if not has_arrays:
            return _put(x, key, get(x, key) + value)
        view, axis, indices, *_ = _picking(x, items)
        value = _fitted(to_array(value, x.dtype), record(_index, view, indices, axis=axis).shape)
        result = record(_index_add, view, indices, value, axis=axis, is_update=True)
        views.assign_all([(view, result)], waits=True)


def _through_array(change: Callable[[Array, Any, Any], None], x: Array, *arguments: Any) -> None:
    """The standard lets a scalar be assigned to, but it has no views to do that through."""
    with views.assigning:
        change(array := copy(x), *arguments)
        views.assign(x, array)


def _put(x: Array, key: Any, value: Any) -> None:
    items, has_arrays = _items(x, key)
    if type(value) is not Array or value._node.dtype != x._node.dtype:
        value = to_array(value, x.dtype, device=None if isinstance(value, Array) else x.device)
    if not has_arrays:
        _put_basic(x, items, value)
    elif len(items) == 1 and items[0].dtype == BOOL and value.size == 1:
        mask = items[0]
        _require_mask(mask, x.shape, 0)
        mask = reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
        views.assign(x, where(mask, reshape(value, ()), x))
    else:
        view, axis, indices, is_distinct, is_checked = _picking(x, items)
        value = _fitted(value, record(_index, view, indices, axis=axis).shape)
        in_order = not is_distinct and value.size > 1
        result = record(
            _index_assign, view, indices, value, axis=axis, in_order=in_order, is_update=True
        )
        if is_checked:
            views.assign(view, result)
        else:
            views.assign_all([(view, result)], waits=True)  # an error leaves x whole


def _put_basic(x: Array, items: Sequence[Any], value: Array) -> None:
    if x._view is None and views.base_of(value) is not x:  # the usual case, which needs no view
        block = blocks.select(x._node.shape, views.layout(x)[1], items)
        if block.is_dense and 0 < math.prod(block.shape) < x._node.count:
            node = blocks.written(x.node, block, _fitted(value, block.shape).node)
            return views.assign(x, array_of(node, is_update=True))
    whole = all(item is Ellipsis or item == ALL for item in items)
    target = x if whole else _basic(x, items, is_view=True)
    if not views.is_same_place(target, value):  # as after `x[1:] += 1`
        views.assign(target, record(spread, _fitted(value, target.shape), target.shape))


def _fitted(value: Array, shape: Dims) -> Array:
    if not (given := value._node.shape) or (len(given) == len(shape) and given == shape):
        return value
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
    pairs = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ShapeError(f"cannot assign an array of shape {given} to elements of shape {shape}")
    return value


def _spans(items: Sequence[Any]) -> bool:
    """Integers alone give a number, which NumPy copies."""
    return not {int}.issuperset([item.__class__ for item in items])


def _items(x: Array, key: Any) -> tuple[list[Any], bool]:
    """The parts of `key`, and whether any is an array."""
    if type(key) in (int, slice) and x._node.shape:
        return [key], False
    items, has_arrays, axes, ellipses = [], False, 0, 0
    for item in key if isinstance(key, tuple) else (key,):
        if item.__class__ is int or type(item) is slice:
            axes += 1
        elif item is Ellipsis:
            ellipses += 1
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            item, axes = int(item), axes + 1
        elif item is not None:
            item = _as_index(item)
            has_arrays |= type(item) is Array
            axes += _axes_taken(item)
        items.append(item)
    if ellipses > 1:
        raise OutOfRangeError("an index can have only one ellipsis")
    if axes > x.ndim:
        raise OutOfRangeError(f"too many indices: {axes} for an array of dimension {x.ndim}")
    return items, has_arrays


def _as_index(item: Any) -> Array | int:
    if not isinstance(item, Array | np.ndarray | bool) and hasattr(item, "__index__"):
        return operator.index(item)
    try:
        index = to_array(item)
    except (ArgumentError, InputError):
        index = None
    if index is not None and not index.size and isinstance(item, list | tuple | range):
        return astype(index, INT64)
    if index is None or index.dtype.kind not in "biu":
        found = f"an array of {item.dtype}" if hasattr(item, "dtype") else repr(item)
        raise OutOfRangeError(
            "an index is made of integers, slices, `...`, None, and arrays of integers or bools; "
            f"got {found}"
        )
    is_known = isinstance(index.node.data, np.ndarray) and not tracing.active.get()
    return int(index) if is_known and index._is_scalar and index.dtype != BOOL else index


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    return item.ndim if type(item) is Array and item.dtype == BOOL else 1


def _basic(x: Array, items: Sequence[Any], *, is_view: bool) -> Array:
    node, (offset, strides) = x.node, views.layout(x)
    block = blocks.select(node.shape, strides, items)
    result = array_of(blocks.read(node, block))
    bounding.watch(result._node)
    if not is_view:
        return result
    box = block if block.is_dense else None
    return views.view_of(x, result._as_array(), offset + block.offset, block.strides, box=box)


def _require_mask(mask: Array, shape: Dims, axis: int) -> None:
    if mask.shape != shape[axis : axis + mask.ndim]:
        raise OutOfRangeError(
            f"a mask of shape {mask.shape} does not match shape {shape} from axis {axis} on"
        )


def _picking(x: Array, items: Sequence[Any]) -> _Picking:
    basic: list[Any] = []
    picked: dict[int, Array] = {}
    """By the axis of the view."""
    places, axis, is_checked, is_distinct = [], 0, True, False
    for place, item in enumerate(items):
        if type(item) is not Array and item.__class__ is not int:
            count = x.ndim - sum(map(_axes_taken, items)) if item is Ellipsis else 1
            basic += [ALL if item is Ellipsis else item] * count
            axis += 0 if item is None else count
            continue
        places.append(place)
        index = to_array(item)
        if index.dtype != BOOL:
            is_checked &= _check(index, axis, x.shape[axis])
            picked[len(basic)], basic, axis = index, [*basic, ALL], axis + 1
        else:
            _require_mask(index, x.shape, axis)
            found = nonzero(index if index.ndim else index[None])
            picked.update(enumerate(found, len(basic)))
            basic += [ALL] * index.ndim if index.ndim else [None]
            axis += index.ndim
            is_distinct = True
    try:
        shape = common_shape("index", *(index.shape for index in picked.values()))
    except ShapeError as error:
        raise OutOfRangeError(str(error)) from None
    is_distinct = math.prod(shape) < 2 or (is_distinct and len(places) == 1)
    view = x if all(item == ALL for item in basic) else _basic(x, basic, is_view=True)
    axis = min(picked)
    if places[-1] - places[0] >= len(places):  # apart, their axes come first
        others = [other for other in range(view.ndim) if other not in picked]
        view, axis = permute_dims(view, [*picked, *others]), 0
    return _Picking(view, axis, list(picked.values()), is_distinct, is_checked)


def _check(index: Array, axis: int, size: int) -> bool:
    """Whether it could be checked now. A kernel checks what is not on the host."""
    data = index.node.data
    if not isinstance(data, np.ndarray) or tracing.active.get():
        return False
    for extreme in (int(data.min()), int(data.max())) if data.size else ():
        if not -size <= extreme < size:
            raise blocks.out_of_bounds(extreme, axis, size)
    return True


def _index(x: AnyValue, indices: Sequence[Value], *, axis: int) -> AnyValue:
    return by_parts(lambda part: ops.gather(part, indices, axis), x)


def _index_add(x: AnyValue, indices: Sequence[Value], value: AnyValue, *, axis: int) -> AnyValue:
    return by_parts(lambda old, new: scatter(old, indices, new, axis, function="add"), x, value)


def _index_assign(
    x: AnyValue, indices: Sequence[Value], value: AnyValue, *, axis: int, in_order: bool
) -> AnyValue:
    mask = None
    if in_order:  # of the values for one element, the last is stored
        places = ops.gather(flat_positions(x.shape[axis : axis + len(indices)]), indices)
        order = argsort(flat := ops.reshape(places, (sizes.product(places.shape),)), 0)
        ranked = ops.gather(flat, [order])
        is_last = ~ops.elementwise("equal", ranked, ops.pad(ranked, [(-1, 1)], -1))
        mask = ops.reshape(
            scatter(ops.full(flat.shape, False, BOOL), [order], is_last), places.shape
        )
    return by_parts(lambda old, new: scatter(old, indices, new, axis, mask=mask), x, value)
