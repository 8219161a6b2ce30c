"""The gradients of what joins many elements by one function: reductions, scans and scatters.

Elements that tie for a maximum share its gradient. In a scan, the last of them gets it.
"""

import math

from pumice import ops
from pumice.autodiff.elementwise import share
from pumice.core import sizes
from pumice.core.dtypes import BOOL, INT32
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, elementwise, full
from pumice.ops import where
from pumice.ops.arithmetic import chain, equal, log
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
            return chain(g, share(x, y))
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

    def from_here_on(terms: Value, function: str = "add") -> Value:
        return scan(function, terms, axis, reverse=True)

    match primitive.function:
        case "add":
            return from_here_on(g)
        case "multiply":
            is_first_zero = equal(x, 0) & equal(scan("add", ops.cast(equal(x, 0), INT32), axis), 1)
            past_zero = scan("multiply", where(is_first_zero, 1, x), axis)
            plain = chain(from_here_on(g * y), 1 / x)
            return where(is_first_zero, from_here_on(g * past_zero), plain)
        case "logaddexp":
            logs = (where(part > 0, log(part) - y, -math.inf) for part in (g, -g))
            gains, losses = (ops.exp(from_here_on(part, "logaddexp") + x) for part in logs)
            return where(equal(x, -math.inf), 0, gains - losses)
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
            own, other = _over(rest, zeros, x), _over(taken(rest), taken(zeros), updates)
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


def _over(product: Value, zeros: Value, factor: Value) -> Value:
    """`product` leaves out all of its `zeros`. This leaves out `factor` alone."""
    if_zero = where(equal(zeros, 1), product, 0)
    return where(equal(factor, 0), if_zero, where(equal(zeros, 0), product / factor, 0))
