"""What a handler can be given, besides tensors. All of it exists only while tracing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import onnx

from pumice.graph.value import Value


@dataclass(frozen=True)
class Tensors:
    """ONNX's sequence."""

    items: tuple[Value, ...]


@dataclass(frozen=True)
class Nothing:
    """An optional that is empty. One that is not is just its content."""


Object: TypeAlias = Value | Tensors | Nothing


def tensors_in(item: Object) -> Iterator[Value]:
    if isinstance(item, Value):
        yield item
    elif isinstance(item, Tensors):
        yield from item.items


class Subgraph(Protocol):
    """An attribute that is a graph."""

    def __call__(self, *inputs: Object) -> list[Any]:
        """Trace it."""

    @property
    def input_types(self) -> Sequence[onnx.TypeProto]:
        """As it declares them, which may be not at all."""

    @property
    def output_types(self) -> Sequence[onnx.TypeProto]: ...

    @property
    def context(self) -> list[Object]:
        """What it uses from around it."""

    def within(self, context: Sequence[Object]) -> Subgraph: ...

    def at(self, step: Value | int) -> Subgraph:
        """The same, with other random numbers for each step of a loop."""
