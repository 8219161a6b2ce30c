"""Compares integers with floats exactly, where NumPy takes float64 and the default is float32.

Rounding the integers to float32 would give wrong answers from 2**24 on.
"""

import math
from typing import Any, TypeGuard

import numpy as np

from pumice.array.core.conversion import converted, number, promoted, to_array
from pumice.array.core.defaults import is_narrow
from pumice.array.core.ndarray import Array
from pumice.array.lazy.floats import FloatTracer
from pumice.core.dtypes import FLOAT32

MIRRORED = {
    "less": "greater",
    "less_equal": "greater_equal",
    "greater": "less",
    "greater_equal": "less_equal",
}


def is_whole(x: Any) -> TypeGuard[Array]:
    return type(x) is Array and x._node.dtype.kind in "iu"


def _end(bound: float, name: str, least: int, most: int, end: int) -> int:
    """The first or the last integer that passes. With none, the first is above the last."""
    if math.isnan(bound):
        return (1, 0)[end]
    bound = min(max(bound, least - 1), most + 1)
    up, down = math.ceil(bound), math.floor(bound)
    first = max(least, {"greater": down + 1, "less": least, "less_equal": least}.get(name, up))
    last = min(most, {"less": up - 1, "greater": most, "greater_equal": most}.get(name, down))
    return ((first, last) if first <= last else (1, 0))[end]


def with_number(name: str, x: Array, bound: Any) -> Array:
    """Integers against one float, which becomes a range of integers on the host."""
    limits = np.iinfo(x.dtype)
    given = (name, int(limits.min), int(limits.max))
    ends = (
        bound.sums.add(_end, [bound, *given, end])
        if type(bound) is FloatTracer
        else _end(float(bound), *given, end)
        for end in (0, 1)
    )
    first, last = (Array(number(end, x.dtype)) for end in ends)
    inside: Array = (first <= x) & (x <= last)
    return ~inside if name == "not_equal" else inside


def comparable(x1: Any, x2: Any) -> list[Array]:
    """As `promoted`, except that integers are not rounded to float32."""
    pair = promoted(x1, x2)
    if not is_narrow() or pair[0].dtype != FLOAT32:
        return pair
    given = [to_array(x1), to_array(x2)]
    return [x if x.dtype.kind in "iu" else converted(x, FLOAT32) for x in given]
