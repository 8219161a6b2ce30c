"""Traces a Python function into a graph, and tells which later calls that graph holds for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from pumice.core.dtypes import DType, NDArray
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings, Scope
from pumice.core.text import printable
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, originating

Pattern: TypeAlias = tuple[tuple[int | str, ...], ...]
"""The shapes of a call, with a symbol's name for each size that a plan leaves open."""


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    """Fixed sizes, named ones and unnamed ones. None leaves even the rank open."""

    def __str__(self) -> str:
        """For example "int64 [batch, sequence]"."""
        if self.shape is None:
            return str(self.dtype)
        sizes = ", ".join("?" if size is None else printable(str(size)) for size in self.shape)
        return f"{self.dtype} [{sizes}]"


def name_sizes(
    parameters: Sequence[Parameter], shapes: Sequence[tuple[int, ...]]
) -> tuple[Pattern, Bindings]:
    """Sizes share a symbol where they have both the same declared name and the same value."""
    symbols: dict[tuple[object, int], str] = {}

    def name(declared: int | str | None, size: int) -> int | str:
        if isinstance(declared, int) or size < LEAST_SYMBOLIC:
            return size
        return symbols.setdefault((declared or object(), size), f"size{len(symbols)}")

    pattern = tuple(
        tuple(map(name, parameter.shape or [None] * len(shape), shape))
        for parameter, shape in zip(parameters, shapes, strict=True)
    )
    return pattern, {symbol: size for (_, size), symbol in symbols.items()}


def _contents(array: NDArray) -> tuple[tuple[int, ...], bytes]:
    return array.shape, array.tobytes()


class Trace:
    def __init__(
        self,
        build: Callable[[list[Value]], list[Value]],
        parameters: Sequence[Parameter],
        arrays: Sequence[NDArray],
    ) -> None:
        self.pattern, _ = name_sizes(parameters, [array.shape for array in arrays])
        self.scope = Scope()
        self.peeked: dict[int, tuple[tuple[int, ...], bytes]] = {}
        """The data of the inputs that the trace depends on."""
        self.inputs = []
        held = list(arrays)
        peeked = self.peeked

        def peek(position: int) -> NDArray:
            peeked[position] = _contents(held[position])
            return held[position]

        for position, (parameter, array) in enumerate(zip(parameters, arrays, strict=True)):
            shape = tuple(
                self.scope.size(name, size) if isinstance(name, str) else size
                for name, size in zip(self.pattern[position], array.shape, strict=True)
            )
            with originating(f"input {parameter.name!r}"):
                primitive = p.Input(position, shape, parameter.dtype, partial(peek, position))
                self.inputs.append(apply(primitive))
        self.outputs = build(self.inputs)
        held.clear()

    def agrees(self, arrays: Sequence[NDArray]) -> bool:
        return all(_contents(arrays[position]) == data for position, data in self.peeked.items())

    def admits(self, pattern: Pattern, bindings: Bindings, arrays: Sequence[NDArray]) -> bool:
        return pattern == self.pattern and self.scope.admits(bindings) and self.agrees(arrays)
