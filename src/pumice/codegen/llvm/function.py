"""The text of one LLVM function, and the values in it."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from pumice.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType


class Held(NamedTuple):
    """A number for each lane. It is a scalar wherever the lanes are known to agree."""

    text: str
    dtype: DType
    is_vector: bool = False
    offsets: tuple[int, ...] = ()
    """If there are any, each lane has the scalar plus its own. An access then needs no gather."""

    @property
    def is_uniform(self) -> bool:
        return not (self.is_vector or self.offsets)

    @property
    def known(self) -> int | None:
        """The scalar, if that is a constant integer."""
        is_number = not self.is_vector and self.dtype.kind in "iu" and self.text[0] != "%"
        return int(self.text) if is_number else None


def signed(number: int, bits: int = 32) -> int:
    return (number + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def scalar_type(dtype: DType) -> str:
    """A float16 is held as its bits."""
    return {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}.get(dtype, f"i{8 * dtype.itemsize}")


def constant(value: float, dtype: DType) -> Held:
    if dtype == BOOL:
        return Held("true" if value else "false", dtype)
    if dtype in (FLOAT32, FLOAT64):
        return Held("0x" + struct.pack(">d", value).hex(), dtype)
    bits = np.array(value, dtype).view(np.int16).item() if dtype == FLOAT16 else int(value)
    return Held(str(signed(bits, 8 * dtype.itemsize)), dtype)


def listed(type_: str, items: Iterable[object]) -> str:
    """A constant vector, with its type."""
    typed = [f"{type_} {item}" for item in items]
    return f"<{len(typed)} x {type_}> <{', '.join(typed)}>"


class Function:
    def __init__(self, width: int) -> None:
        self.width, self._count = width, 0
        self.head: list[str] = []
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}

    def name(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def let(self, expression: str) -> str:
        self.lines.append(f"{(name := self.name())} = {expression}")
        return name

    def variable(self, type_: str) -> str:
        self.head.append(f"{(name := self.name())} = alloca {type_}, align 64")
        return name

    def type(self, dtype: DType, is_vector: bool) -> str:
        return f"<{self.width} x {scalar_type(dtype)}>" if is_vector else scalar_type(dtype)

    def typed(self, x: Held) -> str:
        return f"{self.type(x.dtype, x.is_vector)} {x.text}"

    def suffix(self, dtype: DType, is_vector: bool) -> str:
        """As in the names of intrinsics."""
        own = {FLOAT32: "f32", FLOAT64: "f64"}.get(dtype) or scalar_type(dtype)
        return f"v{self.width}{own}" if is_vector else own

    def call(self, result: str, name: str, *arguments: tuple[str, str]) -> str:
        """Each argument is a type and a value."""
        types, typed = ", ".join(x for x, _ in arguments), ", ".join(map(" ".join, arguments))
        self.declarations[f"declare {result} @llvm.{name}({types})"] = None
        if result != "void":
            return self.let(f"call {result} @llvm.{name}({typed})")
        self.lines.append(f"call void @llvm.{name}({typed})")
        return ""

    def argument(self, x: Held) -> tuple[str, str]:
        return self.type(x.dtype, x.is_vector), x.text

    def vector(self, x: Held) -> Held:
        if x.is_vector:
            return x
        own, type_ = scalar_type(x.dtype), self.type(x.dtype, True)
        if x.text[0] != "%":
            text = f"splat ({own} {x.text})"
        else:
            first = self.let(f"insertelement {type_} poison, {own} {x.text}, i32 0")
            text = self.shuffle(type_, first, [0] * self.width)
        if x.offsets:
            text = self.let(f"add {listed(own, x.offsets)}, {text}")
        return Held(text, x.dtype, True)

    def alike(self, *values: Held) -> list[Held]:
        """All as scalars, or all as vectors."""
        return list(values if all(x.is_uniform for x in values) else map(self.vector, values))

    def shuffle(self, type_: str, text: str, places: Iterable[int]) -> str:
        return self.let(f"shufflevector {type_} {text}, {type_} poison, {listed('i32', places)}")

    def binary(self, name: str, a: Held, b: Held, dtype: DType | None = None) -> Held:
        a, b = self.alike(a, b)
        return Held(self.let(f"{name} {self.typed(a)}, {b.text}"), dtype or a.dtype, a.is_vector)

    def convert(self, name: str, x: Held, dtype: DType) -> Held:
        (x,) = self.alike(x)
        text = self.let(f"{name} {self.typed(x)} to {self.type(dtype, x.is_vector)}")
        return Held(text, dtype, x.is_vector)

    def select(self, condition: Held, yes: Held, no: Held) -> Held:
        if condition.is_uniform:
            yes, no = self.alike(yes, no)
        else:
            condition, yes, no = self.alike(condition, yes, no)
        operands = ", ".join(map(self.typed, (condition, yes, no)))
        return yes._replace(text=self.let(f"select {operands}"))

    def opaque(self, x: Held) -> Held:
        """The same scalar, of which LLVM knows nothing."""
        call = f'call {scalar_type(x.dtype)} asm "", "=r,0"({self.typed(x)})'
        return x._replace(text=self.let(f"{call} nounwind willreturn memory(none)"))

    def both(self, a: Held | None, b: Held | None) -> Held | None:
        """Of two masks. None is true in every lane."""
        return self.binary("and", a, b) if a and b else a or b

    def negation(self, mask: Held) -> Held:
        return self.binary("xor", mask, constant(True, BOOL))

    def across(self, how: str, mask: Held) -> str:
        """The "and" or the "or" of its lanes."""
        if mask.is_uniform:
            return mask.text
        return self.call("i1", f"vector.reduce.{how}.v{self.width}i1", self.argument(mask))

    def begin(self, label: str) -> None:
        self.lines.append(f"{label[1:]}:")

    def enter(self, label: str) -> None:
        self.lines.append(f"br label {label}")
        self.begin(label)

    def leave_unless(self, condition: str, end: str) -> None:
        self.lines.append(f"br i1 {condition}, label {(following := self.name())}, label {end}")
        self.begin(following)

    @contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        self.leave_unless(condition, end := self.name())
        yield
        self.enter(end)

    @contextmanager
    def counting(self, start: str, stop: str, step: str, hint: str = "") -> Iterator[str]:
        """A loop over an i64."""
        counter, (top, end) = self.variable("i64"), (self.name(), self.name())
        self.lines.append(f"store i64 {start}, ptr {counter}")
        self.enter(top)
        own = self.let(f"load i64, ptr {counter}")
        self.leave_unless(self.let(f"icmp slt i64 {own}, {stop}"), end)
        yield own
        self.lines.append(f"store i64 {self.let(f'add nsw i64 {own}, {step}')}, ptr {counter}")
        self.lines.append(f"br label {top}{hint}")
        self.begin(end)
