"""Recorded nodes in order, apart from their data, their numbers and their sizes."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from pumice.array.lazy.tape import Node, TapeOp
from pumice.core.sizes import Size
from pumice.graph.value import originating


class Structure(NamedTuple):
    """Operands are numbered over the leaves, and then the steps."""

    steps: tuple[tuple[TapeOp, tuple[int, ...], int], ...]
    """Each with its operands, and how many of the sizes it takes."""
    outputs: tuple[int, ...]

    def build(self, leaves: Sequence[Any], sizes: Sequence[Size]) -> tuple[Any, ...]:
        known, start = list(leaves), 0
        for op, operands, count in self.steps:
            with originating(op.name):
                known.append(op.build([known[i] for i in operands], sizes[start : start + count]))
            start += count
        return tuple(known[i] for i in self.outputs)

    def with_leaves(self, count: int, more: int) -> "Structure":
        """With `more` leaves, which it does not use, after its `count`."""

        def moved(numbers: Iterable[int]) -> tuple[int, ...]:
            return tuple([number + more * (number >= count) for number in numbers])

        steps = tuple([(op, moved(operands), sizes) for op, operands, sizes in self.steps])
        return Structure(steps, moved(self.outputs))


def walk(
    roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None
) -> tuple[list[Node], list[Node]]:
    """The leaves that `roots` need, and the other nodes, each after its inputs."""
    leaves, steps, seen = [], [], set()
    stack: list[Any] = list(roots)[::-1]  # below a None is a node whose inputs are done
    while stack:
        if (node := stack.pop()) is None:
            steps.append(stack.pop())
        elif node not in seen:
            seen.add(node)
            if is_leaf(node) if is_leaf else node.op is None:
                leaves.append(node)
            else:
                stack += node, None
                stack += node.inputs[::-1]
    return leaves, steps


def structure_of(
    leaves: Sequence[Node], steps: Sequence[Node], outputs: Sequence[Node]
) -> tuple[Structure, tuple[int, ...]]:
    """And the sizes of its steps."""
    numbers = {node: number for number, node in enumerate((*leaves, *steps))}
    number = numbers.__getitem__
    listed: Any = [(x.op, tuple(map(number, x.inputs)), len(x.sizes)) for x in steps]
    sizes = [size for node in steps for size in node.sizes]
    return Structure(tuple(listed), tuple(map(number, outputs))), tuple(sizes)


@lru_cache(maxsize=1024)
def as_op(name: str, structure: Structure) -> TapeOp:
    return TapeOp(name, structure.build)
