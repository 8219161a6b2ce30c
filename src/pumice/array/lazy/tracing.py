"""What is known while `jit`, `loop`, `cond` or `grad` records a user's function."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pumice.array.lazy.tape import Node, Owner, serials

STOP = "stop_gradient"
"""The name of the operation that no gradient passes."""

active: ContextVar[TapeTrace | None] = ContextVar("trace", default=None)


@dataclass(eq=False)
class TapeTrace:
    outer: TapeTrace | None
    start: int = field(default_factory=lambda: next(serials))
    """Nodes with a lower serial number were made before the function ran."""
    changed: dict[int, tuple[Owner, Node]] = field(default_factory=dict)
    """The arrays that it closes over and has assigned to, each with the node that it has within.

    The arrays themselves keep their nodes, since other threads may read them.
    """
    replaced: dict[Node, int] = field(default_factory=dict)
    """The nodes that those keep, each with the serial number of the first assignment."""
    holders: dict[Node, Owner] = field(default_factory=dict)
    """The arrays that it has read these from. Another thread may give one a new node meanwhile."""
    draws: dict[Any, Any] = field(default_factory=dict)
    """The `Draws` that it has made from each random generator's `Counter`."""
    late: dict[Node, int] = field(default_factory=dict)
    """The tracers whose values follow from a call's floats, each with its place among those."""
    guards: list[Callable[[], bool]] = field(default_factory=list)
    """Whether what its Python code has read from outside is still the same."""
    watched: set[int] = field(default_factory=set)
    inspected: set[int] = field(default_factory=set)
    """The ids of the arrays whose values Python has seen, and of views read from their bases."""
    compared: Container[int] = ()
    """The ids of the NumPy arrays whose contents a guard has already."""
    is_urgent: bool = False
    """Whether it must run at once, before a kernel in it can see other globals."""
    made: list[tuple[weakref.ref[Owner], bool]] = field(default_factory=list)
    """The arrays that it has recorded or, with True, assigned to."""
    sources: set[Node] = field(default_factory=set)
    """What `grad` differentiates by."""
    repeats: bool = True
    """Whether the function stands for many calls."""
    sizes: Any = None
    """The `SizeTape` of the outermost, if that leaves any size open."""

    def is_leaf(self, node: Node) -> bool:
        return node.op is None or node.serial < self.start or node in self.holders

    def depend_on(self, nodes: Iterable[Node]) -> None:
        """Python has seen a value that was computed from `nodes`."""
        for node in nodes:
            if (array := self.holder_of(node)) is not None:
                self.guards.append(partial(_has, array, node))
                self.inspected.add(id(array))

    def holder_of(self, node: Node) -> Owner | None:
        """The array from outside that this thread or another has read it from."""
        return self.holders.get(node, node.holder if node.serial < self.start else None)

    def node_of(self, array: Owner) -> Node:
        if found := self.changed.get(id(array)):
            return found[1]
        node = self.outer.node_of(array) if self.outer else array._node
        if self.closes_over(array):
            self.holders[node] = array
        return node

    def assign(self, array: Owner, node: Node) -> None:
        if self.closes_over(array):
            self.replaced.setdefault(array._node, next(serials))
            self.changed[id(array)] = array, node
        else:
            self.made.append((weakref.ref(array), True))
            array._own(node)

    def closes_over(self, array: Owner) -> bool:
        return bool(array._born < self.start)


def _has(array: Owner, node: Node) -> bool:
    return array.node is node


@contextmanager
def traced(*, repeats: bool = True) -> Iterator[TapeTrace]:
    outer = active.get()
    token = active.set(trace := TapeTrace(outer, repeats=repeats, sizes=outer and outer.sizes))
    try:
        yield trace
    finally:
        active.reset(token)
        if trace.outer:
            trace.outer.made += trace.made


def outermost() -> TapeTrace | None:
    trace = active.get()
    while trace and trace.outer:
        trace = trace.outer
    return trace


def repeating() -> TapeTrace | None:
    """The innermost that stands for many calls."""
    trace = active.get()
    while trace and not trace.repeats:
        trace = trace.outer
    return trace


def sources() -> set[Node]:
    """Those of all traces that are under way."""
    trace, found = active.get(), set[Node]()
    while trace:
        found |= trace.sources
        trace = trace.outer
    return found


def watch(owner: object, read: Callable[[], object]) -> None:
    """A trace holds only while `read` gives what it did when `owner` was first watched."""
    if (trace := outermost()) and id(owner) not in trace.watched:
        trace.watched.add(id(owner))
        trace.guards.append(partial(_gives, read, read()))


def _gives(read: Callable[[], object], value: object) -> bool:
    return read() == value
