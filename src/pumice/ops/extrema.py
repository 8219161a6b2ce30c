"""Where the greatest and the least elements are. As in NumPy, NaN is both."""

from pumice.core import dtypes
from pumice.core.dtypes import INT64
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Size, describe
from pumice.graph.value import Value, elementwise, full
from pumice.ops.arithmetic import convert, where
from pumice.ops.indexing import positions
from pumice.ops.reduction import reduce
from pumice.ops.shaping import normalize_axis, squeeze


def argmax(x: Value, axis: int, *, keepdims: bool = True, last: bool = False) -> Value:
    """Of equal elements the first wins, or the `last`."""
    return _locate("maximum", x, axis, keepdims, last)


def argmin(x: Value, axis: int, *, keepdims: bool = True, last: bool = False) -> Value:
    """Of equal elements the first wins, or the `last`."""
    return _locate("minimum", x, axis, keepdims, last)


def hardmax(x: Value, axis: int) -> Value:
    """1 at the first greatest element, and 0 elsewhere."""
    axis = normalize_axis(axis, x.ndim)
    if x.is_empty:
        return x
    places = convert(positions(x.shape[axis], axis, x.ndim), INT64)
    return convert(elementwise("equal", places, argmax(x, axis)), x.dtype)


def _locate(function: str, x: Value, axis: int, keepdims: bool, last: bool) -> Value:
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if length == 0:
        raise ShapeError(f"axis {axis} of {describe(x.shape)} is empty, and has no {function}")
    if length == 1:
        index = full(x.shape, 0, INT64)
    else:
        end = last_position(length)
        is_best = is_extreme(x, reduce(function, x, [axis]))
        found = where(is_best, positions(length, axis, x.ndim), 0 if last else end)
        index = convert(reduce("maximum" if last else "minimum", found, [axis]), INT64)
    return index if keepdims else squeeze(index, [axis])


def is_extreme(x: Value, best: Value) -> Value:
    equal = elementwise("equal", x, best)
    return equal | elementwise("isnan", x) if dtypes.is_float(x.dtype) else equal


def last_position(length: Size) -> Size:
    if length >= 2**31:
        raise UnsupportedError("searching 2^31 elements or more for a position")
    return length - 1
