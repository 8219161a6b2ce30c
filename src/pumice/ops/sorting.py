"""Sorting."""

from pumice.core import sizes
from pumice.core.dtypes import INT32
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, full
from pumice.ops.shaping import normalize_axis


def argsort(x: Value, axis: int, *, descending: bool = False) -> Value:
    """As int32. Equal elements keep their order, and NaN is the greatest."""
    axis = normalize_axis(axis, x.ndim)
    if sizes.term(x.shape[axis]) == 1:
        return full(x.shape, 0, INT32)
    return apply(p.Sort(axis, descending), x)
