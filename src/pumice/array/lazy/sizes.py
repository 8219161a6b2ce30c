"""A size of an argument of a function under `jit`, which may differ in the next call.

Shapes hold these tracers in the place of ints. Their arithmetic is that of `core/sizes.py`. Any
other use, hashing included, fixes the size. So code that knows nothing of them is still right.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import lru_cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pumice.array.lazy import tracing
from pumice.array.lazy.floats import FloatTape, FloatTracer, NumberTracer, both_ways, concrete
from pumice.array.lazy.tape import Node
from pumice.core import algebra, sizes
from pumice.core.caching import cached_property
from pumice.core.dtypes import DType
from pumice.core.sizes import Scope, Sym

P = ParamSpec("P")
R = TypeVar("R")

_MOST_POWER = 4


class SizeTape(FloatTape):
    """Its last input is the sizes, by name."""

    def __init__(self, floats: list[Any], bindings: dict[str | int, int]) -> None:
        super().__init__([*floats, bindings])
        self.scope, self._bindings = Scope(), FloatTracer(self, len(floats))
        self.scope.bindings = bindings

    def traced(self, size: Any) -> Any:
        """A tracer for a symbolic size. Anything else stays as it is."""
        return self.admit(SizeTracer(self, size)) if type(size) is Sym else size

    def evaluated(self, size: Sym) -> int:
        """The position of its value."""
        self.follows_inputs = True
        return self.add(partial(algebra.evaluate, size.expr), [self._bindings]).position


def open_tape() -> SizeTape | None:
    """That of the trace under way, if it leaves any size open."""
    trace = tracing.active.get()
    return trace.sizes if trace else None


def symbolic(x: Any) -> Any:
    """For the graph: a symbolic size for a tracer of the trace under way, or else an int."""
    if type(x) is not SizeTracer:
        return x
    is_open = x.sums.is_recording and x.polynomial.expr not in x.polynomial.scope.fixed
    return x.polynomial if is_open else x.concrete()


def by_shapes(function: Callable[P, R]) -> Callable[P, R]:
    """As `lru_cache`, for a function of shapes. A trace with open sizes goes round the cache."""
    remembered = lru_cache(maxsize=4096)(lambda *args: function(*concrete(args)))  # type: ignore[call-arg]

    @wraps(function)
    def either(*args: Any) -> R:
        trace = tracing.active.get()
        return function(*args) if trace and trace.sizes else remembered(*args)  # type: ignore[call-arg]

    return either  # type: ignore[return-value]


def _exact(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """With another int the result is a polynomial, or a guard. With a float it is on the tape."""

    def method(self: SizeTracer, other: Any, *, swap: bool = False) -> Any:
        if other.__class__ is not int and type(other) is not bool:
            return on_tape[swap](self, other)
        operands = symbolic(self), symbolic(+other)
        owner: Any = other if type(operands[1]) is Sym else self  # one may be of an old trace
        return owner.sums.traced(function(*(operands[::-1] if swap else operands)))

    def reflected(self: SizeTracer, other: Any) -> Any:
        return method(self, other, swap=True)

    on_tape = both_ways(function)
    return method, reflected


class SizeTracer(NumberTracer):
    sums: SizeTape

    def __init__(self, sums: SizeTape, size: Sym) -> None:
        self.sums, self.polynomial, self.traced = sums, size, sizes.current(size)

    @cached_property
    def position(self) -> int:  # type: ignore[override]
        return self.sums.evaluated(self.polynomial)

    def concrete(self) -> Any:
        """Another thread fixes it too."""
        return self.traced if self.sums.trace is None else operator.index(self.polynomial)

    def node(self, dtype: DType) -> Node:
        if dtype.kind in "iu" and not np.iinfo(dtype).min <= self <= np.iinfo(dtype).max:
            raise OverflowError(f"Python integer {self} out of bounds for {dtype}")
        return super().node(dtype)

    def __index__(self) -> int:
        return operator.index(self.concrete())

    def __bool__(self) -> bool:
        return bool(symbolic(self))

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self.sums.traced(abs(symbolic(self)))

    def __pos__(self) -> Any:
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def bit_length(self) -> int:
        """One trace serves all sizes that have as many bits."""
        return next(bits for bits in itertools.count() if abs(self) < 1 << bits)

    def __pow__(self, other: Any, modulus: Any = None) -> Any:
        if modulus is not None:
            return pow(self.concrete(), other, modulus)
        if type(other) is int and 0 <= other <= _MOST_POWER:
            return self.sums.traced(sizes.product([symbolic(self)] * other))
        return super().__pow__(other)

    def __round__(self, digits: Any = None) -> Any:
        return self if digits is None else round(self.concrete(), digits)

    def __invert__(self) -> Any:
        return -1 - self

    __int__ = __trunc__ = __floor__ = __ceil__ = __index__
    __hash__ = NumberTracer.__hash__
    __add__, __radd__ = _exact(operator.add)
    __sub__, __rsub__ = _exact(operator.sub)
    __mul__, __rmul__ = _exact(operator.mul)
    __floordiv__, __rfloordiv__ = _exact(operator.floordiv)
    __mod__, __rmod__ = _exact(operator.mod)
    __lt__, __gt__ = _exact(operator.lt)
    __le__, __ge__ = _exact(operator.le)
    __eq__, __ne__ = _exact(operator.eq)[0], _exact(operator.ne)[0]
    __and__, __rand__ = both_ways(operator.and_)
    __or__, __ror__ = both_ways(operator.or_)
    __xor__, __rxor__ = both_ways(operator.xor)
    __lshift__, __rlshift__ = both_ways(operator.lshift)
    __rshift__, __rrshift__ = both_ways(operator.rshift)


SizeTracer.__name__ = "int"  # errors, and the rules for Python's numbers, go by the type's name
