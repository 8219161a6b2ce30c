"""Rewrites a kernel so that it needs none of the dtypes that its device lacks.

A narrow integer is held in 32 bits, and wrapped after arithmetic. A float16 is only ever stored and
converted, so it is held as its bits. A number of 64 bits is two words, and arithmetic on a float64
calls a routine of `doubles`. Buffers keep their layout.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from pumice.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT32, UINT64, DType
from pumice.core.errors import UnsupportedError
from pumice.ir import doubles, words
from pumice.ir.builder import Builder
from pumice.ir.kernel import Block, Instruction, Kernel, Op, Routine
from pumice.ir.types import Memory, Type, bytes_of, dtype_of, vector, width_of
from pumice.ir.words import Wide, Word

Parts = list[Word]
"""A value as it is held: one part if its type is native, else one or two for each lane."""

_BY_WORDS: dict[Op, Callable[..., Word]] = {
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
}
_WIDE: dict[Op, Callable[..., Wide]] = {
    Op.ADD: Wide.plus,
    Op.SUBTRACT: Wide.minus,
    Op.MULTIPLY: Wide.times,
    Op.MULTIPLY_HIGH: Wide.times_high,
    Op.NEGATE: Wide.negated,
}
_OF_DOUBLES: dict[Op, Callable[..., Wide | Word]] = {
    Op.ADD: doubles.add,
    Op.SUBTRACT: doubles.subtract,
    Op.MULTIPLY: doubles.multiply,
    Op.DIVIDE: doubles.divide,
    Op.NEGATE: doubles.negate,
    Op.FMA: doubles.fma,
    Op.SQRT: doubles.sqrt,
    Op.FLOOR: doubles.floor,
    Op.EQUAL: doubles.equal,
    Op.LESS: doubles.less,
    Op.LESS_EQUAL: doubles.less_equal,
}


def emulate(kernel: Kernel, lacking: frozenset[DType]) -> Kernel:
    """`lacking` has both dtypes of 8 bits or neither, and so for 16 bits and the integers of 64."""
    rewriter = _Emulator(Builder(kernel.name, kernel.threads, is_strict=kernel.is_strict), lacking)
    rewriter.block(kernel.body)
    return rewriter.builder.finish()


@functools.cache
def routine(function: Callable[..., Wide | Word]) -> Routine:
    """It takes two words for each of `function`'s operands."""
    builder, count = Builder(function.__name__, 1), len(inspect.signature(function).parameters)
    given = [Word(builder, builder.argument(UINT32)) for _ in range(2 * count)]
    result = function(*map(Wide, given[::2], given[1::2]))
    if isinstance(result, Wide):
        result = result.low.apply(Op.PACK, vector(UINT32, 2), result.high)
    body = builder.finish(result.instruction).body
    return Routine(f"double_{function.__name__}", body, result.instruction)


def _held(dtype: DType) -> DType:
    return INT32 if dtype.kind == "i" and dtype.itemsize <= 4 else UINT32


def _wrapped(x: Word, dtype: DType) -> Word:
    spare = 32 - 8 * dtype.itemsize
    return x.bits_as(_held(dtype)) << spare >> spare


class _Emulator:
    def __init__(self, builder: Builder, lacking: frozenset[DType]) -> None:
        self.builder, self._lacking = builder, lacking
        self._parts: dict[Instruction, Parts] = {}

    def _lacks(self, type_: Type | None) -> bool:
        return type_ is not None and dtype_of(type_) in self._lacking

    def _emit(self, op: Op, type_: Type | None, *operands: Word, attribute: object = None) -> Word:
        instructions = (x.instruction for x in operands)
        return Word(self.builder, self.builder.emit(op, type_, *instructions, attribute=attribute))

    def _number(self, value: float, dtype: DType = UINT32) -> Word:
        return Word(self.builder, self.builder.constant(value, dtype))

    def _call(self, function: Callable[..., Wide | Word], *operands: Parts) -> Parts:
        called, given = routine(function), (x.instruction for parts in operands for x in parts)
        result = self.builder.pure(Op.CALL, called.result.result, *given, attribute=called)
        return self._lanes(Word(self.builder, result))

    def _is_whole(self, memory: Instruction) -> bool:
        """Whether a buffer of float64 is one of uint64, as its atomics need."""
        return dtype_of(memory.result) == FLOAT64 and not self._lacks(UINT64)

    def block(self, block: Block) -> None:
        for old in block:
            self.builder.place = old.place
            operands = [self._parts[x] for x in old.operands]
            is_index = [
                i == 1 and old.op in (Op.LOAD, Op.STORE, Op.ATOMIC) for i in range(len(operands))
            ]
            types = [x.type for x, skip in zip(old.operands, is_index, strict=True) if not skip]
            if old.op is not Op.FOR and any(map(self._lacks, (old.type, *types))):
                self._parts[old] = self._emulated(old, *operands)
                continue
            if old.op is Op.FOR and self._lacks(old.type) and bytes_of(old.result) == 8:
                raise UnsupportedError(f"this device cannot count a loop in {old.type}")
            type_ = _held(dtype_of(old.result)) if self._lacks(old.type) else old.type
            new = self._emit(old.op, type_, *(x[0] for x in operands), attribute=old.attribute)
            self._parts[old] = [new]
            for inner in old.blocks:
                with self.builder.inside(new.instruction):
                    self.block(inner)

    def _emulated(self, old: Instruction, *operands: Parts) -> Parts:
        match old.op, old.type:
            case Op.CONSTANT, np.dtype() as dtype:
                data = np.array(old.attribute, dtype).tobytes().ljust(4, b"\0")
                return self._from_words(
                    [*map(self._number, np.frombuffer(data, "<u4").tolist())], dtype
                )
            case Op.BUFFER, _:
                element = UINT64 if self._is_whole(old) else UINT32
                return [self._emit(Op.BUFFER, Memory(element), attribute=old.attribute)]
            case Op.ATOMIC, _ if not self._lacks(old.type):
                natives = (x[0] for x in operands)
                return [self._emit(Op.ATOMIC, old.type, *natives, attribute=old.attribute)]
            case Op.SHARED | Op.LOCAL, Memory(element, int(length)) as memory:
                held = replace(
                    memory, element=_held(dtype_of(element)), length=length * _count(element)
                )
                return [self._emit(old.op, held)]
            case Op.LOAD, _:
                return self._load(old, *(x[0] for x in operands))
            case Op.STORE, _:
                self._store(old, operands[0][0], operands[1][0], operands[2])
                return []
            case Op.PACK, _:
                return [part for lane in operands for part in lane]
            case Op.EXTRACT, _:
                return operands[0][old.attribute * _count(old.result) :][: _count(old.result)]
            case Op.BITCAST, _:
                return self._from_words(
                    self._to_words(operands[0], old.operands[0].result), old.result
                )
            case Op.CAST, _:
                return self._cast(
                    operands[0], dtype_of(old.operands[0].result), dtype_of(old.result)
                )
            case Op.SELECT, _:
                return [*map(operands[0][0].choose, *operands[1:])]
            case Op.SHUFFLE | Op.SHUFFLE_XOR, _:
                return [self._emit(old.op, x.dtype, x, *operands[1]) for x in operands[0]]
        dtype = dtype_of(old.operands[-1].result)
        if dtype == FLOAT64 and old.op in _OF_DOUBLES:
            return self._call(_OF_DOUBLES[old.op], *operands)
        if dtype.kind == "f" or old.op is Op.ATOMIC:
            raise UnsupportedError(f"this device has no {old.op.name.lower()} of {dtype}")
        if dtype.itemsize == 8:
            return _wide(old.op, dtype.kind == "i", *(Wide(*x) for x in operands))
        first, *others = (x[0] for x in operands)
        if old.op is Op.MULTIPLY_HIGH:
            return [first * others[0] >> 8 * dtype.itemsize]
        if dtype_of(old.result) == BOOL:
            return [first.apply(old.op, BOOL, *others)]
        return [_wrapped(first.apply(old.op, first.dtype, *others), dtype)]

    def _cast(self, parts: Parts, source: DType, dtype: DType) -> Parts:
        if self._lacks(FLOAT64) and source == FLOAT64:
            return self._from_double(parts, dtype)
        if self._lacks(FLOAT64) and dtype == FLOAT64:
            return self._to_double(parts, source)
        x, is_signed = parts[0], source.kind == "i"
        if self._lacks(source) and source == FLOAT16:
            x = words.from_half(x)
        elif self._lacks(source) and source.itemsize == 8:
            if dtype.itemsize == 8:
                return parts
            if dtype.kind == "f":
                wide = Wide(*parts)
                x = (wide.magnitude() if is_signed else wide).as_float()
                x = wide.is_negative.choose(x * -1.0, x) if is_signed else x
        if not self._lacks(dtype):
            return [x.cast(dtype)]
        if dtype == FLOAT16:
            return [words.to_half(x.cast(FLOAT32))]
        if dtype.itemsize < 8:
            return [_wrapped(x.cast(INT32), dtype)]
        if x.dtype.kind == "f":
            return [*words.from_float(x.cast(FLOAT32))]
        return [*words.widened(x.cast(UINT32), signed=is_signed)]

    def _to_double(self, parts: Parts, source: DType) -> Parts:
        wider = FLOAT32 if source.kind == "f" else np.dtype(f"{source.kind}8")
        bits = self._to_words(parts if source == wider else self._cast(parts, source, wider), wider)
        if source.kind == "f":
            return self._call(doubles.from_single, bits * 2)
        return self._call(
            doubles.from_signed if source.kind == "i" else doubles.from_unsigned, bits
        )

    def _from_double(self, parts: Parts, dtype: DType) -> Parts:
        narrowing = doubles.to_half if dtype == FLOAT16 else doubles.to_single
        bits = self._call(narrowing if dtype.kind == "f" else doubles.to_integer, parts)
        return self._from_words(bits[: _count(dtype)], dtype)

    # Memory

    def _to_words(self, parts: Parts, type_: Type) -> Parts:
        """As it lies in memory. Fewer than four bytes fill the low end of one word."""
        dtype, lanes = dtype_of(type_), parts
        bits = 8 * dtype.itemsize
        if not self._lacks(dtype):
            lanes = [x.bits_as(np.dtype(f"uint{bits}")) for x in self._lanes(parts[0])]
            if bits == 64:
                lanes = [(x >> shift).cast(UINT32) for x in lanes for shift in (0, 32)]
        if bits >= 32:
            return lanes
        fields = [(x.cast(UINT32) & 2**bits - 1) << i * bits % 32 for i, x in enumerate(lanes)]
        runs = range(0, len(lanes), 32 // bits)
        return [reduce(operator.or_, fields[i : i + 32 // bits]) for i in runs]

    def _from_words(self, given: Parts, type_: Type) -> Parts:
        dtype = dtype_of(type_)
        bits, lanes = 8 * dtype.itemsize, given
        if bits < 32:
            places = (divmod(i * bits, 32) for i in range(width_of(type_)))
            lanes = [given[word] >> shift for word, shift in places]
        if self._lacks(dtype):
            return [_wrapped(x, dtype) for x in lanes] if bits < 32 else lanes
        lanes = [x.cast(np.dtype(f"uint{bits}")) for x in lanes]
        if bits == 64:
            lanes = [low | high << 32 for low, high in zip(lanes[::2], lanes[1::2], strict=True)]
        return [self._packed([x.bits_as(dtype) for x in lanes])]

    def _lanes(self, x: Word) -> Parts:
        if (width := width_of(x.instruction.result)) == 1:
            return [x]
        return [self._emit(Op.EXTRACT, x.dtype, x, attribute=i) for i in range(width)]

    def _packed(self, lanes: Sequence[Word]) -> Word:
        type_ = vector(lanes[0].dtype, len(lanes))
        return lanes[0] if len(lanes) == 1 else self._emit(Op.PACK, type_, *lanes)

    def _load(self, old: Instruction, memory: Word, index: Word, *mask: Word) -> Parts:
        size, count = bytes_of(old.result), _count(old.result)
        if old.operands[0].op is not Op.BUFFER:
            places = (index * count + i for i in range(count))
            return [self._emit(Op.LOAD, memory.dtype, memory, x, *mask) for x in places]
        if self._is_whole(old.operands[0]):
            whole = vector(UINT64, size // 8)
            return self._to_words([self._emit(Op.LOAD, whole, memory, index, *mask)], whole)
        if size >= 4:
            loaded = self._lanes(
                self._emit(Op.LOAD, vector(UINT32, size // 4), memory, index, *mask)
            )
        else:
            place, shift = _within_word(index, size)
            loaded = [self._emit(Op.LOAD, UINT32, memory, place, *mask) >> shift]
        return self._from_words(loaded, old.result)

    def _store(self, old: Instruction, memory: Word, index: Word, parts: Parts) -> None:
        type_ = old.operands[2].result
        if old.operands[0].op is not Op.BUFFER:
            for i, part in enumerate(parts):
                self._emit(Op.STORE, None, memory, index * len(parts) + i, part)
        elif self._is_whole(old.operands[0]):
            whole = self._from_words(parts, vector(UINT64, width_of(type_)))
            self._emit(Op.STORE, None, memory, index, *whole)
        elif (size := bytes_of(type_)) >= 4:
            self._emit(Op.STORE, None, memory, index, self._packed(self._to_words(parts, type_)))
        else:  # other threads write the rest of the word
            (place, shift), (field,) = _within_word(index, size), self._to_words(parts, type_)
            others = ~(self._number(256**size - 1) << shift)
            self._emit(Op.ATOMIC, UINT32, memory, place, others, attribute="and")
            self._emit(Op.ATOMIC, UINT32, memory, place, field << shift, attribute="or")


def _count(type_: Type) -> int:
    """Of its parts."""
    return width_of(type_) * max(dtype_of(type_).itemsize // 4, 1)


def _within_word(index: Word, size: int) -> tuple[Word, Word]:
    """Which word holds a run of `size` bytes, and from which bit."""
    return index >> (2 if size == 1 else 1), (index.cast(UINT32) * size & 3) * 8


def _wide(op: Op, signed: bool, a: Wide, *others: Wide) -> Parts:
    if op in _BY_WORDS:
        return [*map(_BY_WORDS[op], a, *others)]
    if op in _WIDE:
        return [*_WIDE[op](a, *others)]
    (b,) = others
    match op:
        case Op.EQUAL:
            return [a.equals(b)]
        case Op.LESS:
            return [a.is_below(b, signed=signed)]
        case Op.LESS_EQUAL:
            return [~b.is_below(a, signed=signed)]
        case Op.SHIFT_LEFT:
            return [*a.shifted_left(b.low)]
        case Op.SHIFT_RIGHT:
            return [*a.shifted_right(b.low, signed=signed)]
        case Op.DIVIDE if signed:
            quotient, _ = a.magnitude().divided(b.magnitude())
            return [*quotient.negated_if(a.is_negative ^ b.is_negative)]
    return [*a.divided(b)[op is Op.REMAINDER]]
