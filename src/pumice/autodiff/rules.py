"""The vjp of each primitive with one result: an operand's gradient from that of the result."""

from collections.abc import Sequence
from dataclasses import replace

from pumice import ops
from pumice.autodiff import reductions
from pumice.autodiff.elementwise import LOGARITHMS, VJPS
from pumice.core import sizes
from pumice.core.dtypes import BOOL
from pumice.core.errors import UnsupportedError
from pumice.core.sizes import Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, full, permute, reshape
from pumice.ops.arithmetic import chain
from pumice.ops.fourier import conjugate
from pumice.ops.indexing import along_axis, block, scatter
from pumice.ops.nn.probabilities import logits_of
from pumice.ops.nn.windows import patches
from pumice.ops.overlaps import overlap_add, pad_axis, spread
from pumice.ops.shaping import flip
from pumice.ops.sorting import argsort


def operands(y: Value) -> Sequence[Value | None]:
    """What `y` passes its gradient to, with None for an input that gets no gradient."""
    match y.primitive:
        case p.Elementwise(function) if function in LOGARITHMS and (of := logits_of(y.inputs[0])):
            return [of[0]]
        case p.Elementwise(function):
            return [x if vjp else None for x, vjp in zip(y.inputs, VJPS[function], strict=True)]
        case p.Convolution():
            return [_unpadded(y.inputs[0])[0], y.inputs[1]]
    return y.inputs


def vjp(y: Value, g: Value, position: int) -> Value:
    """The gradient of that operand of `y`, or what broadcasts to it. `g` is that of `y`."""
    x = y.inputs[position]
    match y.primitive:
        case p.Elementwise(function) if function in LOGARITHMS and (of := logits_of(x)):
            logits, probability = of
            return probability.log_vjp(g * LOGARITHMS[function], logits)
        case p.Elementwise(function) if rule := VJPS[function][position]:
            return rule(g, y, *y.inputs)
        case p.Cast():
            return ops.convert(g, x.dtype)
        case p.OptimizationBarrier() | p.Reshape():
            return reshape(g, x.shape)
        case p.Permute(axes):
            return permute(g, [*map(axes.index, range(x.ndim))])
        case p.Broadcast():
            return ops.reduce("add", g, [i for i, n in enumerate(sizes.terms(x.shape)) if n == 1])
        case p.Stretch(axis, times):
            split = reshape(g, (*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
            return ops.reduce("add", split, [axis + 1], keepdims=False)
        case p.Slice(axis, start, step, length):
            if step < 0:
                g, start = flip(g, axis), start + (length - 1) * step
            g = spread(g, axis, abs(step))
            return pad_axis(g, axis, start, x.shape[axis] - start - g.shape[axis])
        case p.Pad(widths) if position == 0:
            for axis, (before, _) in enumerate(widths):
                g = ops.slice_axis(g, axis, before, before + x.shape[axis])
            return g
        case p.Pad():
            is_fill = apply(y.primitive, full(y.inputs[0].shape, False, BOOL), ops.constant(True))
            return ops.reduce("add", ops.where(is_fill, g, 0), range(g.ndim), keepdims=False)
        case p.Concat(axis):
            start = sum(other.shape[axis] for other in y.inputs[:position])
            return ops.slice_axis(g, axis, start, start + x.shape[axis])
        case p.Window() as window:
            return _of_windows(g, window, x)
        case p.Gather(axis):
            return scatter(full(x.shape, 0, g.dtype), y.inputs[1:], g, axis, function="add")
        case p.Scatter() as primitive:
            return reductions.of_scatter(primitive, g, y, position)
        case p.UpdateSlice() if position == 0:
            return apply(y.primitive, g, full(y.inputs[1].shape, 0, g.dtype))
        case p.UpdateSlice(starts):
            return block(g, starts, x.shape)
        case p.Deviations(_, axes):
            return chain(2 * g, x - ops.mean(x, axes))
        case p.Reduce() as primitive:
            return reductions.of_reduce(primitive, g, y, x)
        case p.Scan() as primitive:
            return reductions.of_scan(primitive, g, y, x)
        case p.Sort(axis, descending):
            places = argsort(x, axis, descending=descending)
            return scatter(full(x.shape, 0, g.dtype), along_axis(x, places, axis), g)
        case p.Fourier():
            return conjugate(apply(p.Fourier(), conjugate(g)))
        case p.Matmul() if position == 0:
            return apply(p.Matmul(), g, ops.transpose(y.inputs[1]))
        case p.Matmul():
            return _of_right_factor(g, *y.inputs)
        case p.Convolution() as conv:
            return (_of_filters if position else _of_convolved)(conv, g, *y.inputs)
    raise UnsupportedError(f"{y.primitive.name} has no gradient")


def _of_windows(g: Value, window: p.Window, x: Value) -> Value:
    """With the channels last, as the convolutions around a pool have them."""
    order = list(dict.fromkeys([0, *window.axes, *range(x.ndim)]))
    moved = replace(window, axes=tuple(map(order.index, window.axes)))
    g = permute(g, [*order, *range(x.ndim, g.ndim)])
    total = overlap_add(g, moved, tuple(x.shape[axis] for axis in order))
    return permute(total, [*map(order.index, range(x.ndim))])


def _of_right_factor(g: Value, left: Value, right: Value) -> Value:
    """In the order in which `right` is stored, so that what follows fuses into the matmul."""
    match right.primitive:
        case p.Permute(axes) if axes[-2:] == (right.ndim - 1, right.ndim - 2):
            return ops.transpose(apply(p.Matmul(), ops.transpose(g), left))
    return apply(p.Matmul(), ops.transpose(left), g)


def _unpadded(x: Value) -> tuple[Value, Sequence[tuple[Size, Size]]]:
    """The operand of a convolution, whose padding needs no gradient, and that padding."""
    match x.primitive:
        case p.Pad((first, *space, last)) if x.inputs[1].footprint is not None:
            if sizes.terms((*first, *last)) == (0, 0, 0, 0):
                return x.inputs[0], space
    return x, [(0, 0)] * (x.ndim - 2)


def _of_convolved(conv: p.Convolution, g: Value, padded: Value, filters: Value) -> Value:
    (x, padding), window, rank = _unpadded(padded), conv.window, g.ndim - 2
    axes = zip(g.shape[1:], x.shape[1:], window.strides, window.spans, padding, strict=False)
    cut = tuple(
        (before, (steps - 1) * stride + span - before - size)
        for steps, size, stride, span, (before, _) in axes
    )
    result = ops.conv_transpose(
        permute(g, (0, rank + 1, *window.axes)),
        permute(filters, (rank + 1, rank, *range(rank))),
        ops.Sliding(window.extents, window.strides, window.dilations, cut),
        conv.groups,
    )
    return permute(result, (0, *range(2, rank + 2), 1))


def _of_filters(conv: p.Convolution, g: Value, padded: Value, filters: Value) -> Value:
    taken = patches(padded, conv)
    groups, rows, _ = taken.shape
    g = permute(reshape(g, (rows, groups, filters.shape[-1] // groups)), (1, 0, 2))
    return reshape(permute(apply(p.Matmul(), ops.transpose(taken), g), (1, 0, 2)), filters.shape)
