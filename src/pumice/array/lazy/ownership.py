"""Tells which nodes nothing else holds. Those need not be stored, and a run may write over them."""

from collections.abc import Collection, Iterable, Sequence

from pumice.array.lazy.tape import Node
from pumice.runtime.ownership import others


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
