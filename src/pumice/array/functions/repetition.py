"""Functions that repeat elements."""

from typing import Any

from pumice.array.core.arguments import (
    axis_of,
    require_kind,
    shape_of,
)
from pumice.array.core.conversion import ArrayLike, astype, to_array
from pumice.array.core.ndarray import Array
from pumice.array.functions import reductions
from pumice.array.functions.creation import copy, positions
from pumice.array.functions.manipulation import (
    along,
    at_least,
    broadcast_to,
    expand_dims,
    ravel,
    reshape,
    stack,
)
from pumice.array.functions.reductions import cumulative_sum
from pumice.array.functions.searching import searchsorted
from pumice.core.dtypes import INT64
from pumice.core.errors import InputError


def tile(x: ArrayLike, repetitions: Any, /) -> Array:
    times = shape_of("tile", repetitions)
    (x,) = at_least(len(times), [x])
    for axis, count in enumerate(times, x.ndim - len(times)):
        x = x if count == 1 else _repeated(x, axis, axis, count)
    return copy(x)


def _repeated(x: Array, axis: int, at: int, count: int) -> Array:
    """`axis` joins a new one of `count`, which is put in `at`."""
    wide = broadcast_to(expand_dims(x, at), (*x.shape[:at], count, *x.shape[at:]))
    return reshape(wide, (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :]), copy=True)


def repeat(x: ArrayLike, /, repeats: Any, axis: int | None = None) -> Array:
    """An array of counts is read back, since it decides the shape."""
    x = ravel(x) if axis is None else to_array(x)
    axis = axis_of("repeat", axis or 0, x.ndim)
    if repeats.__class__ is int:
        return _repeated(x, axis, axis + 1, *shape_of("repeat", repeats))
    counts = to_array(repeats)
    require_kind("repeat", counts.dtype if counts.size else INT64, "biu")
    counts = broadcast_to(astype(counts, INT64), x.shape[axis])
    if not counts.size:
        return copy(x)
    ends = cumulative_sum(counts)
    least, total = stack([reductions.min(counts), ends[-1]]).tolist()
    if least < 0:
        raise InputError(f"repeat: a count cannot be {least}")
    return x[along(axis, searchsorted(ends, positions(total, INT64, x.device), side="right"))]
