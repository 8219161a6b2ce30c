"""What every primitive has, and the checks that several share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from pumice.core import sizes
from pumice.core.dtypes import DType, NDArray
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Shape, Size

Resolve: TypeAlias = Callable[[Size], int]
Inferred: TypeAlias = tuple[Shape, DType]


class Typed(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...


class Primitive:
    foldable: ClassVar[bool] = True
    """Whether constant inputs make it a constant."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        raise NotImplementedError

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def offsets(self) -> Shape:
        """The sizes that it depends on, apart from its own shape."""
        return ()


def same_dtype(name: str, inputs: Sequence[Typed]) -> DType:
    if any(other.dtype != inputs[0].dtype for other in inputs):
        found = " and ".join(str(other.dtype) for other in inputs)
        raise ShapeError(f"{name} needs operands of one dtype, got {found}")
    return inputs[0].dtype


def require_countable(length: Size) -> None:
    if length >= 2**31:
        raise UnsupportedError(f"it cannot number {sizes.current(length):,} elements in 32 bits")


def replaced(shape: Shape, changes: dict[int, Size]) -> Shape:
    return tuple(changes.get(axis, size) for axis, size in enumerate(shape))
