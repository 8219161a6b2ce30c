"""Arithmetic of other widths, from that of 32 bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pumice.core.dtypes import BOOL, FLOAT32, INT32, UINT32, DType
from pumice.ir.builder import Builder
from pumice.ir.kernel import Instruction, Op
from pumice.ir.types import Memory, Type, dtype_of

SIGN = 1 << 31


def _operator(op: Op, result: DType | None = None) -> Callable[[Word, Word | float], Word]:
    def method(self: Word, other: Word | float) -> Word:
        return self.apply(op, result or self.dtype, self.like(other))

    return method


@dataclass(frozen=True, eq=False)
class Word:
    """A value of 32 bits, or a bool."""

    builder: Builder
    instruction: Instruction

    @property
    def dtype(self) -> DType:
        return dtype_of(self.instruction.result)

    def like(self, x: Word | float) -> Word:
        return (
            x if isinstance(x, Word) else Word(self.builder, self.builder.constant(x, self.dtype))
        )

    def apply(self, op: Op, dtype: Type, *others: Word) -> Word:
        operands = (x.instruction for x in (self, *others))
        return Word(self.builder, self.builder.pure(op, dtype, *operands))

    def bits_as(self, dtype: DType) -> Word:
        return self if dtype == self.dtype else self.apply(Op.BITCAST, dtype)

    def cast(self, dtype: DType) -> Word:
        return self if dtype == self.dtype else self.apply(Op.CAST, dtype)

    def choose(self, yes: Word, no: Word | float) -> Word:
        return self.apply(Op.SELECT, yes.dtype, yes, yes.like(no))

    def count(self) -> Word:
        """1 for true."""
        return self.choose(Word(self.builder, self.builder.constant(1, UINT32)), 0)

    @property
    def is_negative(self) -> Word:
        """Of the signed number with the bits of this unsigned one."""
        return ~(self < SIGN)

    def shifted_with_sign(self, count: Word | int) -> Word:
        return (self.bits_as(INT32) >> self.like(count).bits_as(INT32)).bits_as(UINT32)

    __add__, __sub__, __mul__ = map(_operator, (Op.ADD, Op.SUBTRACT, Op.MULTIPLY))
    __and__, __or__, __xor__ = map(_operator, (Op.AND, Op.OR, Op.XOR))
    __lshift__, __rshift__ = _operator(Op.SHIFT_LEFT), _operator(Op.SHIFT_RIGHT)
    __lt__, equals = _operator(Op.LESS, BOOL), _operator(Op.EQUAL, BOOL)

    def __invert__(self) -> Word:
        return self.apply(Op.NOT, self.dtype)


def to_half(x: Word) -> Word:
    """The bits of the nearest float16, ties to even."""
    bits = x.bits_as(UINT32)
    size = bits & SIGN - 1
    normal = (size - 0x37FFF001 + (size >> 13 & 1)) >> 13
    small = (size.bits_as(FLOAT32) + 0.5).bits_as(UINT32) - 0x3F000000  # its steps are the least
    finite = (size < 0x38800000).choose(small, (normal < 0x7C00).choose(normal, 0x7C00))
    return (size < 0x7F800001).choose(finite, 0x7E00) | bits >> 16 & 0x8000


def from_half(bits: Word) -> Word:
    size = bits & 0x7FFF
    normal = (size << 13) + (size < 0x7C00).choose(size.like(0x38000000), 0x70000000)
    small = (size.cast(FLOAT32) * 2.0**-24).bits_as(UINT32)
    return ((size < 0x400).choose(small, normal) | (bits & 0x8000) << 16).bits_as(FLOAT32)


class Wide(NamedTuple):
    """An integer of 64 bits. Both words are unsigned."""

    low: Word
    high: Word

    def plus(self, other: Wide) -> Wide:
        low = self.low + other.low
        return Wide(low, self.high + other.high + (low < other.low).count())

    def minus(self, other: Wide) -> Wide:
        return Wide(self.low - other.low, self.high - other.high - (self.low < other.low).count())

    def negated(self) -> Wide:
        return widened(self.low.like(0)).minus(self)

    def times(self, other: Wide) -> Wide:
        low, carry = _product(self.low, other.low)
        return Wide(low, carry + self.low * other.high + self.high * other.low)

    def times_high(self, other: Wide) -> Wide:
        first = _product(self.high, other.low).plus(widened(_product(self.low, other.low).high))
        second = _product(self.low, other.high).plus(widened(first.low))
        return _product(self.high, other.high).plus(widened(first.high)).plus(widened(second.high))

    def equals(self, other: Wide) -> Word:
        return self.low.equals(other.low) & self.high.equals(other.high)

    def is_below(self, other: Wide, *, signed: bool = False) -> Word:
        ours, theirs = (x.high ^ SIGN if signed else x.high for x in (self, other))
        return (ours < theirs) | ours.equals(theirs) & (self.low < other.low)

    def shifted_left(self, count: Word) -> Wide:
        within = count & 31
        carried = self.low >> 1 >> (within ^ 31)  # in two steps, since a shift by 32 is undefined
        near = Wide(self.low << within, self.high << within | carried)
        return chosen(count < 32, near, Wide(count.like(0), near.low))

    def shifted_right(self, count: Word, *, signed: bool = False) -> Wide:
        within = count & 31
        high = self.high.shifted_with_sign(within) if signed else self.high >> within
        near = Wide(self.low >> within | self.high << 1 << (within ^ 31), high)
        fill = self.high.shifted_with_sign(31) if signed else count.like(0)
        return chosen(count < 32, near, Wide(high, fill))

    @property
    def is_negative(self) -> Word:
        return self.high.is_negative

    @property
    def is_zero(self) -> Word:
        return (self.low | self.high).equals(0)

    def either(self, other: Wide) -> Wide:
        return Wide(self.low | other.low, self.high | other.high)

    def leading_zeros(self) -> Word:
        """63 for 0."""
        is_short = self.high.equals(0)
        top = is_short.choose(self.low | 1, self.high).apply(Op.LEADING_ZEROS, UINT32)
        return top + is_short.choose(top.like(32), 0)

    def negated_if(self, test: Word) -> Wide:
        return chosen(test, self.negated(), self)

    def magnitude(self) -> Wide:
        return self.negated_if(self.is_negative)

    def divided(self, divisor: Wide) -> tuple[Wide, Wide]:
        """The quotient and the remainder, unsigned, a bit at a time."""
        builder, one = self.low.builder, self.low.like(1)
        memory = builder.emit(Op.LOCAL, Memory(UINT32, 4))
        places = [builder.constant(i, UINT32) for i in range(4)]

        def store(*words: Word) -> None:
            for place, word in zip(places, words, strict=True):
                builder.emit(Op.STORE, None, memory, place, word.instruction)

        def load() -> tuple[Wide, Wide]:
            words = [Word(builder, builder.emit(Op.LOAD, UINT32, memory, x)) for x in places]
            return Wide(*words[:2]), Wide(*words[2:])

        store(*self, *widened(one.like(0)))
        ends = (builder.constant(n, UINT32) for n in (0, 64, 1))
        with builder.inside(builder.emit(Op.FOR, UINT32, *ends, attribute=False)):
            quotient, rest = load()  # the quotient's bits come in as the dividend's go out
            doubled = rest.shifted_left(one)
            doubled = Wide(doubled.low | quotient.high >> 31, doubled.high)
            fits = rest.is_negative | ~doubled.is_below(divisor)
            low, high = quotient.shifted_left(one)
            store(low | fits.count(), high, *chosen(fits, doubled.minus(divisor), doubled))
        return load()

    def as_float(self) -> Word:
        """Unsigned, and rounded once: whatever is shifted out sets the last bit."""
        shift = (self.high.cast(FLOAT32).bits_as(UINT32) >> 23) - 126
        top = self.shifted_right(shift)
        is_inexact = ~top.shifted_left(shift).equals(self)
        scale = (shift + 127 << 23).bits_as(FLOAT32)
        large = (top.low | is_inexact.count()).cast(FLOAT32) * scale
        return self.high.equals(0).choose(self.low.cast(FLOAT32), large)


def widened(low: Word, *, signed: bool = False) -> Wide:
    return Wide(low, low.shifted_with_sign(31) if signed else low.like(0))


def from_float(x: Word) -> Wide:
    """Towards zero."""
    bits = x.bits_as(UINT32)
    size = (bits & SIGN - 1).bits_as(FLOAT32)
    high = (size * 2.0**-32).cast(UINT32)
    low = (size - high.cast(FLOAT32) * 2.0**32).cast(UINT32)
    return Wide(low, high).negated_if(bits.is_negative)


def _product(a: Word, b: Word) -> Wide:
    return Wide(a * b, a.apply(Op.MULTIPLY_HIGH, UINT32, b))


def chosen(test: Word, yes: Wide, no: Wide) -> Wide:
    return Wide(*map(test.choose, yes, no))
