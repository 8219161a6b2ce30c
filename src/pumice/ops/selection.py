"""Functions whose result has a size that depends on the elements. Each reads it back once."""

from pumice.core import sizes
from pumice.core.dtypes import BOOL, INT32, INT64
from pumice.graph.host import host_sizes, keeping
from pumice.graph.value import Value, full, reshape
from pumice.ops.arithmetic import cast, fmod
from pumice.ops.indexing import flat_positions, flatten, scatter
from pumice.ops.scan import scan
from pumice.ops.shaping import concat, slice_axis


def flat_nonzero(x: Value) -> Value:
    """The row-major positions of the elements that are not 0, as int32."""
    if x.is_empty:
        return full((0,), 0, INT32)
    mask = flatten(cast(x, BOOL))
    (length,) = mask.shape
    totals = scan("add", cast(mask, INT32), 0)
    with keeping(lambda: [mask, totals]):
        (count,) = host_sizes(slice_axis(totals, 0, length - 1, length))
    if count == 0:
        return full((0,), 0, INT32)
    return scatter(full((count,), 0, INT32), [totals - 1], flat_positions(mask.shape), mask=mask)


def nonzero(x: Value) -> Value:
    """[axes of `x`, elements that are not 0], as int64."""
    flat = flat_nonzero(x)
    if flat.is_empty or not x.ndim:
        return full((x.ndim, *flat.shape), 0, INT64)
    flat = reshape(flat, (1, *flat.shape))
    strides = (sizes.product(x.shape[axis + 1 :]) for axis in range(x.ndim))
    rows = [fmod(flat / stride, size) for stride, size in zip(strides, x.shape, strict=True)]
    return cast(concat(rows, 0), INT64)
