"""Functions that fold axes."""

from collections.abc import Iterable

from pumice.core import dtypes, sizes
from pumice.core.dtypes import INT64
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, full, identity
from pumice.ops.arithmetic import convert
from pumice.ops.shaping import normalize_axes, squeeze


def reduce(function: str, x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    axes = normalize_axes(axes, x.ndim)
    folded = p.Reduce(function, tuple(axis for axis in axes if sizes.term(x.shape[axis]) != 1))
    if x.is_empty:
        x = full(folded.infer([x])[0], identity(function, x.dtype), x.dtype)
    elif folded.axes:
        x = apply(folded, x)
    return x if keepdims else squeeze(x, axes)


def mean(x: Value, axes: Iterable[int], *, keepdims: bool = True) -> Value:
    axes = normalize_axes(axes, x.ndim)
    wide = convert(x, INT64) if dtypes.is_integer(x.dtype) and x.dtype.itemsize < 8 else x
    total = reduce("add", wide, axes)
    result = convert(total / sizes.product(x.shape[axis] for axis in axes), x.dtype)
    return result if keepdims else squeeze(result, axes)
