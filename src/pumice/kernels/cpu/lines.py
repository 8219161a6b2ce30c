"""How an axis of a formula's domain is cut into lines, so that vectors need no division.

An axis often stands for several of a tensor's, and offsets divide it to find those. Within a line,
each such quotient is one number for all lanes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pumice.core import algebra
from pumice.core.algebra import Index, Quotient, Remainder, Term
from pumice.core.sizes import Bindings
from pumice.kernels import formula as f

_SHORTEST = 7  # with less, gathers take less time than vectors that are mostly empty
_NEAR = 4  # elements that lie so far apart are loaded together, and shuffled
_BASE, _SHUFFLED, _GATHERED = 2, 3, 24  # about the clocks for a vector, where a load takes 1


@dataclass(frozen=True)
class Lines:
    axis: int
    count: Term
    length: Term


def _divisors(term: Term, index: Index) -> Iterator[Term]:
    for atom in algebra.atoms(term):
        if isinstance(atom, Quotient | Remainder) and index in algebra.indices(atom.dividend):
            for inner in algebra.atoms(atom.dividend):
                if inner == index:
                    yield atom.divisor
                elif isinstance(inner, Quotient) and index in algebra.atoms(inner.dividend):
                    yield inner.divisor * atom.divisor
            yield from _divisors(atom.dividend, index)


def _accesses(
    formula: f.Formula, roots: Iterable[int], writes: Sequence[f.Write]
) -> list[f.FormulaStep | f.Write]:
    needed = formula.behind(*roots, *(x for write in writes for x in f.needs(write)))
    return [*(formula.steps[i] for i in needed), *writes]


def lines_of(
    formula: f.Formula, axis: int, roots: Iterable[int], writes: Sequence[f.Write] = ()
) -> Lines:
    """For the steps behind `roots` and `writes`."""
    index, found = formula.domain[axis], set[Term]()
    for step in _accesses(formula, roots, writes):
        if isinstance(step, f.Load | f.Write):
            found.update(_divisors(step.offset, index))
        elif isinstance(step, f.Within | f.Coordinate):
            found.update(_divisors(step.term, index))
    lengths = [
        x
        for x in (*found, index.extent)
        if algebra.is_multiple(index.extent, x) and not algebra.is_below(x, _SHORTEST)
    ]

    def rank(length: Term) -> tuple[int, int, str]:
        return sum(algebra.is_multiple(length, x) for x in lengths), len(str(length)), str(length)

    length = min(lengths, key=rank, default=index.extent)
    return Lines(axis, algebra.exact_quotient(index.extent, length) or 1, length)


def cost(
    formula: f.Formula,
    lines: Lines,
    roots: Iterable[int],
    lanes: int,
    sizes: Bindings | None = None,
) -> float:
    """Of reading an element with vectors along `lines`. Without `sizes`, open ones are large."""
    index, inner, total = formula.domain[lines.axis], Index("inner", lines.length), _BASE
    start = 0 if lines.count == 1 else algebra.of(Index("line", lines.count)) * lines.length
    divergent = set[int | str]()
    for position in formula.behind(*roots):
        step = formula.steps[position]
        if not divergent.isdisjoint(f.needs(step)):
            divergent.add(position)
        if isinstance(step, f.Load):
            offset = algebra.substitute(step.offset, index, start + algebra.of(inner))
            stride = algebra.substitute(offset, inner, algebra.of(inner) + 1) - offset
            is_picked = any(x.name in divergent for x in algebra.indices(offset))
            if is_picked or not isinstance(stride, int) or abs(stride) > _NEAR:
                total += _GATHERED
            elif stride:
                total += 1 if stride == 1 else _SHUFFLED
            divergent.update([position] * (stride != 0))
    length = lines.length if sizes is None else algebra.evaluate(lines.length, sizes)
    return total * (-(-length // lanes) / length if isinstance(length, int) else 1 / lanes)
