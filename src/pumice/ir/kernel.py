"""Instructions and kernels."""

from __future__ import annotations

import linecache
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from pumice.core.caching import cached_property
from pumice.core.dtypes import DType
from pumice.ir.types import Matrix, Type, bytes_of, dtype_of


class Op(Enum):
    """Each comment gives the operands, then what `attribute` holds."""

    __hash__ = object.__hash__  # an Enum's own is Python code, and a trace takes thousands

    CONSTANT = auto()  # ; a number, which fills a matrix
    ARGUMENT = auto()  # ; its place among the kernel's scalars
    BUFFER = auto()  # ; its place among the kernel's buffers
    SHARED = auto()
    LOCAL = auto()
    THREAD = auto()  # within the workgroup; subgroups hold consecutive threads
    GROUP = auto()  # within the dispatch, counted along all axes

    ADD = auto()  # also of matrices
    SUBTRACT = auto()
    MULTIPLY = auto()
    MULTIPLY_HIGH = auto()  # of unsigned integers: the half of the product that does not fit
    DIVIDE = auto()  # integers round towards zero
    REMAINDER = auto()  # of unsigned integers
    NEGATE = auto()
    FMA = auto()
    DOT = auto()  # two words and a total, float32 for float16 or int32 for int8; on a CPU, `Bytes`
    CLAMP = auto()  # value, least, greatest. NaN gives the least, where floats are strict.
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
    CAST = auto()  # also of a matrix of sums to a left operand, where the device `converts`
    BITCAST = auto()
    PACK = auto()  # the lanes of a vector, or a thread's elements of a matrix of sums
    EXTRACT = auto()  # such a vector or matrix; lane
    LEADING_ZEROS = auto()  # of a uint32 that is not 0
    CALL = auto()  # the arguments; a `Routine`

    LOAD = auto()  # memory, index in units of the result; perhaps a mask, and what false gives or 0
    STORE = auto()  # memory, index in units of the value, value
    PREFETCH = auto()  # buffer, any index. Only on a CPU.
    ATOMIC = auto()  # memory, index, value, and what "compare" expects; one of `ATOMICS`
    IF = auto()  # condition. Two blocks.
    FOR = auto()  # start, stop, step; whether unrolling helps. Its own value is the counter.
    LOOP = auto()  # One block, which repeats.
    BREAK = auto()  # condition. It stands directly in the block of a loop.
    BARRIER = auto()  # ; scope. Orders shared memory.
    SHUFFLE = auto()  # value, the subgroup lane to take it from
    SHUFFLE_XOR = auto()  # value, bits to flip in the subgroup lane
    ANY = auto()  # condition, over the subgroup. Only beside matrices.

    MATRIX_LOAD = auto()  # shared, index, stride; whether it is stored column by column
    MATRIX_STORE = auto()  # shared, index, stride, matrix
    MATRIX_PRODUCT = auto()  # left, right, sum

    # These go on in the background, and only where there are warpgroups.
    COPY = auto()  # shared, index, and the operands of a load of 16 bytes
    AWAIT_COPIES = auto()  # ; how many batches may go on. It ends one.
    WARPGROUP_PRODUCT = auto()  # local sums, shared, left, right; a `WarpgroupMma`
    AWAIT_MMA = auto()  # local sums; how many products may go on


class Bytes(Enum):
    """What the left word of a dot product holds."""

    SIGNED = auto()
    UNSIGNED = auto()
    SMALL = auto()
    """From 0 to 127."""


ATOMICS = ("add", "minimum", "maximum", "and", "or", "xor", "exchange", "compare")
"""Each gives the old element. In a buffer it may take a float's bits as an unsigned integer."""


@dataclass(frozen=True, eq=False, repr=False)
class Routine:
    """A pure function from `ARGUMENT`s of uint32 to one value, which may be a vector."""

    name: str
    body: Block
    result: Instruction

    def __repr__(self) -> str:
        return self.name


class WarpgroupMma(NamedTuple):
    """How four subgroups find 64 rows on the left, and all the columns of their sums on the right.

    An operand is the index at which it begins. Its lines are cut into blocks of 8 vectors, which
    lie one block after the other. Within one, vector v of line l is at 8l + (v xor l mod 8). The
    left one may also be a local array of matrices, one for each step.
    """

    dtype: DType
    steps: int
    """Along K, of two vectors each."""
    left_lines: int
    left_k_major: bool
    right_lines: int
    right_k_major: bool


class SourceLine(NamedTuple):
    """A line of a user's source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}\n{linecache.getline(self.file, self.line).rstrip()}"


@dataclass(eq=False, slots=True)
class Instruction:
    op: Op
    type: Type | None
    operands: tuple[Instruction, ...] = ()
    attribute: Any = None
    blocks: tuple[Block, ...] = ()
    place: SourceLine | None = None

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


@dataclass(frozen=True)
class Signature:
    """What it takes to run a kernel whose code is at hand."""

    name: str
    threads: int
    buffers: tuple[DType, ...]
    scalars: tuple[DType, ...]
    reads: frozenset[int]
    writes: frozenset[int]
    """It may read these too."""
    uses_matrices: bool
    uses_subgroups: bool

    @property
    def scalar_format(self) -> str:
        """For `struct`."""
        return "".join({"u": "I", "i": "i", "f": "f"}[dtype.kind] for dtype in self.scalars)


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    threads: int
    buffers: tuple[DType, ...]
    scalars: tuple[DType, ...]
    body: Block
    is_strict: bool = True
    """Whether no back end may reorder float arithmetic, or assume that it is finite."""

    @cached_property
    def signature(self) -> Signature:
        instructions = list(walk(self.body))

        def accessed(*ops: Op) -> frozenset[int]:
            targets = (i.operands[0] for i in instructions if i.op in ops)
            return frozenset(target.attribute for target in targets if target.op is Op.BUFFER)

        matrices = any(isinstance(i.type, Matrix) for i in instructions)
        subgroups = matrices or any(i.op in (Op.SHUFFLE, Op.SHUFFLE_XOR) for i in instructions)
        writes = accessed(Op.STORE, Op.ATOMIC)
        uses = (accessed(Op.LOAD) - writes, writes, matrices, subgroups)
        return Signature(self.name, self.threads, self.buffers, self.scalars, *uses)

    @cached_property
    def uses_warpgroups(self) -> bool:
        return any(i.op is Op.WARPGROUP_PRODUCT for i in walk(self.body))

    @cached_property
    def dtypes(self) -> frozenset[DType]:
        types = {id(i.type): i.type for i in walk(self.body) if i.type is not None}
        return frozenset(map(dtype_of, types.values()))

    @cached_property
    def shared_bytes(self) -> int:
        return sum(bytes_of(i.result) for i in self.body if i.op is Op.SHARED)
