"""The vjps of reductions, scans and scatters, which combine many elements by one function.

Elements that tie for a maximum share its gradient. In a scan, the last of them gets it.
"""

import math

from pumice import ops
from pumice.autodiff.elementwise import share
from pumice.autodiff.scans import of_running_log_sum, of_running_product
from pumice.core import sizes
from pumice.core.dtypes import BOOL
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, elementwise, full
from pumice.ops import where
from pumice.ops.arithmetic import absolute, chain, equal
from pumice.ops.indexing import along_axis, scatter
from pumice.ops.scan import scan


def _is_chosen(x: Value, best: Value) -> Value:
    return equal(x, best) | elementwise("isnan", x)


def of_reduce(reduce: p.Reduce, g: Value, y: Value, x: Value) -> Value:
    match reduce.function:
        case "add":
            return g
        case "multiply":
            return chain(g, _product_of_others(x, reduce.axes))
        case "logaddexp":
            is_finite = absolute(y) < math.inf
            weights = ops.softmax(where(is_finite, x, 0), reduce.axes)
            return chain(g, where(is_finite, weights, share(x, y)))
    chosen = _is_chosen(x, y)
    return where(chosen, g / ops.reduce("add", ops.convert(chosen, g.dtype), reduce.axes), 0)


def _product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """Without a division, which a zero would spoil."""
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    moved = ops.permute(x, order)
    kept, folded = moved.shape[: -len(axes)], moved.shape[-len(axes) :]
    rows = ops.reshape(moved, (*kept, sizes.product(folded)))
    before, after = (scan("multiply", rows, -1, exclusive=True, reverse=r) for r in (False, True))
    return ops.permute(ops.reshape(before * after, moved.shape), [*map(order.index, range(x.ndim))])


def of_scan(primitive: p.Scan, g: Value, y: Value, x: Value) -> Value:
    axis = primitive.axis
    match primitive.function:
        case "add":
            return scan("add", g, axis, reverse=True)
        case "multiply":
            return of_running_product(g, x, axis)
        case "logaddexp":
            return of_running_log_sum(g, x, y, axis)
    places = where(_is_chosen(x, y), ops.positions(x.shape[axis], axis, x.ndim), 0)
    sources = along_axis(x, scan("maximum", places, axis), axis)
    return scatter(full(x.shape, 0, g.dtype), sources, g, function="add")


def of_scatter(primitive: p.Scatter, g: Value, y: Value, position: int) -> Value:
    """For the tensor or, at `position` 1, for the updates."""
    axis, (x, updates, mask, *indices) = primitive.axis, y.inputs
    trailing = x.ndim - axis - len(indices)

    def taken(whole: Value) -> Value:
        return ops.gather(whole, [where(mask, index, 0) for index in indices], axis)

    def joined(function: str, start: Value, parts: Value) -> Value:
        return apply(p.Scatter(axis, function), start, parts, mask, *indices)

    def count(first: Value, others: Value) -> Value:
        return joined("add", ops.convert(first, g.dtype), ops.convert(others, g.dtype))

    match primitive.function:
        case "add":
            own, other = g, taken(g)
        case "logaddexp":
            own, other = chain(g, share(x, y)), chain(taken(g), share(updates, taken(y)))
        case "multiply":
            zeros = count(equal(x, 0), equal(updates, 0))
            rest = g * joined("multiply", *(where(equal(z, 0), 1, z) for z in (x, updates)))
            nought = joined("add", *(where(equal(z, 0), z, 0) for z in (x, updates)))
            own = _over(x, rest, zeros, nought)
            other = _over(updates, *map(taken, (rest, zeros, nought)))
        case None:  # of several updates of one element any may have won, and its value tells
            none = full(x.shape, False, BOOL)
            is_hit = apply(primitive, none, full(updates.shape, True, BOOL), mask, *indices)
            won = _is_chosen(updates, taken(y))
            own, other = where(is_hit, 0, g), where(won, taken(g / count(none, won)), 0)
        case _:
            stayed, won = _is_chosen(x, y), _is_chosen(updates, taken(y))
            each = g / count(stayed, won)
            own, other = where(stayed, each, 0), where(won, taken(each), 0)
    return where(ops.reshape(mask, (*mask.shape, *[1] * trailing)), other, 0) if position else own


def _over(factor: Value, product: Value, zeros: Value, nought: Value) -> Value:
    """`product` leaves out all of its `zeros`. This leaves out `factor` alone.

    `nought` is the sum of those zeros, through which a second derivative reaches them.
    """
    is_zero = equal(factor, 0)
    others, rest = where(is_zero, zeros - 1, zeros), product / where(is_zero, 1, factor)
    if_one = chain(rest, where(is_zero, nought - factor, nought))
    return where(equal(others, 0), rest, where(equal(others, 1), if_one, 0))
