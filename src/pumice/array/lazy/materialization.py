"""Decides which of the nodes on the way to a result are stored too.

One that something else still holds would be computed again later. That is the better choice
only if it fuses into its reader, and keeps nothing alive that would otherwise go.
"""

from collections.abc import Container, Sequence

from pumice.array.lazy.tape import Node

_MOST_REPEATED = 16  # operations
_LEAST_SHRINKING = 4
_SMALL_BYTES = 64


def to_store(
    roots: Sequence[Node], steps: Sequence[Node], held: Container[int], *, fuses: bool
) -> list[Node]:
    """`held` has the ids of the nodes that something else holds."""
    stored = dict.fromkeys(roots)
    if all(node in stored for node in steps if id(node) in held):
        return list(stored)

    def is_held(node: Node) -> bool:
        return not node.picks and id(node) in held

    costs: dict[Node, float] = {}
    """The operations that it would take to compute each again."""

    def cost(node: Node) -> float:
        if node.op is not None:
            return costs[node]
        return (
            0 if not node.shape or node.nbytes <= _SMALL_BYTES or is_held(node) else _MOST_REPEATED
        )

    for node in steps:
        own = 1 + sum(map(cost, node.inputs)) if fuses and node.is_light else float("inf")
        if own > _MOST_REPEATED and is_held(node):
            stored[node] = None
        costs[node] = 0 if node in stored or _shrinks(node) else own

    lazy = {node for node in steps if node not in stored and is_held(node)}
    for node in reversed(steps):
        if node in lazy and node not in stored:
            if _shrinks(node):
                stored[node] = None
            else:
                lazy.update(node.inputs)
    return list(stored)


def _shrinks(node: Node) -> bool:
    """Whether it is a reduction or the like, which is cheap to store and dear to repeat."""
    if node.is_light or node.picks:
        return False
    return any(_LEAST_SHRINKING * node.count <= operand.count for operand in node.inputs)
