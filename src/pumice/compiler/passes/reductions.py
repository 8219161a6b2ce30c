"""Splits a reduction whose rows lie in many short runs, as those of a group norm after a conv do.

The outer axes are folded first, with neighbouring threads on neighbouring elements. What is left
to fold is small.
"""

from collections.abc import Sequence
from itertools import takewhile

from pumice.core import sizes
from pumice.graph import primitives as p
from pumice.graph.rewrite import rewrite
from pumice.graph.value import Value, apply

_LEAST_RUN = 64  # neighbours that are read well as they lie
_LEAST_RUNS = 64  # fewer would leave much to the second reduction


def split_reductions(outputs: Sequence[Value]) -> list[Value]:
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
    first = apply(p.Reduce(fold.function, tuple(outer)), *inputs)
    return apply(p.Reduce(fold.function, tuple(inner)), first)
