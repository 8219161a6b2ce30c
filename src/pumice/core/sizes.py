"""Symbolic sizes: expressions that carry this call's value and record what was asked of them.

Arithmetic on a `Sym` stays symbolic. Comparing one, or turning it into an int, answers from
this call's value and records a guard. Whatever was built from the answers holds for every other
call whose sizes pass the same guards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from pumice.core import algebra
from pumice.core.algebra import Expr, Term

T = TypeVar("T")
Bindings: TypeAlias = Mapping[str | int, int]

LEAST_SYMBOLIC = 2
"""Sizes 0 and 1 change how shapes broadcast and which kernels run, so such an axis is fixed."""


@dataclass(frozen=True)
class Guard:
    """That `expr` is 0 (or, for an inequality, at least 0) must be `expected`."""

    expr: Expr
    equality: bool
    expected: bool

    def holds(self, value: int) -> bool:
        return (value == 0 if self.equality else value >= 0) == self.expected


class Scope:
    """The named sizes of one trace, and the guards recorded over them, in order."""

    def __init__(self) -> None:
        self.bindings: dict[str | int, int] = {}
        self.guards: dict[Guard, None] = {}
        self.fixed: set[Expr] = set()
        """The sizes that were turned into ints, and not merely found equal to one."""

    def named(self, name: str, least: int = LEAST_SYMBOLIC) -> Size:
        """The size that `bindings` has under `name`."""
        return Sym(algebra.of(algebra.Symbol(name, least)), self)

    def wrap(self, term: Term) -> Size:
        return term if isinstance(term, int) else Sym(term, self)

    def decide(self, term: Term, *, equality: bool) -> bool:
        if isinstance(term, int):
            return term == 0 if equality else term >= 0
        if algebra.is_below(term, 0):
            return False
        if algebra.is_nonnegative(term - 1 if equality else term):
            return not equality
        answer = Guard(term, equality, expected=True).holds(algebra.evaluate(term, self.bindings))
        self.guards[Guard(term, equality, answer)] = None
        return answer


@lru_cache(maxsize=4096)
def _difference(a: Term, b: Term) -> Term:
    return a - b


def _on_sizes(method: Callable[[Sym, Size], T]) -> Callable[[Sym, Size], T]:
    """Leave an operand that is no size, such as a tensor, to its own reflected method."""

    def checked(self: Sym, other: Size) -> Any:
        return method(self, other) if isinstance(other, int | Sym) else NotImplemented

    return checked


@dataclass(frozen=True, eq=False)
class Sym:
    expr: Expr
    scope: Scope

    def __hash__(self) -> int:
        return hash((self.expr, id(self.scope)))

    def __repr__(self) -> str:
        return str(self.expr)

    def __index__(self) -> int:
        value = current(self)
        self.scope.fixed.add(self.expr)
        self.scope.decide(self.expr - value, equality=True)
        return value

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | Sym):
            return NotImplemented
        return self.scope.decide(_difference(self.expr, term(other)), equality=True)

    @_on_sizes
    def __ge__(self, other: Size) -> bool:
        return self.scope.decide(_difference(self.expr, term(other)), equality=False)

    @_on_sizes
    def __le__(self, other: Size) -> bool:
        return self.scope.decide(_difference(term(other), self.expr), equality=False)

    @_on_sizes
    def __lt__(self, other: Size) -> bool:
        return not self >= other

    @_on_sizes
    def __gt__(self, other: Size) -> bool:
        return not self <= other

    @_on_sizes
    def __add__(self, other: Size) -> Size:
        return self.scope.wrap(self.expr + term(other))

    @_on_sizes
    def __sub__(self, other: Size) -> Size:
        return self.scope.wrap(self.expr - term(other))

    def __rsub__(self, other: int) -> Size:
        return self.scope.wrap(other - self.expr)

    @_on_sizes
    def __mul__(self, other: Size) -> Size:
        return self.scope.wrap(self.expr * term(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __abs__(self) -> Size:
        return self if self >= 0 else -self

    @_on_sizes
    def __floordiv__(self, other: Size) -> Size:
        return self._divide(self, other)[0]

    def __rfloordiv__(self, other: int) -> Size:
        return self._divide(other, self)[0]

    @_on_sizes
    def __mod__(self, other: Size) -> Size:
        return self._divide(self, other)[1]

    def __rmod__(self, other: int) -> Size:
        return self._divide(other, self)[1]

    def _divide(self, dividend: Size, divisor: Size) -> tuple[Size, Size]:
        if divisor == 0:
            raise ZeroDivisionError("a size was divided by zero")
        if divisor < 0:
            quotient, remainder = self._divide(-dividend, -divisor)
            return quotient, -remainder
        parts = algebra.divide(term(dividend), term(divisor))
        return self.scope.wrap(parts[0]), self.scope.wrap(parts[1])


Size: TypeAlias = int | Sym
Shape: TypeAlias = tuple[Size, ...]


def term(size: Size) -> Term:
    """The bare expression. Comparing these is structural, and records nothing."""
    return size.expr if isinstance(size, Sym) else size


def terms(shape: Iterable[Size]) -> tuple[Term, ...]:
    return tuple(map(term, shape))


def current(size: Size) -> int:
    """This call's value, with no guard: for messages, and for choices that only affect speed."""
    return algebra.evaluate(size.expr, size.scope.bindings) if isinstance(size, Sym) else size


def require_at_most(size: Size, most: int) -> None:
    """It is so in this call. The guard keeps the trace from the calls in which it is not."""
    if isinstance(size, Sym):
        size.scope.decide(most - size.expr, equality=False)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def negative_part(size: Size) -> Size:
    """`min(size, 0)`, with a guard that lets 0 pass as a positive size does."""
    return size if size < 0 else 0


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    return (dividend + divisor - 1) // divisor


def fixed_count(shape: Shape) -> int | None:
    """The number of elements, unless a size is symbolic."""
    fixed = [size for size in shape if isinstance(size, int)]
    return math.prod(fixed) if len(fixed) == len(shape) else None


def describe(shape: Iterable[Size]) -> str:
    return str([current(size) for size in shape])
