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

SHORTEST = 7  # with less, gathers take less time than vectors that are mostly empty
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


def _place(step: f.FormulaStep | f.Write) -> Term:
    if isinstance(step, f.Within | f.Coordinate):
        return step.term
    return step.offset if isinstance(step, f.Load | f.Write) else 0


def _all_divisors(
    formula: f.Formula, axis: int, roots: Iterable[int], writes: Sequence[f.Write]
) -> set[Term]:
    """Of an axis and its extent, in the steps behind `roots` and `writes`."""
    index, found = formula.domain[axis], set[Term]()
    needed = formula.behind(*roots, *(x for write in writes for x in f.needs(write)))
    for step in (*(formula.steps[i] for i in needed), *writes):
        found.update(_divisors(_place(step), index))
    return {x for x in found if algebra.is_multiple(index.extent, x)}


def parts_of(formula: f.Formula, writes: Sequence[f.Write]) -> int:
    """The few neighbours that its only axis treats differently, as a complex number's parts."""
    found = _all_divisors(formula, 0, (), writes) if not has_draws(formula) else ()
    return min((x for x in found if isinstance(x, int) and x <= _NEAR), default=1)


def has_draws(formula: f.Formula) -> bool:
    return any(isinstance(step, f.Draw) for step in formula.steps)


def lines_of(
    formula: f.Formula, axis: int, roots: Iterable[int], writes: Sequence[f.Write] = ()
) -> Lines:
    index, found = formula.domain[axis], _all_divisors(formula, axis, roots, writes)
    lengths = [x for x in (*found, index.extent) if not algebra.is_below(x, SHORTEST)]

    def rank(length: Term) -> tuple[int, int, str]:
        return sum(algebra.is_multiple(length, x) for x in lengths), len(str(length)), str(length)

    length = min(lengths, key=rank, default=index.extent)
    return Lines(axis, algebra.exact_quotient(index.extent, length) or 1, length)


def stride(formula: f.Formula, lines: Lines, offset: Term) -> int | None:
    """From one lane to the next, if that is always the same."""
    index, inner = formula.domain[lines.axis], Index("inner", lines.length)
    start = 0 if lines.count == 1 else algebra.of(Index("line", lines.count)) * lines.length

    def step(term: Term) -> Term:
        term = algebra.substitute(term, index, start + algebra.of(inner))
        return algebra.substitute(term, inner, algebra.of(inner) + 1) - term

    looked_up = (x.name for x in algebra.indices(offset) if isinstance(x.name, int))
    for own in (formula.steps[i] for i in formula.behind(*looked_up)):
        if step(_place(own)) != 0:
            return None
    return found if isinstance(found := step(offset), int) else None


def cost(
    formula: f.Formula,
    lines: Lines,
    roots: Iterable[int],
    lanes: int,
    sizes: Bindings | None = None,
) -> float:
    """Of reading an element with vectors along `lines`. Without `sizes`, open ones are large."""
    reads = (x for i in formula.behind(*roots) if isinstance(x := formula.steps[i], f.Load))
    total = _BASE
    for apart in (stride(formula, lines, read.offset) for read in reads):
        is_near = apart is not None and abs(apart) <= _NEAR
        total += int(apart == 1) if apart in (0, 1) else _SHUFFLED if is_near else _GATHERED
    length = lines.length if sizes is None else algebra.evaluate(lines.length, sizes)
    return total * (-(-length // lanes) / length if isinstance(length, int) else 1 / lanes)
