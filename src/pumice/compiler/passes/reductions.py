"""Rewrites reductions so that they read their tensor once, and in whole vectors."""

from collections.abc import Sequence
from itertools import takewhile

from pumice import ops
from pumice.compiler.lower.fusion import LONGEST_ROW
from pumice.compiler.lower.nodes import base
from pumice.core import dtypes, sizes
from pumice.core.dtypes import FLOAT32
from pumice.graph import primitives as p
from pumice.graph.rewrite import rewrite
from pumice.graph.value import Value, apply

_LEAST_RUN = 64  # neighbours that are read well as they lie
_LEAST_RUNS = 64  # fewer would leave much to the second reduction


def fuse_variances(outputs: Sequence[Value]) -> list[Value]:
    """A variance then does not wait for its mean, and shares a pass with it."""
    return rewrite(outputs, _variance)


def _variance(value: Value, inputs: list[Value]) -> Value | None:
    if not isinstance(fold := value.primitive, p.Reduce) or fold.name != "sum":
        return None
    match inputs[0].primitive, inputs[0].inputs:
        case p.Elementwise("multiply"), (centered, same) if centered is same:
            is_centered = centered.primitive == p.Elementwise("subtract")
        case _:
            return None
    if not is_centered or dtypes.working(value.dtype) != FLOAT32:
        return None
    x, average = centered.inputs
    if average is not ops.broadcast_to(ops.mean(x, fold.axes), x.shape):
        return None
    length = sizes.fixed_count(x.shape[-1:])
    is_row = fold.axes == (x.ndim - 1,) and sizes.terms(base(x).shape[-1:]) == (length,)
    if is_row and length and length <= LONGEST_ROW:  # one kernel keeps it at hand for both passes
        return None
    return apply(p.Deviations("add", fold.axes), x)


def split_reductions(outputs: Sequence[Value]) -> list[Value]:
    """For rows that lie in many short runs, as those of a group norm after a conv do.

    The outer axes are folded first, with neighbouring threads on neighbouring elements. What is
    left to fold is small.
    """
    return rewrite(outputs, _split)


def _split(value: Value, inputs: list[Value]) -> Value | None:
    if not isinstance(fold := value.primitive, p.Reduce) or value.folds:
        return None
    shape = inputs[0].shape
    moving = [axis for axis, size in enumerate(sizes.terms(shape)) if size != 1]
    inner = sorted(takewhile(fold.axes.__contains__, reversed(moving)))
    outer = [axis for axis in moving if axis in fold.axes and axis not in inner]
    run, runs = (sizes.fixed_count(tuple(shape[i] for i in axes)) for axes in (inner, outer))
    if not inner or run is None or run >= _LEAST_RUN or (runs is not None and runs < _LEAST_RUNS):
        return None
    if isinstance(fold, p.Deviations):
        return _deviations(inputs[0], outer, inner)
    first = apply(p.Reduce(fold.function, tuple(outer)), *inputs)
    return apply(p.Reduce(fold.function, tuple(inner)), first)


def _deviations(x: Value, outer: Sequence[int], inner: Sequence[int]) -> Value:
    """Those within each column, and those of the columns' means."""
    within, first = apply(p.Deviations("add", tuple(outer)), x), x
    if x.dtype == FLOAT32:  # the means would be rounded too coarsely, if they lay far from 0
        for axis in (*outer, *inner):
            first = ops.slice_axis(first, axis, 0, 1)
        x -= first
    between = apply(p.Deviations("add", tuple(inner)), ops.reduce("add", x, outer))
    count = ops.constant(sizes.product(x.shape[axis] for axis in outer), x.dtype)
    return ops.reduce("add", within, inner) + between / count
