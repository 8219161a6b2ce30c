"""Builds a kernel, sharing repeated expressions and folding the trivial ones."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, UINT32, DType
from pumice.core.pacing import give_way
from pumice.ir.kernel import DECLARATIONS, Block, Instruction, Kernel, Op, SourceLine
from pumice.ir.types import Element, Memory, Type, dtype_of, same

_UNSIGNED_FOLDS: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.floordiv,
    Op.REMAINDER: operator.mod,
    Op.LESS: operator.lt,
}
_FOLDED = {*_UNSIGNED_FOLDS, Op.AND, Op.EXTRACT, Op.PACK, Op.BITCAST, Op.CAST, Op.SELECT}


@dataclass
class Fragment:
    """Instructions that have no place in the kernel yet."""

    block: Block = field(default_factory=list)
    known: dict[tuple[Any, ...], Instruction] = field(default_factory=dict)

    @property
    def is_arithmetic(self) -> bool:
        """Whether it may run where it is not needed."""
        return len(self.known) == len(self.block) and all(i.op is not Op.LOAD for i in self.block)


class Builder:
    def __init__(self, name: str, threads: int, *, is_strict: bool = True) -> None:
        self.name, self.threads, self.is_strict = name, threads, is_strict
        self.place: SourceLine | None = None
        self._head: Block = []
        self._block: Block = []
        self._known: dict[tuple[Any, ...], Instruction] = {}
        self._removable: set[Instruction] = set()
        self._constants: dict[tuple[Any, ...], Instruction] = {}

    def finish(self, *results: Instruction) -> Kernel:
        return Kernel(
            self.name,
            self.threads,
            buffers=tuple(dtype_of(i.result) for i in self._head if i.op is Op.BUFFER),
            scalars=tuple(dtype_of(i.result) for i in self._head if i.op is Op.ARGUMENT),
            body=self._head + self._live(self._block, set(results)),
            is_strict=self.is_strict,
        )

    def _live(self, block: Block, used: set[Instruction]) -> Block:
        """Without the arithmetic that nothing uses. Vectors that only move leave much of that."""
        kept = []
        for instruction in reversed(block):
            if instruction in used or instruction not in self._removable:
                used.update(instruction.operands)
                instruction.blocks = tuple([self._live(x, used) for x in instruction.blocks])
                kept.append(instruction)
        return kept[::-1]

    def emit(
        self, op: Op, type_: Type | None, *operands: Instruction, attribute: Any = None
    ) -> Instruction:
        """Add an instruction that has an effect, or that depends on one."""
        give_way()
        instruction = Instruction(op, type_, operands, attribute, place=self.place)
        (self._head if op in DECLARATIONS else self._block).append(instruction)
        return instruction

    def pure(
        self, op: Op, type_: Type, *operands: Instruction, attribute: Any = None
    ) -> Instruction:
        """Add an instruction whose value depends on its operands alone."""
        key = (op, type(type_), type_, operands, attribute)
        if known := self._known.get(key) or self._fold(op, type_, operands, attribute):
            return known
        known = self._known[key] = self.emit(op, type_, *operands, attribute=attribute)
        if op is not Op.LOAD:  # or a buffer might seem unused
            self._removable.add(known)
        return known

    def constant(self, value: float, type_: Element) -> Instruction:
        spelling = (type(type_), type_, value if type(value) is int else repr(value))
        if spelling not in self._constants:
            dtype = dtype_of(type_)
            with np.errstate(over="ignore"):
                exact = dtype.type(int(value) % 256**dtype.itemsize if dtype.kind == "u" else value)
            key = (type(type_), type_, exact.tobytes())
            if key not in self._constants:
                self._constants[key] = self.emit(Op.CONSTANT, type_, attribute=exact.item())
            self._constants[spelling] = self._constants[key]
        return self._constants[spelling]

    def buffer(self, dtype: DType) -> Instruction:
        return self._parameter(Op.BUFFER, Memory(dtype))

    def argument(self, dtype: DType) -> Instruction:
        return self._parameter(Op.ARGUMENT, dtype)

    def _parameter(self, op: Op, type_: Type) -> Instruction:
        return self.emit(op, type_, attribute=sum(i.op is op for i in self._head))

    @contextmanager
    def apart(self, fragment: Fragment) -> Iterator[Fragment]:
        """Build on into `fragment`. What that computes is not visible afterwards."""
        outer, count = self._block, len(self._known)
        self._block = fragment.block
        try:
            yield fragment
        finally:
            self._block = outer
            fragment.known.update(self._known.popitem() for _ in range(len(self._known) - count))

    def splice(self, fragment: Fragment) -> None:
        self._block += fragment.block
        for key, instruction in fragment.known.items():
            self._known.setdefault(key, instruction)

    @contextmanager
    def inside(self, owner: Instruction) -> Iterator[None]:
        """Give `owner` one more block, and build into that."""
        with self.apart(Fragment()) as fragment:
            owner.blocks += (fragment.block,)
            yield

    def _fold(
        self, op: Op, type_: Type, operands: tuple[Instruction, ...], attribute: Any
    ) -> Instruction | None:
        if not operands or op not in _FOLDED:
            return None
        first = operands[0]
        if op is Op.EXTRACT and first.op is Op.PACK:
            return first.operands[int(attribute)]
        if op is Op.PACK and first.op is Op.EXTRACT and same(first.operands[0].type, type_):
            lanes = [(lane.op, lane.operands, lane.attribute) for lane in operands]
            if lanes == [(Op.EXTRACT, first.operands, i) for i in range(len(operands))]:
                return first.operands[0]
        if op is Op.BITCAST and first.op is Op.BITCAST and same(first.operands[0].type, type_):
            return first.operands[0]
        if op is Op.CAST and first.op is Op.CAST and same(type_, dtypes.FLOAT16):
            return (
                first.operands[0]
                if same(first.operands[0].type, type_) and same(first.type, dtypes.FLOAT32)
                else None
            )
        if op is Op.SELECT and first.op is Op.CONSTANT:
            return operands[1 if first.attribute else 2]
        if len(operands) == 2 and (same(first.type, UINT32) or same(first.type, BOOL)):
            return self._fold_binary(op, dtype_of(type_), *operands)
        return None

    def _fold_binary(
        self, op: Op, dtype: DType, left: Instruction, right: Instruction
    ) -> Instruction | None:
        a = left.attribute if left.op is Op.CONSTANT else None
        b = right.attribute if right.op is Op.CONSTANT else None
        if a is not None and b and op in _UNSIGNED_FOLDS:
            return self.constant(_UNSIGNED_FOLDS[op](a, b), dtype)
        match op, a, b:
            case (Op.ADD | Op.SUBTRACT, _, 0) | (Op.MULTIPLY | Op.DIVIDE, _, 1):
                return left
            case (Op.ADD, 0, _) | (Op.MULTIPLY, 1, _) | (Op.AND, True, _) | (Op.MULTIPLY, _, 0):
                return right
            case (Op.AND, _, True) | (Op.MULTIPLY, 0, _):
                return left
            case Op.REMAINDER, _, 1:
                return self.constant(0, dtype)
        return None
