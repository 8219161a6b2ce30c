"""The scalar work of a fused kernel, as plain data: equal formulas share one kernel.

A formula is a list of steps over a domain of indices. Steps name earlier ones by position. An
`Index` whose name is a position stands for the value of that `Checked` step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import UnionType
from typing import TypeAlias

from pumice.core import algebra
from pumice.core.algebra import Index, Quotient, Remainder, Term
from pumice.core.caching import cached_property
from pumice.core.dtypes import FLOAT64, DType
from pumice.core.features import Features


@dataclass(frozen=True)
class Load:
    """An element of a buffer. Where `mask` is false it is the step `fill`, or else 0."""

    slot: int
    offset: Term
    mask: int | None
    table: tuple[int, ...] = ()
    """The buffer's contents, if it is a few shifts or masks. Each lane may then know its own."""
    fill: int | None = None
    format: str = ""
    """If the buffer has the bytes of quantised blocks, their format. `offset` counts elements."""
    interleaved: int = 0
    """If the words of those blocks' rows are interleaved for a CPU, the elements of a row."""

    @property
    def varies(self) -> bool:
        return self.mask is not None or bool(self.table or algebra.indices(self.offset))


@dataclass(frozen=True)
class Literal:
    data: bytes
    dtype: DType


@dataclass(frozen=True)
class ScalarArgument:
    """A float32 that each launch supplies, so that kernels which differ only in it are one."""

    position: int


@dataclass(frozen=True)
class Coordinate:
    """The value of an index expression, as an int32."""

    term: Term


@dataclass(frozen=True)
class SizeValue:
    """The value of an expression of sizes alone, as an int64."""

    term: Term


@dataclass(frozen=True)
class Within:
    """Whether `0 <= term < extent`, and `mask` holds."""

    term: Term
    extent: Term
    mask: int | None


@dataclass(frozen=True)
class Checked:
    """An index from data, made safe. One that is out of range sets the flag in `slot`."""

    index: int
    extent: Term
    mask: int | None
    slot: int | None
    """None where the index's type holds nothing out of range."""


@dataclass(frozen=True)
class Apply:
    function: str
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Draw:
    """A random number. Its operands are those of `variates.draw`."""

    kind: str
    dtype: DType
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Convert:
    operand: int
    dtype: DType
    rounds: bool


@dataclass(frozen=True)
class Reinterpret:
    operand: int
    source: DType
    dtype: DType


@dataclass(frozen=True)
class Accumulator:
    """What the template itself computed: a matmul, or its n-th reduction."""

    position: int


FormulaStep: TypeAlias = (
    Load | Literal | ScalarArgument | Coordinate | Within | Checked | Accumulator
) | (SizeValue | Apply | Draw | Convert | Reinterpret)


@dataclass(frozen=True)
class Write:
    slot: int
    offset: Term
    value: int
    mask: int | None = None


def needs(step: FormulaStep | Write) -> list[int]:
    """The earlier steps that `step` uses."""
    term: Term = 0
    direct: tuple[int | None, ...] = ()
    match step:
        case Load(_, offset, mask, _, fill):
            term, direct = offset, (mask, fill)
        case Within(offset, _, mask):
            term, direct = offset, (mask,)
        case Coordinate(offset):
            term = offset
        case Checked(index, _, mask):
            direct = (index, mask)
        case Apply(_, operands) | Draw(_, _, operands):
            direct = operands
        case Write(_, offset, value, mask):
            term, direct = offset, (value, mask)
        case Convert(operand) | Reinterpret(operand):
            direct = (operand,)
    names = (*direct, *(index.name for index in algebra.indices(term)))
    return [name for name in names if isinstance(name, int)]


@dataclass(frozen=True)
class Formula:
    domain: tuple[Index, ...]
    dtypes: tuple[DType, ...]
    """What each slot's buffer holds."""
    steps: tuple[FormulaStep, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.domain, self.dtypes, self.steps))

    @property
    def extents(self) -> tuple[Term, ...]:
        return tuple(index.extent for index in self.domain)

    @cached_property
    def reach(self) -> frozenset[Term]:
        """Bounds on what it counts to, apart from offsets. Sums may wrap, but dividends may not."""
        exact = {step.term for step in self.steps if isinstance(step, Within)}
        exact |= {step.extent for step in self.steps if isinstance(step, Within | Checked)}
        # These are signed, and so have half the range.
        exact |= {step.term * 2 for step in self.steps if isinstance(step, Coordinate)}
        pending = [*exact, *(step.offset for step in self.steps if isinstance(step, Load))]
        while pending:
            atoms = algebra.atoms(pending.pop())
            dividends = {atom.dividend for atom in atoms if isinstance(atom, Quotient | Remainder)}
            pending += (new := set(filter(algebra.indices, dividends)) - exact)
            exact |= new
        bounds = map(algebra.greatest, exact)
        return frozenset([*self.extents, *(bound for bound in bounds if bound is not None)])

    @cached_property
    def _has_doubles(self) -> bool:
        made = (step.dtype for step in self.steps if isinstance(step, Convert | Draw | Reinterpret))
        return any(dtype == FLOAT64 for dtype in (*self.dtypes, *made))

    def is_emulated(self, device: Features) -> bool:
        """Each operation is then hundreds of instructions, so a kernel should repeat few."""
        return FLOAT64 in device.emulated and self._has_doubles

    def behind(self, *roots: int) -> list[int]:
        """`roots` and the steps that they need, in order."""
        needed = set(roots)
        for position in range(max(roots, default=-1), -1, -1):
            if position in needed:
                needed.update(needs(self.steps[position]))
        return sorted(needed)

    def early_reads(self, writes: Sequence[Write]) -> list[int]:
        """The loads behind `writes` whose places depend on no data."""

        def is_early(position: int) -> bool:
            *others, _ = self.behind(position)
            return all(isinstance(self.steps[i], Within) for i in others)

        found = self.behind(*(write.value for write in writes))
        return [i for i in found if isinstance(self.steps[i], Load) and is_early(i)]

    def _main_read(self, root: int) -> Load | None:
        steps = (self.steps[position] for position in self.behind(root))
        reads = [step for step in steps if isinstance(step, Load)]
        return max(reads, key=lambda read: len(algebra.indices(read.offset)), default=None)

    def runs_along(self, root: int, axis: int) -> bool:
        """Whether the main read behind `root` finds neighbours along `axis` side by side.

        They may share a word, as packed weights do.
        """
        main, index = self._main_read(root), self.domain[axis]
        if main is None:
            return False
        is_packed = not any(_steps_by_one(main.offset, i, Remainder) for i in self.domain)
        return _steps_by_one(main.offset, index, Remainder | Quotient if is_packed else Remainder)

    def _ends(self, offset: Term, axis: int, width: int) -> list[Term]:
        """At the first and the last of a run of `width` along `axis`, if such runs fill that."""
        along = self.domain[axis]
        if (runs := algebra.exact_quotient(along.extent, width)) is None:
            return []
        start = algebra.of(Index("run", runs)) * width
        return [algebra.substitute(offset, along, start + i) for i in (0, width - 1)]

    def is_aligned(self, offset: Term, axis: int, width: int) -> bool:
        """Whether each run of `width` along `axis` is one whole vector in memory."""
        ends = self._ends(offset, axis, width)
        return bool(ends) and algebra.is_multiple(ends[0], width) and ends[1] - ends[0] == width - 1

    def is_shared(self, offset: Term, axis: int, width: int) -> bool:
        """Whether each such run begins and ends at one element."""
        return len({*self._ends(offset, axis, width)}) == 1

    def store_width(self, writes: Sequence[Write], axis: int) -> int:
        """That at which neighbouring threads' stores lie side by side."""
        widest = 8 if all(self.dtypes[write.slot].itemsize < 4 for write in writes) else 4
        for width in (widest, 4):
            if all(self.is_aligned(write.offset, axis, width) for write in writes):
                return width
        return 1

    @property
    def full_width(self) -> int:
        return 8 if all(dtype.itemsize < 4 for dtype in self.dtypes) else 4

    def widest(self, axis: int, root: int | None = None, most: int = 8) -> int:
        """The vector width along `axis` that fills 16 bytes best and divides its extent.

        With `root`, only the main read behind that counts, which may take the `most`.
        """
        width = self.full_width
        if root is not None and (main := self._main_read(root)) and self.runs_along(root, axis):
            is_packed = main.format or not _steps_by_one(main.offset, self.domain[axis], Remainder)
            width = most if is_packed else min(most, max(4, 16 // self.dtypes[main.slot].itemsize))
        while not algebra.is_multiple(self.domain[axis].extent, width):
            width //= 2
        return width


def _steps_by_one(term: Term, index: Index, through: type | UnionType) -> bool:
    atoms = (factors[0] for factors, c in algebra.terms(term) if c == 1 and len(factors) == 1)
    return any(
        _steps_by_one(atom.dividend, index, through)
        if isinstance(atom, Quotient | Remainder) and isinstance(atom, through)
        else atom == index
        for atom in atoms
    )
