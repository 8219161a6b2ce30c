"""A float argument of a function under `jit`, which may differ in the next call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.array.lazy.tape import AUTO, Node, leaf
from pumice.array.traces import tracing
from pumice.core.dtypes import DType
from pumice.core.errors import TracingError

Floats = Sequence[float]
Guard = Callable[[Floats], bool]


def _arithmetic(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(x, Varying | int | float) for x in operands):
            return NotImplemented
        self, ordered = operands[0], operands[::-1] if swap else operands

        def at(floats: Floats) -> Any:
            return function(*(x.at(floats) if isinstance(x, Varying) else x for x in ordered))

        result = Varying(at, self.floats, self.guards)
        return result if type(at(self.floats)) is float else result.pinned()

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _arithmetic(function), _arithmetic(function, swap=True)


class Varying:
    """Its arithmetic is done again on the host at each call.

    Any other use takes this call's value, and so holds only for calls in which that is the same.
    """

    def __init__(self, at: Callable[[Floats], Any], floats: Floats, guards: list[Guard]) -> None:
        self.at, self.floats, self.guards = at, floats, guards

    def pinned(self) -> Any:
        at, value = self.at, self.at(self.floats)
        self.guards.append(lambda floats: repr(at(floats)) == repr(value))
        return value

    def node(self, dtype: DType) -> Node:
        trace, at = tracing.outermost(), self.at
        if trace is None:
            raise TracingError("a float argument was kept beyond the call that `jit` traced")
        trace.late[node := Node((), dtype, AUTO)] = lambda floats: leaf(np.array(at(floats), dtype))
        return node

    def __float__(self) -> float:
        return float(self.pinned())

    def __repr__(self) -> str:
        return repr(self.pinned())

    def __format__(self, spec: str) -> str:
        return format(self.pinned(), spec)

    def __hash__(self) -> int:
        return hash(self.pinned())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pinned(), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__, __round__ = _arithmetic(abs), _arithmetic(round)
    __bool__, __int__ = _arithmetic(bool), _arithmetic(int)
