"""Values that exist when the kernel runs, and their arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np

from pumice.core.algebra import Term
from pumice.core.dtypes import BOOL, FLOAT32, UINT32, DType
from pumice.core.errors import CompileError
from pumice.ir.kernel import Instruction, Op
from pumice.ir.types import VectorType, dtype_of
from pumice.lang.tracing import active, builder


def _operator(op: Op, *, swap: bool = False) -> Callable[[IrValue, Number], IrValue]:
    def method(self: IrValue, other: Number) -> IrValue:
        return apply(op, other, self) if swap else apply(op, self, other)

    return method


class IrValue:
    """A scalar in a register. A Python number beside it takes its dtype."""

    __slots__ = ("instruction",)

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction

    @property
    def dtype(self) -> DType:
        type_ = self.instruction.type
        return type_ if isinstance(type_, np.dtype) else dtype_of(self.instruction.result)

    def cast(self, dtype: DType) -> IrValue:
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        if self.dtype == BOOL:
            return select(self, constant(1, dtype), 0)
        return IrValue(builder().pure(Op.CAST, dtype, self.instruction))

    def bitcast(self, dtype: DType | VectorType) -> IrValue:
        return IrValue(builder().pure(Op.BITCAST, dtype, self.instruction))

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swap=True)
    __sub__, __rsub__ = _operator(Op.SUBTRACT), _operator(Op.SUBTRACT, swap=True)
    __mul__, __rmul__ = _operator(Op.MULTIPLY), _operator(Op.MULTIPLY, swap=True)
    __and__, __rand__ = _operator(Op.AND), _operator(Op.AND, swap=True)
    __or__, __ror__ = _operator(Op.OR), _operator(Op.OR, swap=True)
    __xor__, __rxor__ = _operator(Op.XOR), _operator(Op.XOR, swap=True)
    __mod__, __rmod__ = _operator(Op.REMAINDER), _operator(Op.REMAINDER, swap=True)
    __lshift__, __rshift__ = _operator(Op.SHIFT_LEFT), _operator(Op.SHIFT_RIGHT)
    __lt__, __gt__ = _operator(Op.LESS), _operator(Op.LESS, swap=True)
    __le__, __ge__ = _operator(Op.LESS_EQUAL), _operator(Op.LESS_EQUAL, swap=True)

    def __eq__(self, other: Number) -> IrValue:  # type: ignore[override]
        return apply(Op.EQUAL, self, other)

    def __ne__(self, other: Number) -> IrValue:  # type: ignore[override]
        return ~(self == other)

    __hash__ = None  # type: ignore[assignment]

    def __truediv__(self, other: Number) -> IrValue:
        return self._divide("/", "f", self, other)

    def __rtruediv__(self, other: Number) -> IrValue:
        return self._divide("/", "f", other, self)

    def __floordiv__(self, other: Number) -> IrValue:
        return self._divide("//", "u", self, other)

    def __rfloordiv__(self, other: Number) -> IrValue:
        return self._divide("//", "u", other, self)

    def _divide(self, sign: str, kind: str, dividend: Number, divisor: Number) -> IrValue:
        if self.dtype.kind != kind:
            raise CompileError(f"{sign} is not defined for {self.dtype}")
        return apply(Op.DIVIDE, dividend, divisor)

    def __neg__(self) -> IrValue:
        return apply(Op.NEGATE, self)

    def __invert__(self) -> IrValue:
        return apply(Op.NOT, self)

    def __bool__(self) -> bool:
        raise CompileError("this value is not known until the kernel runs")

    def __index__(self) -> int:
        raise CompileError("this value is not known until the kernel runs")


Number: TypeAlias = IrValue | int | float
Position: TypeAlias = IrValue | int
Condition: TypeAlias = IrValue | bool

_COMPARISONS = {Op.EQUAL, Op.LESS, Op.LESS_EQUAL}


def constant(value: Number, dtype: DType) -> IrValue:
    """`value` as a `dtype`. A kernel value must have that type already."""
    if isinstance(value, IrValue):
        if value.dtype != dtype:
            raise CompileError(f"expected {dtype}, got {value.dtype}: cast one of them")
        return value
    if isinstance(value, float) and dtype.kind != "f":
        raise CompileError(f"{value} is not a value of {dtype}")
    return IrValue(builder().constant(value, dtype))


def common_dtype(*numbers: Number) -> DType:
    """The dtype of the first kernel value. Alone, Python's ints are uint32, as positions are."""
    for number in numbers:
        if isinstance(number, IrValue):
            return number.dtype
    if any(isinstance(number, float) for number in numbers):
        return FLOAT32
    return BOOL if all(isinstance(number, bool) for number in numbers) else UINT32


def apply(op: Op, *operands: Number) -> IrValue:
    dtype = common_dtype(*operands)
    instructions = [constant(operand, dtype).instruction for operand in operands]
    return IrValue(builder().pure(op, BOOL if op in _COMPARISONS else dtype, *instructions))


def select(condition: Condition, yes: Number, no: Number) -> IrValue:
    dtype = common_dtype(yes, no)
    operands = (constant(condition, BOOL), constant(yes, dtype), constant(no, dtype))
    return IrValue(builder().pure(Op.SELECT, dtype, *(value.instruction for value in operands)))


def fma(a: Number, b: Number, c: Number) -> IrValue:
    if common_dtype(a, b, c).kind != "f":
        return apply(Op.MULTIPLY, a, b) + c
    return apply(Op.FMA, a, b, c)


def argument(key: Hashable, dtype: DType) -> IrValue:
    """A 32-bit scalar that each launch supplies, under `key`."""
    trace = active.get()
    if key not in trace.scalars:
        trace.scalars[key] = trace.builder.argument(dtype)
    return IrValue(trace.scalars[key])


def index(position: Position) -> IrValue:
    """`position` as a kernel value."""
    return constant(position, UINT32)


def size(term: Term) -> Position:
    """A fixed size is compiled in, and a symbolic one becomes an argument."""
    return term if isinstance(term, int) else argument(term, UINT32)


def earlier(a: Position, b: Position) -> IrValue:
    return select(b < a, b, a)


def later(a: Position, b: Position) -> IrValue:
    return select(b > a, b, a)
