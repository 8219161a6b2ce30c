"""What a handler can be given, besides tensors. All of it exists only while tracing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import onnx

from pumice.core.sizes import Size
from pumice.graph.host import VariesError
from pumice.graph.value import Value
from pumice.ops.indexing import unstack


@dataclass(frozen=True)
class Rows:
    """The slices along the first axis of a tensor. Their number may be symbolic."""

    tensor: Value


class Unknown:
    """What earlier turns of a recorded loop have put in a sequence."""


@dataclass(frozen=True)
class Tensors:
    """ONNX's sequence."""

    parts: tuple[Value | Rows | Unknown, ...]

    @property
    def known(self) -> list[Value | Rows]:
        known = [part for part in self.parts if not isinstance(part, Unknown)]
        if len(known) < len(self.parts):
            raise VariesError
        return known

    @property
    def length(self) -> Size:
        return sum(1 if isinstance(part, Value) else part.tensor.shape[0] for part in self.known)

    @property
    def items(self) -> tuple[Value, ...]:
        """One by one, which holds only for calls with as many."""
        found: list[Value] = []
        for part in self.known:
            found += [part] if isinstance(part, Value) else unstack(part.tensor, 0)
        return tuple(found)


@dataclass(frozen=True)
class Nothing:
    """An optional that is empty. One that is not is just its content."""


Object: TypeAlias = Value | Tensors | Nothing


def tensors_in(item: Object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, Tensors):
        parts = (part.tensor if isinstance(part, Rows) else part for part in item.parts)
        yield from (part for part in parts if isinstance(part, Value))


class Subgraph(Protocol):
    """An attribute that is a graph."""

    def __call__(self, *inputs: Object) -> list[Any]:
        """Trace it."""

    @property
    def input_types(self) -> Sequence[onnx.TypeProto]:
        """As it declares them, which may be not at all."""

    @property
    def output_types(self) -> Sequence[onnx.TypeProto]: ...

    def inputs_of(self, output: int) -> set[int]:
        """Those on which an output depends, by their positions. Random numbers depend on all."""

    @property
    def context(self) -> list[Object]:
        """What it uses from around it."""

    def within(self, context: Sequence[Object]) -> Subgraph: ...

    def at(self, step: Value | int) -> Subgraph:
        """The same, with other random numbers for each step of a loop."""
