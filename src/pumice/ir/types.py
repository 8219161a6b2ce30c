"""The types of IR values. A scalar's type is its dtype."""

from dataclasses import dataclass
from enum import Enum
from typing import TypeAlias

import numpy as np

from pumice.core.dtypes import DType

VECTOR_BYTES = 16
"""The widest single access to memory."""


class ThreadScope(Enum):
    SUBGROUP = "subgroup"
    WORKGROUP = "workgroup"


class MatrixRole(Enum):
    """A matrix's place in `left @ right + sum`."""

    LEFT = "left"
    RIGHT = "right"
    SUM = "sum"


@dataclass(frozen=True)
class VectorType:
    """Neighbouring elements that move to or from memory at once. Arithmetic is on scalars."""

    dtype: DType
    width: int

    def __str__(self) -> str:
        return f"{self.dtype}x{self.width}"


@dataclass(frozen=True)
class Matrix:
    """A cooperative matrix: its elements are spread over the threads of a subgroup."""

    dtype: DType
    rows: int
    columns: int
    role: MatrixRole

    def __str__(self) -> str:
        return f"{self.role.value} {self.dtype}[{self.rows}, {self.columns}]"


Element: TypeAlias = DType | VectorType | Matrix


@dataclass(frozen=True)
class Memory:
    """Indexable storage. A buffer's length is not known to the kernel."""

    element: Element
    length: int | None = None

    def __str__(self) -> str:
        return f"{self.element}[{self.length or ''}]"


Type: TypeAlias = Element | Memory


def dtype_of(type_: Type) -> DType:
    if isinstance(type_, np.dtype):
        return type_
    return dtype_of(type_.element) if isinstance(type_, Memory) else type_.dtype


def width_of(type_: Type) -> int:
    return type_.width if isinstance(type_, VectorType) else 1


def bytes_of(type_: Type) -> int:
    if isinstance(type_, Memory):
        return bytes_of(type_.element) * (type_.length or 0)
    return dtype_of(type_).itemsize * width_of(type_)


def vector(dtype: DType, width: int) -> DType | VectorType:
    return dtype if width == 1 else VectorType(dtype, width)


def same(a: Type | None, b: Type | None) -> bool:
    """Equality of types. NumPy's own would take a vector, or None, for a dtype."""
    return type(a) is type(b) and a == b
