"""Cuts signals into overlapping frames and adds them up again, as functions of tensors."""

from pumice import ops
from pumice.core.sizes import Size
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply


def pad_axis(x: Value, axis: int, before: Size, after: Size) -> Value:
    return ops.pad(x, [(before, after) if i == axis % x.ndim else (0, 0) for i in range(x.ndim)])


def cut(x: Value, size: int, hop: int) -> Value:
    """From [..., samples] to [..., frames, size]."""
    return apply(p.Window((x.ndim - 1,), (size,), (hop,), (1,)), x)


def overlap_add(frames: Value, hop: int) -> Value:
    """From [..., frames, size] to [..., samples], rounded up to whole hops.

    Each frame is cut into pieces of one hop. A hop of the result is the sum of the first piece of
    one frame, the second of the frame before, and so on: a diagonal, which is a strided view.
    """
    *batch, count, size = frames.shape
    pieces = -(-int(size) // hop)
    frames = pad_axis(frames, -1, 0, pieces * hop - size)
    if pieces == 1:
        return ops.reshape(frames, (*batch, count * hop))
    axis, reach = len(batch), pieces - 1
    rows = (count + 2 * reach) * pieces
    flat = ops.reshape(pad_axis(frames, -2, reach, reach), (*batch, rows, hop))
    diagonal = p.Window((axis,), (pieces,), (pieces,), (reach,))
    terms = apply(diagonal, ops.slice_axis(flat, axis, reach, rows))
    total = ops.reduce("add", terms, [terms.ndim - 1], keepdims=False)
    return ops.reshape(total, (*batch, (count + reach) * hop))
