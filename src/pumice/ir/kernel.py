"""Instructions and kernels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeAlias

from pumice.core.dtypes import DType
from pumice.ir.types import Matrix, Type, bytes_of, dtype_of


class Op(Enum):
    """Each comment gives the operands, then what `attribute` holds."""

    CONSTANT = auto()  # ; a number, which fills a matrix
    ARGUMENT = auto()  # ; its place among the kernel's scalars
    BUFFER = auto()  # ; its place among the kernel's buffers
    SHARED = auto()
    LOCAL = auto()
    THREAD = auto()  # within the workgroup; subgroups hold consecutive threads
    GROUP = auto()  # within the dispatch, counted along all axes

    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # integers round towards zero
    REMAINDER = auto()  # of unsigned integers
    NEGATE = auto()
    FMA = auto()
    SQRT = auto()
    EXP2 = auto()
    LOG2 = auto()
    FLOOR = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    EQUAL = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    SELECT = auto()  # condition, if true, if false
    CAST = auto()
    BITCAST = auto()
    PACK = auto()  # the lanes of a vector
    EXTRACT = auto()  # vector; lane

    LOAD = auto()  # memory, index in units of the result, and perhaps a mask: false gives 0
    STORE = auto()  # memory, index in units of the value, value
    IF = auto()  # condition. Two blocks.
    FOR = auto()  # start, stop, step; whether to unroll. Its own value is the counter.
    BARRIER = auto()  # ; scope. Orders shared memory.
    SHUFFLE_XOR = auto()  # value, bits to flip in the subgroup lane

    MATRIX_LOAD = auto()  # shared, index, stride; whether it is stored column by column
    MATRIX_STORE = auto()  # shared, index, stride, matrix
    MATRIX_PRODUCT = auto()  # left, right, sum
    TILE_LOAD = auto()  # buffer, offset, rows, columns, stride, row, column; a TileAccess
    TILE_STORE = auto()  # as TILE_LOAD, then the matrix
    TILE_MAP = auto()  # matrix. Its block begins with three ELEMENTs and ends with a YIELD.
    ELEMENT = auto()  # ; 0 for the row, 1 for the column, 2 for the value
    YIELD = auto()  # value


@dataclass(frozen=True)
class TileAccess:
    """How a workgroup matrix maps to a window on a row-major matrix in a buffer."""

    transposed: bool
    clamped: bool
    """Whether the window may cross the edge, where loads give 0 and stores are dropped."""


@dataclass(eq=False, slots=True)
class Instruction:
    op: Op
    type: Type | None
    operands: tuple[Instruction, ...] = ()
    attribute: Any = None
    blocks: tuple[Block, ...] = ()

    @property
    def result(self) -> Type:
        assert self.type is not None, f"{self.op.name} has no result"
        return self.type


Block: TypeAlias = list[Instruction]

DECLARATIONS = frozenset({Op.CONSTANT, Op.ARGUMENT, Op.BUFFER, Op.SHARED, Op.LOCAL})
"""These stand at the head of a kernel, and are visible everywhere in it."""


def walk(block: Block) -> Iterator[Instruction]:
    for instruction in block:
        yield instruction
        for inner in instruction.blocks:
            yield from walk(inner)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Float arithmetic is strict: no back end may reorder it or assume that it is finite."""

    name: str
    threads: int
    buffers: tuple[DType, ...]
    scalars: tuple[DType, ...]
    body: Block

    def _accessed(self, *ops: Op) -> frozenset[int]:
        targets = (i.operands[0] for i in walk(self.body) if i.op in ops)
        return frozenset(target.attribute for target in targets if target.op is Op.BUFFER)

    @cached_property
    def reads(self) -> frozenset[int]:
        return self._accessed(Op.LOAD, Op.TILE_LOAD)

    @cached_property
    def writes(self) -> frozenset[int]:
        return self._accessed(Op.STORE, Op.TILE_STORE)

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        return frozenset(dtype_of(i.type) for i in walk(self.body) if i.type is not None)

    @cached_property
    def shared_bytes(self) -> int:
        return sum(bytes_of(i.result) for i in self.body if i.op is Op.SHARED)

    @cached_property
    def uses_matrices(self) -> bool:
        return any(isinstance(i.type, Matrix) for i in walk(self.body))

    @cached_property
    def uses_subgroups(self) -> bool:
        return self.uses_matrices or any(i.op is Op.SHUFFLE_XOR for i in walk(self.body))
