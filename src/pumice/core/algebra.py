"""Integer polynomials over named sizes and bounded indices.

Equal polynomials are equal objects, and a constant one is a plain int. The same algebra
describes a tensor's sizes and the offsets that a fused kernel reads.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

from pumice.core.caching import cached_property


class _Atom:
    """A factor that multiplication cannot take apart."""

    def __hash__(self) -> int:
        return self.rank

    @cached_property
    def rank(self) -> int:
        """Orders the factors of a product. Unlike a string's hash, it is the same in every run."""
        fields = (type(self).__name__, *(getattr(self, name) for name in self.__match_args__))
        return hash(tuple(zlib.crc32(f.encode()) if isinstance(f, str) else f for f in fields))

    __match_args__: tuple[str, ...] = ()


@dataclass(frozen=True)
class Symbol(_Atom):
    """A size that is known when a call is made, and is never below `least`."""

    name: str
    least: int = 0
    __hash__ = _Atom.__hash__


@dataclass(frozen=True)
class Index(_Atom):
    """A position that varies within a kernel, from 0 up to but excluding `extent`."""

    name: str | int
    extent: Term
    __hash__ = _Atom.__hash__


@dataclass(frozen=True)
class Quotient(_Atom):
    dividend: Term
    divisor: Term
    __hash__ = _Atom.__hash__


@dataclass(frozen=True)
class Remainder(_Atom):
    dividend: Term
    divisor: Term
    __hash__ = _Atom.__hash__


Atom: TypeAlias = Symbol | Index | Quotient | Remainder
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]


@dataclass(frozen=True)
class Expr:
    """A sum of products of atoms, each with a coefficient other than 0."""

    terms: Terms

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    @cached_property
    def indices(self) -> frozenset[Index]:
        return frozenset().union(*(indices_of_atom(atom) for atom in atoms(self)))

    def __add__(self, other: Term) -> Term:
        return collect((*self.terms, *terms(other)))

    def __mul__(self, other: Term) -> Term:
        if isinstance(other, int) and other:  # the order of the terms stays
            return self if other == 1 else Expr(tuple([(a, i * other) for a, i in self.terms]))
        return collect((_ordered((*a, *b)), i * j) for a, i in self.terms for b, j in terms(other))

    def __neg__(self) -> Term:
        return self * -1

    def __sub__(self, other: Term) -> Term:
        return self + -other

    def __rsub__(self, other: int) -> Term:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        def spell(atom: Atom) -> str:
            if isinstance(atom, Symbol | Index):
                return str(atom.name)
            sign = "//" if isinstance(atom, Quotient) else "%"
            return f"(({atom.dividend}) {sign} ({atom.divisor}))"

        products = (
            "*".join([*([str(c)] if c != 1 or not factors else []), *map(spell, factors)])
            for factors, c in self.terms
        )
        return " + ".join(products).replace("+ -", "- ")


Term: TypeAlias = int | Expr


def _ordered(factors: Iterable[Atom]) -> Monomial:
    return tuple(sorted(factors, key=hash))


def collect(products: Iterable[tuple[Monomial, int]]) -> Term:
    """The sum of `products`, with the terms of highest degree first."""
    sums: dict[Monomial, int] = {}
    for factors, coefficient in products:
        sums[factors] = sums.get(factors, 0) + coefficient
    kept = [item for item in sums.items() if item[1]]
    if not any(factors for factors, _ in kept):
        return sums.get((), 0)
    return Expr(tuple(sorted(kept, key=lambda item: (-len(item[0]), hash(item[0])))))


def of(*factors: Atom) -> Expr:
    return Expr(((_ordered(factors), 1),))


def terms(term: Term) -> Terms:
    if isinstance(term, Expr):
        return term.terms
    return (((), term),) if term else ()


def atoms(term: Term) -> Iterator[Atom]:
    return (atom for factors, _ in terms(term) for atom in factors)


def product(factors: Iterable[Term]) -> Term:
    result: Term = 1
    for factor in factors:
        result = result * factor
    return result


def indices(term: Term) -> frozenset[Index]:
    return term.indices if isinstance(term, Expr) else frozenset()


def indices_of_atom(atom: Atom) -> frozenset[Index]:
    if isinstance(atom, Symbol):
        return frozenset()
    return frozenset([atom]) if isinstance(atom, Index) else indices(atom.dividend)


@lru_cache(maxsize=8192)
def by_position(term: Term) -> tuple[tuple[Monomial, Term], ...]:
    """`term` as a sum of products of atoms that vary within a kernel, each times a size."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for factors, coefficient in terms(term):
        varying = tuple(atom for atom in factors if indices_of_atom(atom))
        fixed = tuple(atom for atom in factors if not indices_of_atom(atom))
        groups.setdefault(varying, []).append((fixed, coefficient))
    return tuple((varying, collect(sizes)) for varying, sizes in groups.items())


def evaluate(term: Term, values: Mapping[str | int, int]) -> int:
    """The value of `term`, given that of each symbol and index by name."""
    return term if isinstance(term, int) else _evaluate(term, values, {})


def _evaluate(term: Term, values: Mapping[str | int, int], known: dict[Atom, int]) -> int:
    total = 0
    for factors, coefficient in terms(term):
        for atom in factors:
            if isinstance(atom, (Symbol, Index)):  # a union would be built each time
                coefficient *= values[atom.name]
                continue
            if atom not in known:  # `n - n // 10`, nested, holds each level twice
                dividend = _evaluate(atom.dividend, values, known)
                both = divmod(dividend, _evaluate(atom.divisor, values, known))
                known[atom] = both[isinstance(atom, Remainder)]
            coefficient *= known[atom]
        total += coefficient
    return total


Nested: TypeAlias = "Term | tuple[Nested, ...]"


@lru_cache(maxsize=4096)
def compiled(nested: Nested) -> Callable[[Mapping[str | int, int]], Any]:
    """As `evaluate`, for tuples of terms too, and far faster. It is for what every call needs."""
    variables: dict[Atom | Nested, str] = {}
    lines, scope = ["def evaluate(values):"], dict[str, Any]()

    def variable(item: Atom | Nested) -> str:
        if isinstance(item, int):
            return f"{item:d}"
        if item not in variables:
            value = spell(item)
            variables[item] = f"v{len(variables)}"
            lines.append(f" {variables[item]} = {value}")
        return variables[item]

    def spell(item: Atom | Expr | tuple[Nested, ...]) -> str:
        if isinstance(item, tuple):
            return f"({''.join(f'{variable(x)},' for x in item)})"
        if isinstance(item, Expr):
            products = ["*".join(map(variable, (c, *atoms))) for atoms, c in item.terms]
            return "+".join(products) if len(products) < 64 else f"sum([{','.join(products)}])"
        if isinstance(item, Symbol | Index):
            scope[key := f"name{len(scope)}"] = item.name  # a name never becomes source
            return f"values[{key}]"
        sign = "//" if isinstance(item, Quotient) else "%"
        return f"{variable(item.dividend)} {sign} {variable(item.divisor)}"

    lines.append(f" return {variable(nested)}")
    exec("\n".join(lines), scope)
    function: Callable[[Mapping[str | int, int]], Any] = scope["evaluate"]
    return function


@lru_cache(maxsize=16384)
def names(term: Term) -> frozenset[str]:
    """Those of its symbols, apart from the ones that only bound an index."""
    own = (atom.name for atom in atoms(term) if isinstance(atom, Symbol))
    nested = (atom for atom in atoms(term) if isinstance(atom, Quotient | Remainder))
    return frozenset(own).union(*(names(x.dividend) | names(x.divisor) for x in nested))


@lru_cache(maxsize=4096)
def shrinking(term: Term) -> frozenset[str]:
    """The symbols whose growth may make it smaller."""
    found = frozenset[str]()
    for factors, coefficient in terms(term):
        for atom in factors:
            if coefficient < 0 or isinstance(atom, Remainder):
                found |= names(of(atom))
            elif isinstance(atom, Quotient):
                found |= shrinking(atom.dividend) | names(atom.divisor)
    return found


def _replace_atoms(term: Term, replace: Callable[[Atom], Term]) -> Term:
    products = (c * product(map(replace, factors)) for factors, c in terms(term))
    return collect(item for part in products for item in terms(part))


@lru_cache(maxsize=8192)
def substitute(term: Term, index: Index, replacement: Term) -> Term:
    def replace(atom: Atom) -> Term:
        if atom == index:
            return replacement
        if isinstance(atom, Symbol | Index) or index not in indices(atom.dividend):
            return of(atom)
        both = divide(substitute(atom.dividend, index, replacement), atom.divisor)
        return both[isinstance(atom, Remainder)]

    return recombine(_replace_atoms(term, replace)) if index in indices(term) else term


def binder(values: Mapping[str | int, Term]) -> Callable[[Term], Term]:
    """A function that puts `values` in the place of those of a term's symbols that it names."""

    @cache
    def replace(atom: Atom) -> Term:
        if isinstance(atom, Symbol):
            return values.get(atom.name, of(atom))
        if isinstance(atom, Index):
            return of(Index(atom.name, bind(atom.extent)))
        return divide(bind(atom.dividend), bind(atom.divisor))[isinstance(atom, Remainder)]

    def bind(term: Term) -> Term:
        return recombine(_replace_atoms(term, replace))

    return bind


# Bounds


@lru_cache(maxsize=16384)
def is_nonnegative(term: Term) -> bool:
    """Whether `term` is provably at least 0. False means only that no proof was found."""
    least = _extreme(term, greatest=False)
    if least is None or isinstance(least, int):
        return least is not None and least >= 0
    floors = {atom: _least_size(atom) for atom in atoms(least)}
    if None in floors.values():
        return False
    # With each atom counted from its own floor, no coefficient may be negative.
    shifted = _replace_atoms(least, lambda atom: of(atom) + (floors[atom] or 0))
    return all(coefficient > 0 for _, coefficient in terms(shifted))


def is_below(term: Term, limit: Term) -> bool:
    return is_nonnegative(limit - term - 1)


def greatest(term: Term) -> Term | None:
    """An upper bound over all values of its indices, if one is found."""
    return _extreme(term, greatest=True)


def _least_size(atom: Atom) -> int | None:
    if isinstance(atom, Symbol):
        return atom.least
    return None if isinstance(atom, Quotient) and not is_nonnegative(atom.dividend) else 0


def _extreme(term: Term, *, greatest: bool) -> Term | None:
    """A bound on `term` over all values of its indices, in terms of sizes alone."""
    if not indices(term):
        return term
    bound: Term = 0
    for varying, size in by_position(term):
        ceilings = [_ceiling(atom) for atom in varying]
        if None in ceilings:
            return None
        towards = size if greatest else -size
        if not varying or is_nonnegative(towards):
            bound = bound + size * product(c for c in ceilings if c is not None)
        elif not is_nonnegative(-towards):
            return None
    return bound


def _ceiling(atom: Atom) -> Term | None:
    """The greatest value of a varying atom, provided that it is never negative."""
    match atom:
        case Index(_, limit) | Remainder(_, limit):
            return limit - 1
        case Quotient(dividend, divisor) if is_nonnegative(dividend):
            greatest = _extreme(dividend, greatest=True)
            return None if greatest is None else divide(greatest, divisor)[0]
    return None


# Division


def _long_division(dividend: Term, divisor: Term) -> tuple[Term, Term]:
    """Some `q` and `r` with `dividend == q * divisor + r`, taking out the evident multiples."""
    lead, scale = terms(divisor)[0]
    multiples = []
    for factors, coefficient in terms(dividend):
        rest = list(factors)
        for atom in lead:
            if atom not in rest:
                break
            rest.remove(atom)
        else:
            if coefficient % scale == 0 or (not factors and coefficient > 0):
                multiples.append((tuple(rest), coefficient // scale))
    quotient = collect(multiples)
    return quotient, dividend - quotient * divisor


def exact_quotient(dividend: Term, divisor: Term) -> Term | None:
    """`dividend / divisor`, if it provably leaves no remainder."""
    if divisor == 0:
        return None
    quotient, rest = _long_division(dividend, divisor)
    return quotient if rest == 0 else None


def is_multiple(term: Term, divisor: Term) -> bool:
    return exact_quotient(term, divisor) is not None


@lru_cache(maxsize=16384)
def divide(dividend: Term, divisor: Term) -> tuple[Term, Term]:
    """Floor division and its remainder, by a positive size.

    Kernels divide unsigned numbers, so a dividend is only split into parts that are not negative.
    """
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    whole, rest = _long_division(dividend, divisor)
    if not is_nonnegative(rest):
        whole, rest = whole - 1, rest + divisor
        if not is_nonnegative(rest):
            return of(Quotient(dividend, divisor)), of(Remainder(dividend, divisor))
    if rest == 0 or is_below(rest, divisor):
        return whole, rest
    quotient, remainder = _divide_rest(rest, divisor)
    return whole + quotient, remainder


def _divide_rest(rest: Term, divisor: Term) -> tuple[Term, Term]:
    for factor in _common_factors(rest, divisor):
        high, low = _long_division(rest, factor)
        if is_nonnegative(low) and is_below(low, factor):
            quotient, remainder = divide(high, _long_division(divisor, factor)[0])
            return quotient, remainder * factor + low
    match terms(rest):
        case [((Quotient(dividend, inner),), 1)]:
            return divide(dividend, inner * divisor)[0], of(Remainder(rest, divisor))
        case [((Remainder(dividend, inner),), 1)] if count := exact_quotient(inner, divisor):
            quotient, remainder = divide(dividend, divisor)
            return divide(quotient, count)[1], remainder
    return of(Quotient(rest, divisor)), of(Remainder(rest, divisor))


def _common_factors(term: Term, divisor: Term) -> Iterator[Term]:
    """Factors of `divisor` that are also strides in `term`."""
    content = math.gcd(*(coefficient for _, coefficient in terms(divisor)))
    for varying, size in by_position(term):
        if not varying:
            continue
        if isinstance(size, int):
            size = math.gcd(size, content)
        if size not in (1, divisor) and is_nonnegative(size) and is_multiple(divisor, size):
            yield size


@lru_cache(maxsize=8192)
def recombine(term: Term) -> Term:
    """Join the digits of a number again: `x // n * n + x % n` is `x`."""
    parts = by_position(term)
    digits = [(v[0], size) for v, size in parts if len(v) == 1 and isinstance(v[0], Remainder)]
    for low, size in digits:
        high = divide(low.dividend, low.divisor)[0]
        joins: list[tuple[Term, Term]] = [(high, low.dividend)]
        joins += [
            (of(digit), divide(low.dividend, low.divisor * digit.divisor)[1])
            for digit, _ in digits
            if digit.dividend == high
        ]
        for upper, whole in joins:
            joined = term + size * (whole - of(low) - low.divisor * upper)
            gone = {(low,), *(varying for varying, _ in by_position(upper) if varying)}
            if gone.isdisjoint(varying for varying, _ in by_position(joined - size * whole)):
                return recombine(joined)
    return term


def ceil_divide(dividend: Term, divisor: Term) -> Term:
    return divide(dividend + divisor - 1, divisor)[0]


# Row-major positions


def ravel(position: Iterable[Term], shape: Iterable[Term]) -> Term:
    offset: Term = 0
    for coordinate, extent in zip(position, shape, strict=True):
        offset = offset * extent + coordinate
    return recombine(offset)


@lru_cache(maxsize=8192)
def unravel(offset: Term, shape: tuple[Term, ...]) -> tuple[Term, ...]:
    position = []
    for extent in reversed(shape[1:]):
        offset, coordinate = divide(offset, extent)
        position.append(coordinate)
    if shape:
        position.append(0 if shape[0] == 1 else offset)
    return tuple(reversed(position))
