"""Tells which data nothing else holds, so that a run may write over it.

It counts references, as only those tell of every holder: an array, a view, a lazy result, a cache.
"""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from pumice.runtime.arrays import Data, DeviceArray
from pumice.runtime.device import Buffer


def _counts(items: Sequence[Any]) -> list[int]:
    return [*map(sys.getrefcount, items)]


(_LISTED,) = _counts([object()])


def others(items: Sequence[Any]) -> list[int]:
    """How many references each has besides the one in `items`."""
    return [count - _LISTED for count in _counts(items)]


def own_memory(inputs: Sequence[Data], positions: Collection[int]) -> frozenset[int]:
    """Those that only `inputs` and one owner hold, and that share their buffer with nothing."""
    counts = others(inputs)
    arrays: Any = {
        i: inputs[i] for i in positions if counts[i] == 1 and type(inputs[i]) is DeviceArray
    }
    buffers = [array._memory for array in arrays.values()]
    found = zip(arrays, others(buffers), buffers, strict=True)
    return frozenset(
        [
            i
            for i, count, x in found
            if count == 1 and type(x) is Buffer and not (x.is_shared or x.reserve)
        ]
    )


def own_host_memory(inputs: Sequence[Data], positions: Collection[int]) -> frozenset[int]:
    """The same for NumPy's arrays. A view of one holds it too."""
    counts = others(inputs)
    arrays: Any = {i: inputs[i] for i in positions if counts[i] == 1}
    return frozenset(
        [
            i
            for i, x in arrays.items()
            if type(x) is np.ndarray and x.flags.owndata and x.flags.writeable
        ]
    )
