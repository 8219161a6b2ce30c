"""Tells which nodes nothing else holds. Those need not be stored, and a run may write over them.

It counts references, as only those tell of every holder: an array, a view, a lazy result, a cache.
"""

import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from pumice.array.lazy.tape import Node
from pumice.runtime.arrays import Data, DeviceArray
from pumice.runtime.device import Buffer


def _counts(items: Sequence[Any]) -> list[int]:
    return [*map(sys.getrefcount, items)]


(_LISTED,) = _counts([object()])


def others(items: Sequence[Any]) -> list[int]:
    """How many references each has besides the one in `items`."""
    return [count - _LISTED for count in _counts(items)]


def held(leaves: Sequence[Node], steps: Sequence[Node], ignored: Iterable[int] = ()) -> set[int]:
    """The ids of those that more than `steps` refer to. Each id in `ignored` discounts one more."""
    counts = dict(zip(map(id, leaves), others(leaves), strict=True))
    counts.update(zip(map(id, steps), others(steps), strict=True))
    for key in (*[id(operand) for node in steps for operand in node.inputs], *ignored):
        counts[key] -= 1
    return {key for key, count in counts.items() if count}


def unneeded(
    leaves: Sequence[Node], steps: Sequence[Node], stored: Collection[Node], ignored: Iterable[int]
) -> list[bool]:
    """Whether each leaf dies once `stored` have their data, and the `ignored` references go."""
    needed = held(leaves, steps, ignored)
    settled = set(map(id, stored))
    for node in reversed(steps):
        if id(node) in needed and id(node) not in settled:
            needed.update(map(id, node.inputs))
    return [id(leaf) not in needed for leaf in leaves]


def own_memory(inputs: Sequence[Data], positions: Collection[int]) -> frozenset[int]:
    """Those that only `inputs` and one node hold, and that share their buffer with nothing."""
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
