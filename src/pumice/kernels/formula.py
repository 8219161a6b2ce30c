"""The scalar work of a fused kernel, as plain data: equal formulas share one kernel.

A formula is a list of steps over a domain of indices. Steps name earlier ones by position. An
`Index` whose name is a position stands for the value of that `Checked` step.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from pumice.core import algebra
from pumice.core.algebra import Index, Quotient, Remainder, Term
from pumice.core.dtypes import DType


@dataclass(frozen=True)
class Read:
    """An element of a buffer; 0 where `mask` is false."""

    slot: int
    offset: Term
    mask: int | None


@dataclass(frozen=True)
class Literal:
    data: bytes
    dtype: DType


@dataclass(frozen=True)
class Scalar:
    """A float32 that each launch supplies, so that kernels which differ only in it are one."""

    position: int


@dataclass(frozen=True)
class Coordinate:
    """The value of an index expression, as an int32."""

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
class Call:
    function: str
    operands: tuple[int, ...]


@dataclass(frozen=True)
class Convert:
    operand: int
    dtype: DType
    rounds: bool


@dataclass(frozen=True)
class Bitcast:
    operand: int
    source: DType
    dtype: DType


@dataclass(frozen=True)
class Result:
    """What the template itself computed: a product, or its n-th reduction."""

    position: int


Step: TypeAlias = (
    Read | Literal | Scalar | Coordinate | Within | Checked | Call | Convert | Bitcast | Result
)


@dataclass(frozen=True)
class Write:
    slot: int
    offset: Term
    value: int
    mask: int | None = None


def needs(step: Step | Write) -> list[int]:
    """The earlier steps that `step` uses."""
    term: Term = 0
    direct: tuple[int | None, ...] = ()
    match step:
        case Read(_, offset, mask) | Within(offset, _, mask):
            term, direct = offset, (mask,)
        case Coordinate(offset):
            term = offset
        case Checked(index, _, mask):
            direct = (index, mask)
        case Call(_, operands):
            direct = operands
        case Write(_, offset, value, mask):
            term, direct = offset, (value, mask)
        case Convert(operand) | Bitcast(operand):
            direct = (operand,)
    names = (*direct, *(index.name for index in algebra.indices(term)))
    return [name for name in names if isinstance(name, int)]


@dataclass(frozen=True)
class Formula:
    domain: tuple[Index, ...]
    dtypes: tuple[DType, ...]
    """What each slot's buffer holds."""
    steps: tuple[Step, ...]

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
        pending = [*exact, *(step.offset for step in self.steps if isinstance(step, Read))]
        while pending:
            atoms = algebra.atoms(pending.pop())
            dividends = {atom.dividend for atom in atoms if isinstance(atom, Quotient | Remainder)}
            pending += (new := set(filter(algebra.indices, dividends)) - exact)
            exact |= new
        bounds = map(algebra.greatest, exact)
        return frozenset([*self.extents, *(bound for bound in bounds if bound is not None)])

    def behind(self, *roots: int) -> list[int]:
        """`roots` and the steps that they need, in order."""
        needed = set(roots)
        for position in range(max(roots, default=-1), -1, -1):
            if position in needed:
                needed.update(needs(self.steps[position]))
        return sorted(needed)

    def runs_along(self, root: int, axis: int) -> bool:
        """Whether the main read behind `root` finds neighbours along `axis` side by side."""
        steps = (self.steps[position] for position in self.behind(root))
        offsets = [step.offset for step in steps if isinstance(step, Read)]
        main = max(offsets, key=lambda offset: len(algebra.indices(offset)), default=0)
        return _has_unit_stride(main, self.domain[axis])

    def widest(self, axis: int) -> int:
        """The vector width along `axis` that fills 16 bytes best and divides its extent."""
        width = 8 if all(dtype.itemsize < 4 for dtype in self.dtypes) else 4
        while not algebra.is_multiple(self.domain[axis].extent, width):
            width //= 2
        return width


def _has_unit_stride(term: Term, index: Index) -> bool:
    atoms = (factors[0] for factors, c in algebra.terms(term) if c == 1 and len(factors) == 1)
    return any(
        _has_unit_stride(atom.dividend, index) if isinstance(atom, Remainder) else atom == index
        for atom in atoms
    )
