"""A float that a function under `jit` gets or reads, which may differ in the next call."""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pumice.array.lazy import tracing
from pumice.array.lazy.tape import AUTO, Node, leaf
from pumice.core.dtypes import DType

T = TypeVar("T", bound="NumberTracer")

_FLOATS = (float, np.float16, np.float32, np.float64)
_NUMBERS = (int, float, complex, np.number)


def is_traceable(x: Any) -> bool:
    if type(x) is np.ndarray:
        return x.dtype.type in _FLOATS and x.dtype.isnative and x.flags.c_contiguous and x.size > 0
    return type(x) in _FLOATS


class _Position(NamedTuple):
    position: int


def _fingerprint(x: Any) -> Any:
    """NaN is itself, and -0.0 is not 0.0."""
    return x.tobytes() if isinstance(x, np.ndarray | np.generic) else repr(x)


class FloatTape:
    """The arithmetic that a trace has done on its floats, to be done again at each call."""

    def __init__(self, floats: Sequence[Any]) -> None:
        self.values: list[Any] = list(floats)
        """The floats, and then the result of each step."""
        self._steps: list[tuple[Callable[..., Any] | None, Sequence[Any]]] = []
        self._tracers: list[weakref.ref[NumberTracer]] = []
        self.trace: tracing.TapeTrace | None = None
        """In another thread, or once it has ended, a tracer acts as its value."""
        self.follows_inputs = False
        """Whether an input can change without being rebound, as a NumPy array does."""

    @property
    def is_recording(self) -> bool:
        return self.trace is not None and self.trace is tracing.outermost()

    def tracer(self, position: int) -> FloatTracer:
        is_numpy = isinstance(self.values[position], np.generic | np.ndarray)
        kind = NumpyTracer if is_numpy else FloatTracer
        return self.admit(kind(self, position))

    def admit(self, tracer: T) -> T:
        self._tracers.append(weakref.ref(tracer))
        return tracer

    def has_tracers(self) -> bool:
        """Whether any is still alive."""
        self._tracers = [x for x in self._tracers if x() is not None]
        return bool(self._tracers)

    def given(self, value: Any) -> int:
        """The position of a value that the function reads from outside."""
        self.follows_inputs |= (is_array := type(value) is np.ndarray)
        self.values.append(value.copy() if is_array else value)
        self._steps.append((None, ()))
        return len(self.values) - 1

    def add(self, function: Callable[..., Any], operands: Sequence[Any]) -> FloatTracer:
        operands = [_Position(x.position) if isinstance(x, NumberTracer) else x for x in operands]
        self.values.append(function(*_known(operands, self.values)))
        self._steps.append((function, operands))
        return self.tracer(len(self.values) - 1)

    def again(self, floats: Sequence[float], given: Sequence[Any]) -> list[Any] | None:
        """The values for other floats, or None if the trace does not hold for them."""
        values: list[Any] = list(floats)
        outside = iter(given)
        for function, operands in self._steps:
            traced = self.values[len(values)]
            try:
                value = next(outside) if function is None else function(*_known(operands, values))
            except (ArithmeticError, ValueError):
                return None
            if type(value) is not type(traced) or (function is _fingerprint and value != traced):
                return None
            if type(value) is np.ndarray:
                if (value.shape, value.dtype) != (traced.shape, traced.dtype):
                    return None
                value = traced if value.tobytes() == traced.tobytes() else value
            values.append(value)
        return values


def _known(operands: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    return [values[x.position] if type(x) is _Position else x for x in operands]


def concrete(x: Any) -> Any:
    """`x` with values in place of its tracers."""
    if type(x) in (list, tuple):
        return type(x)(map(concrete, x))
    if isinstance(x, tuple) and hasattr(x, "_make"):
        return x._make(map(concrete, x))
    return x.concrete() if isinstance(x, NumberTracer) else x


def _apply(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Arithmetic on numbers is recorded. Anything else takes their values."""
    tapes = [x.sums for x in operands if isinstance(x, NumberTracer) and x.sums.is_recording]
    if not tapes or not all(isinstance(x, _NUMBERS) for x in operands):
        return function(*map(concrete, operands))
    own = [x if getattr(x, "sums", None) is tapes[0] else concrete(x) for x in operands]
    result = tapes[0].add(function, own)
    return result if type(tapes[0].values[-1]) in _FLOATS else result.concrete()


def arithmetic(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(self: NumberTracer, *others: Any) -> Any:
        if any(map(self._defers_to, others)):
            return NotImplemented
        return _apply(function, (*others, self) if swap else (self, *others))

    return method


def both_ways(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return arithmetic(function), arithmetic(function, swap=True)


class NumberTracer:
    """Any use but arithmetic takes this call's value, and so holds only while that is the same."""

    sums: FloatTape
    position: int
    traced: Any
    """Its value in the call that is being traced."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A real subclass would show its value to C code, unnoticed."""
        return type(self.traced)

    def _defers_to(self, other: Any) -> bool:
        """Whether an operator leaves the work to the other operand."""
        return not isinstance(other, (*_NUMBERS, np.ndarray))

    def concrete(self) -> Any:
        if self.sums.is_recording:
            self.sums.add(_fingerprint, [self])
        return self.traced

    def node(self, dtype: DType) -> Node:
        if (trace := self.sums.trace) is None or not self.sums.is_recording:
            return leaf(np.array(self.concrete(), dtype))
        trace.late[node := Node(getattr(self, "shape", ()), dtype, AUTO)] = self.position
        return node

    def __float__(self) -> float:
        return float(self.concrete())

    def __repr__(self) -> str:
        return repr(self.concrete())

    def __str__(self) -> str:
        return str(self.concrete())

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return operator.getitem, ([self.concrete()], 0)

    def __format__(self, spec: str) -> str:
        return format(self.concrete(), spec)

    def __hash__(self) -> int:
        return hash(self.concrete())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.concrete(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if not all(isinstance(x, (*_NUMBERS, np.ndarray, np.generic, list)) for x in inputs):
            return NotImplemented
        if method == "__call__" and not kwargs:
            return _apply(ufunc, inputs)
        return self.__array_function__(getattr(ufunc, method), (), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Through `__array__`, a float would count as a float64 when dtypes are promoted."""
        if not all(issubclass(kind, NumberTracer | np.ndarray) for kind in types):
            return NotImplemented
        plain = concrete(args), {name: concrete(x) for name, x in kwargs.items()}
        return getattr(function, "_implementation", function)(*plain[0], **plain[1])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(value := self.traced, name):
            raise AttributeError(f"a {self.__class__.__name__} has no attribute {name!r}")
        return getattr(
            value if name in ("shape", "ndim", "size", "dtype") else self.concrete(), name
        )

    __add__, __radd__ = both_ways(operator.add)
    __sub__, __rsub__ = both_ways(operator.sub)
    __mul__, __rmul__ = both_ways(operator.mul)
    __truediv__, __rtruediv__ = both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = both_ways(operator.floordiv)
    __mod__, __rmod__ = both_ways(operator.mod)
    __divmod__, __rdivmod__ = both_ways(divmod)
    __pow__, __rpow__ = both_ways(operator.pow)
    __lt__, __gt__ = both_ways(operator.lt)
    __le__, __ge__ = both_ways(operator.le)
    __eq__, __ne__ = arithmetic(operator.eq), arithmetic(operator.ne)
    __neg__, __pos__ = arithmetic(operator.neg), arithmetic(operator.pos)
    __abs__, __round__ = arithmetic(abs), arithmetic(round)
    __bool__, __int__, __trunc__ = arithmetic(bool), arithmetic(int), arithmetic(math.trunc)


class FloatTracer(NumberTracer):
    def __init__(self, sums: FloatTape, position: int) -> None:
        self.sums, self.position, self.traced = sums, position, sums.values[position]


class NumpyTracer(FloatTracer):
    """For a NumPy scalar or array of floats. Unlike a Python float, it has a dtype of its own."""

    def _defers_to(self, other: Any) -> bool:
        if self.__class__ is not np.ndarray:
            return super()._defers_to(other)
        return not isinstance(other, NumberTracer) and type(other).__module__.startswith("pumice.")

    def node(self, dtype: DType) -> Node:
        """`dtype` is what a Python float would become, and only a float64 scalar follows that."""
        return super().node(dtype if self.__class__ is np.float64 else self.dtype)

    __matmul__, __rmatmul__ = both_ways(operator.matmul)
