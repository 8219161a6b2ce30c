"""A float that a function under `jit` gets or reads, which may differ in the next call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.array.lazy import tracing
from pumice.array.lazy.tape import AUTO, Node, leaf
from pumice.core.dtypes import DType


class FloatTape:
    """The arithmetic that a trace has done on its floats, to be done again at each call."""

    def __init__(self, floats: Sequence[float]) -> None:
        self.values: list[Any] = list(floats)
        """The floats, and then the result of each step."""
        self._steps: list[tuple[Callable[..., Any] | None, Sequence[Any]]] = []
        self.trace: tracing.TapeTrace | None = None
        """In another thread, or once it has ended, a `FloatTracer` is a plain float."""

    @property
    def is_recording(self) -> bool:
        return self.trace is not None and self.trace is tracing.outermost()

    def given(self, value: float) -> FloatTracer:
        """For a float that the function reads from outside."""
        self.values.append(value)
        self._steps.append((None, ()))
        return FloatTracer(self, len(self.values) - 1)

    def add(self, function: Callable[..., Any], operands: Sequence[Any]) -> FloatTracer:
        self.values.append(function(*_known(operands, self.values)))
        self._steps.append((function, operands))
        return FloatTracer(self, len(self.values) - 1)

    def again(self, floats: Sequence[float], given: Sequence[float]) -> list[Any] | None:
        """The values for other floats, or None if the trace does not hold for them."""
        values: list[Any] = list(floats)
        outside = iter(given)
        for function, operands in self._steps:
            if function is None:
                values.append(next(outside))
                continue
            try:
                values.append(value := function(*_known(operands, values)))
            except (ArithmeticError, ValueError):
                return None
            traced = self.values[len(values) - 1]
            if type(value) is not type(traced) or (function is repr and value != traced):
                return None
        return values


def _known(operands: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    return [values[x.position] if type(x) is FloatTracer else x for x in operands]


def _arithmetic(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(type(x) in (FloatTracer, bool, int, float, complex) for x in operands):
            return NotImplemented
        sums, operands = operands[0].sums, operands[::-1] if swap else operands
        if not sums.is_recording or any(
            x.sums is not sums for x in operands if type(x) is FloatTracer
        ):
            own = next(x for x in operands if type(x) is FloatTracer and not x.sums.is_recording)
            return function(*(own.concrete() if x is own else x for x in operands))
        result = sums.add(function, operands)
        return result if type(result.sums.values[-1]) is float else result.concrete()

    return method


def _both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _arithmetic(function), _arithmetic(function, swap=True)


class FloatTracer:
    """Any use but arithmetic takes this call's value, and so holds only while that is the same."""

    def __init__(self, sums: FloatTape, position: int) -> None:
        self.sums, self.position = sums, position

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass would show its value to C code, unnoticed."""
        return float

    def concrete(self) -> Any:
        if self.sums.is_recording:
            self.sums.add(repr, [self])
        return self.sums.values[self.position]

    def node(self, dtype: DType) -> Node:
        if (trace := self.sums.trace) is None or not self.sums.is_recording:
            return leaf(np.array(self.concrete(), dtype))
        trace.late[node := Node((), dtype, AUTO)] = self.position
        return node

    def __float__(self) -> float:
        return float(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (self.concrete(),)

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if not all(isinstance(x, np.ndarray | np.generic | int | float | complex) for x in inputs):
            return NotImplemented
        plain = (x.concrete() if type(x) is FloatTracer else x for x in inputs)
        return getattr(ufunc, method)(*plain, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(float, name):
            raise AttributeError(f"a float has no attribute {name!r}")
        return getattr(self.concrete(), name)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(operator.pos)
    __abs__, __round__ = _arithmetic(abs), _arithmetic(round)
    __bool__, __int__, __trunc__ = _arithmetic(bool), _arithmetic(int), _arithmetic(math.trunc)
