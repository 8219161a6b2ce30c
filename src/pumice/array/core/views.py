"""Views and assignment. Nodes never change, so an assignment gives an array another node.

A view knows where its elements lie in its base, as NumPy's does. Assigning to it makes a new base,
and it reads the base again when that has changed.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from pumice import ops
from pumice.array.core import blocks, orders
from pumice.array.core.blocks import Block
from pumice.array.core.conversion import astype
from pumice.array.core.ndarray import Array, ArrayView
from pumice.array.core.rearranging import permuted, reshaped, unpermuted
from pumice.array.core.recording import Offset, array_of, record
from pumice.array.lazy import bounding, execution, running, tracing
from pumice.array.lazy.tape import AUTO, Dims, Node, common_device
from pumice.core import sizes
from pumice.core.dtypes import INT32, INT64, NDArray
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.core.interrupts import deferred
from pumice.core.sizes import Shape, Size
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, Complex, by_parts
from pumice.ops.indexing import flatten, scatter

assigning = threading.RLock()
"""An assignment reads all of its base. Without this, one thread's would undo another's."""
_NOTHING = np.zeros(1, np.uint8)  # only addresses are taken from it


def follow(array: Array, view: ArrayView) -> Node:
    """Read the base again, since it has changed."""
    seen = view.base.node.serial
    node = record(_strided, _laid_out(view), array.shape, *_place(view)).node
    if trace := tracing.outermost():
        trace.inspected.add(id(array))
    else:
        array._own(node)
        view.seen = seen
    return node


def _written(view: ArrayView, value: Array) -> Array:
    """The base, with `value` in this place."""
    if view.box is None:
        whole = record(_assign, _laid_out(view), value, *_place(view), is_update=True)
        if order := view.base._order:
            whole = unpermuted(whole, order)
    elif value.size == view.base.size:
        whole = reshaped(value, view.base.shape)
    else:
        whole = array_of(blocks.written(_whole(view).node, view.box, value.node), is_update=True)
    return whole if view.part is None else record(_with_part, view.base, whole, part=view.part)


def _whole(view: ArrayView) -> Array:
    return view.base if view.part is None else record(_part, view.base, part=view.part)


def _laid_out(view: ArrayView) -> Array:
    whole, order = _whole(view), view.base._order
    return whole if order is None else permuted(whole, order)


def _place(view: ArrayView) -> tuple[Offset, list[Offset], Array | None]:
    return Offset(view.offset), [*map(Offset, view.strides)], view.shift


def layout(x: Array) -> tuple[int, Dims]:
    """The offset and the strides of `x`."""
    if (view := x._view) is None:
        return 0, orders.strides_of(x.shape, x._order)
    return view.offset, view.strides


def view_of(
    x: Array,
    result: Array,
    offset: int,
    strides: Dims,
    *,
    box: Block | None = None,
    is_writable: bool = True,
    permutes: bool = False,
) -> Array:
    """Make `result`, which was just recorded from `x`, a view. `box` is along the axes of `x`."""
    if x._is_scalar and is_writable:
        return result
    base, part, shift = x, None, None
    if (outer := x._view) is not None:
        base, box, part, shift = outer.base, None, outer.part, outer.shift
        is_writable &= outer.is_writable
    result._view = ArrayView(base, base.node.serial, offset, strides, box, is_writable, part, shift)
    result._is_scalar = False
    if permutes or x._order:
        result._order = orders.of_strides(result.shape, strides)
    return result


def shifted(result: Array, first: Array, shift: Array) -> Array:
    """Make `result` the view that lies `shift` elements of the base after the view `first`."""
    view = first._view
    assert view is not None
    result._view = replace(
        view, box=None, shift=shift if view.shift is None else view.shift + shift
    )
    return result._as_array()._in_order(first._order)


def part_of(x: Array, part: int) -> Array:
    """The real or the imaginary parts of `x`, as a view."""
    result = record(_part, x, part=part)
    view = x._view or ArrayView(x, x._node.serial, *layout(x), blocks.whole(x.shape))
    result._view = replace(view, seen=view.base.node.serial, part=part)
    return result._like(x)._in_order(x._order)


def is_same_place(a: Array, b: Array) -> bool:
    def place(x: Array) -> tuple[object, ...]:
        view = x._view or ArrayView(x, x._node.serial, *layout(x))
        return id(view.base), x.shape, view.offset, view.strides, view.part, id(view.shift)

    return place(a) == place(b)


def overlap(a: Array, b: Array) -> bool:
    """Whether they may have an element in common."""
    if base_of(a) is not base_of(b):
        return False
    if any(x._view and x._view.shift is not None for x in (a, b)):
        return True

    def outline(x: Array) -> NDArray:
        offset, strides = layout(x)
        return as_strided(as_strided(_NOTHING, (offset + 1,), (1,))[offset:], x.shape, strides)

    return bool(np.shares_memory(outline(a), outline(b)))


def base_of(x: Array) -> Array:
    return x if x._view is None else x._view.base


def require_writable(x: Array) -> None:
    if x._view is not None and not x._view.is_writable:
        raise InputError("this view is read-only, as a broadcast array is: assign to a copy of it")


def assign(x: Array, value: Array) -> None:
    """`value` has the shape and the dtype of `x`, and is used up."""
    view, trace = x._view, tracing.active.get()
    require_writable(x)
    if not x.size:
        return
    base = base_of(x)
    if view is not None and view.shift is not None:
        checked(view.shift)  # so that a bad index leaves the base whole
    with assigning:
        node = (value if view is None else _written(view, value)).node
        node.device = common_device("assignment", base.device, node.device)
        if trace is None:
            base._own(node)
        else:
            trace.assign(base, node)
        if view is not None and not (trace and trace.closes_over(x)):
            x._own(value.node)
            view.seen = node.serial
    if node.due <= node.serial and node.op is not None:
        bounding.bound(node)  # only now, so that nothing holds the old elements


def checked(x: Array) -> Array:
    """`x`, computed unless a trace records it. An error in that is raised here."""
    if tracing.active.get() is None:
        execution.compute_checked([x.node])
    return x


def assign_all(changes: Sequence[tuple[Array, Array]], *, waits: bool = False) -> None:
    """As one step, unless a trace records it: an error or Ctrl-C changes all arrays or none.

    With `waits` an error is raised here, and otherwise perhaps later.
    """

    def commit() -> None:
        with deferred():
            for x, value in changes:
                assign(x, value)

    if tracing.active.get() is not None:
        return commit()
    with assigning:
        news = [value.node for _, value in changes]
        is_plain = all(x._view is None for x, _ in changes) and not any(
            x.data is not None for x in news
        )
        if is_plain and len(set(news)) == len(news) and len({x.device for x in news} - {AUTO}) < 2:
            execution.compute([x._node for x, _ in changes])
            execution.replace(dict(enumerate([x._node for x, _ in changes])), news, commit)
        else:
            running.finish_steps()
            execution.compute_checked(news)
            commit()
    if waits:
        execution.compute_checked(news)


def store(name: str, x: Array, result: Array) -> Array:
    """End an operation in place, by NumPy's rules."""
    if result.shape != x.shape:
        raise ShapeError(f"{name}: a result of shape {result.shape} does not fit into {x.shape}")
    if result.dtype != x.dtype and not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise ArgumentError(f"{name}: a result of {result.dtype} does not fit into {x.dtype}")
    assign(x, astype(result, x.dtype, copy=False))
    return x


def _part(z: Complex, *, part: int) -> Value:
    return ops.broadcast_to(z.parts[part], z.shape)


def _with_part(z: Complex, new: Value, *, part: int) -> Complex:
    return Complex(z.real, new) if part else Complex(new, z.imag)


def strided(base: Array, shape: Dims, offset: int, strides: Dims) -> Array:
    """A new array of those elements of `base`."""
    return record(_strided, base, shape, Offset(offset), [*map(Offset, strides)], None)


def _positions(
    count: Size, shape: Shape, offset: Size, strides: Shape, shift: Value | None
) -> Value:
    dtype = INT32 if count < 2**31 else INT64
    total = ops.full(shape, offset, dtype)
    total = total if shift is None else total + ops.convert(shift, dtype)
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        total += ops.convert(ops.positions(size, axis, len(shape)), dtype) * stride
    return total


def _strided(base: AnyValue, shape: Shape, *place: Any) -> AnyValue:
    places = _positions(sizes.product(base.shape), shape, *place)
    return by_parts(lambda part: ops.gather(flatten(part), [places]), base)


def _assign(base: AnyValue, value: AnyValue, *place: Any) -> AnyValue:
    places = _positions(sizes.product(base.shape), value.shape, *place)

    def put(old: Value, new: Value) -> Value:
        return ops.reshape(scatter(flatten(old), [places], new), old.shape)

    return by_parts(put, base, value)
