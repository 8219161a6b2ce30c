"""Carries values across the boundary of a kernel's branch or loop, in a thread's own memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from pumice.core.dtypes import BOOL, DType
from pumice.core.errors import CompileError
from pumice.ir.builder import Fragment
from pumice.ir.kernel import Instruction, Op
from pumice.lang.memory import local
from pumice.lang.tracing import WiderError, active, builder
from pumice.lang.value import IrValue, select

NUMBERS = (IrValue, int, float, np.number, np.bool_)


@dataclass(frozen=True)
class Dialect:
    """What differs between the templates' code and users'."""

    wrap: Callable[[Instruction], IrValue]
    common: Callable[..., DType]
    """The dtype that holds some numbers."""
    convert: Callable[[Any, DType], IrValue]
    counter: Callable[..., DType]
    """That of a `range` with some bounds."""
    is_lost: Callable[[], IrValue | None]
    """Whether a thread has met an error, after which a `while` might never end."""
    names: Mapping[str, Any]
    """What its rewritten code calls."""


class _Cell:
    def __init__(self, values: Sequence[Any], dialect: Dialect) -> None:
        trace = active.get()
        trace.variables += 1
        self._number, self._dialect = trace.variables, dialect
        self._is_open = not any(isinstance(value, IrValue) for value in values)
        self._dtype = trace.widened.get(self._number) or dialect.common(*values)
        whole = next((x.instruction.result for x in values if isinstance(x, IrValue)), None)
        self._memory = local(self._dtype if isinstance(whole, np.dtype | None) else whole)  # type: ignore[arg-type]

    def store(self, value: Any, name: str) -> None:
        if not isinstance(value, NUMBERS):
            raise CompileError(f"`{name}` is a number, and cannot become a {type(value).__name__}")
        like = self._dialect.convert(False, self._dtype)
        if (dtype := self._dialect.common(like, value)) != self._dtype:
            if not self._is_open and (self._dtype.kind, dtype.kind) == ("i", "u"):
                raise CompileError(
                    f"`{name}` is {self._dtype} on one path, and {dtype} on another: cast one"
                )
            active.get().widened[self._number] = dtype
            raise WiderError
        self._memory[0] = self._dialect.convert(value, dtype)

    def load(self) -> IrValue:
        return self._dialect.wrap(self._memory[0].instruction)


class _Cells:
    def __init__(self, kind: Any, parts: Sequence[Variable]) -> None:
        self._make, self._parts = getattr(kind, "_make", kind), parts

    def store(self, value: Any, name: str) -> None:
        if not isinstance(value, list | tuple) or len(value) != len(self._parts):
            raise CompileError(f"`{name}` must keep its {len(self._parts)} elements on every path")
        for part, item in zip(self._parts, value, strict=True):
            part.store(item, name)

    def load(self) -> Any:
        return self._make([part.load() for part in self._parts])


Variable: TypeAlias = _Cell | _Cells


def variable_for(values: Sequence[Any], dialect: Dialect) -> Variable | None:
    """One that holds each of `values`, if they are numbers, or lists or tuples of such."""
    if all(isinstance(value, NUMBERS) for value in values):
        return _Cell(values, dialect)
    first = values[0]
    if isinstance(first, list | tuple) and all(
        type(x) is type(first) and len(x) == len(first) for x in values
    ):
        parts = [variable_for(same, dialect) for same in zip(*values, strict=True)]
        if len(found := [part for part in parts if part is not None]) == len(parts):
            return _Cells(type(values[0]), found)
    return None


def holds_values(item: Any) -> bool:
    return isinstance(item, IrValue) or (
        isinstance(item, list | tuple) and any(map(holds_values, item))
    )


def truth(test: Any) -> IrValue | bool:
    """A bool, where it is known while compiling."""
    if isinstance(test, IrValue) and test.instruction.op is not Op.CONSTANT:
        return IrValue(test.instruction).cast(BOOL)
    return bool(test.instruction.attribute if isinstance(test, IrValue) else test)


def branch(condition: IrValue, arms: Sequence[Fragment]) -> None:
    builder().emit(Op.IF, None, condition.instruction).blocks = tuple(arm.block for arm in arms)


def choose(dialect: Dialect, test: Any, yes: Callable[[], Any], no: Callable[[], Any]) -> Any:
    """`yes() if test else no()`. Unless both are mere arithmetic, only one is computed."""
    if isinstance(condition := truth(test), bool):
        return yes() if condition else no()
    arms, values = [Fragment(), Fragment()], []
    for arm, compute in zip(arms, (yes, no), strict=True):
        with builder().apart(arm):
            values.append(compute())
    if all(arm.is_arithmetic for arm in arms) and all(isinstance(x, NUMBERS) for x in values):
        for arm in arms:
            builder().splice(arm)
        dtype = dialect.common(*values)
        chosen = select(condition, *(dialect.convert(value, dtype) for value in values))
        return dialect.wrap(chosen.instruction)
    if (variable := variable_for(values, dialect)) is None:
        raise CompileError("only numbers, and tuples of them, can be chosen while a kernel runs")
    for arm, value in zip(arms, values, strict=True):
        with builder().apart(arm):
            variable.store(value, "the choice")
    branch(condition, arms)
    return variable.load()


def logic(dialect: Dialect) -> dict[str, Callable[..., Any]]:
    """What `and`, `or`, `not` and conditional expressions are rewritten to."""

    def both(left: Any, right: Callable[[], Any]) -> Any:
        if not isinstance(left, IrValue):
            return left and right()
        return choose(dialect, left, right, lambda: False if left.dtype == BOOL else left)

    def either(left: Any, right: Callable[[], Any]) -> Any:
        if not isinstance(left, IrValue):
            return left or right()
        return choose(dialect, left, lambda: True if left.dtype == BOOL else left, right)

    def walrus(*_: Any) -> None:
        raise CompileError("`:=` cannot stand in a part that may be skipped")

    def as_bool(test: Any) -> IrValue:
        return dialect.wrap(dialect.convert(truth(test), BOOL).instruction)

    return {
        "_pumice_and": both,
        "_pumice_or": either,
        "_pumice_walrus": walrus,
        "_pumice_not": lambda x: ~as_bool(x) if isinstance(x, IrValue) else not x,
        "_pumice_choose": lambda *operands: choose(dialect, *operands),
    }
