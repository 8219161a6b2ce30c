"""Complex tensors, as two real ones. No primitive and no kernel knows of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import BOOL, DType
from pumice.core.sizes import Shape
from pumice.graph import primitives as p
from pumice.graph.value import Operand, Value, apply, broadcast_shapes, broadcast_to, full
from pumice.ops.indexing import unstack
from pumice.ops.shaping import stack


@dataclass(frozen=True)
class Complex:
    """The parts have one dtype, and shapes that broadcast. It stands left of a real operand."""

    real: Value
    imag: Value
    source: Value | None = None
    """The pairs that the parts were taken from."""

    @classmethod
    def of(cls, pairs: Value) -> Complex:
        real, imag = unstack(pairs)
        return cls(real, imag, pairs)

    @property
    def pairs(self) -> Value:
        """The parts side by side along a last axis, as they lie in memory."""
        return self.source or stack([broadcast_to(x, self.shape) for x in self.parts], -1)

    @property
    def parts(self) -> tuple[Value, Value]:
        return self.real, self.imag

    @property
    def shape(self) -> Shape:
        return broadcast_shapes(self.real.shape, self.imag.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return np.result_type(dtypes.working(self.real.dtype), np.complex64)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __add__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real + other.real, self.imag + other.imag)
        return Complex(self.real + other, self.imag)

    def __sub__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            return Complex(self.real - other.real, self.imag - other.imag)
        return Complex(self.real - other, self.imag)

    def __mul__(self, other: Complex | Operand) -> Complex:
        if isinstance(other, Complex):
            (a, b), (c, d) = self.parts, other.parts
            return Complex(a * c - b * d, a * d + b * c)
        return Complex(self.real * other, self.imag * other)


AnyValue: TypeAlias = Value | Complex
T = TypeVar("T", bound=AnyValue)


def by_parts(function: Callable[..., Value], *operands: T) -> T:
    """A function that moves or adds elements, applied to real tensors or to complex ones."""
    if not isinstance(operands[0], Complex):
        return cast(T, function(*operands))
    numbers = cast(tuple[Complex, ...], operands)
    parts = zip(*([broadcast_to(part, z.shape) for part in z.parts] for z in numbers), strict=True)
    real, imag = (function(*same) for same in parts)
    return cast(T, Complex(real, imag))


def to_parts(tensors: Iterable[AnyValue]) -> list[Value]:
    pairs = ((x.shape, x.parts if isinstance(x, Complex) else [x]) for x in tensors)
    return [broadcast_to(part, shape) for shape, parts in pairs for part in parts]


def from_parts(parts: Iterable[Value], like: Iterable[AnyValue]) -> tuple[AnyValue, ...]:
    """The reverse of `to_parts(like)`."""
    take = iter(parts).__next__
    return tuple(Complex(take(), take()) if isinstance(x, Complex) else take() for x in like)


def part_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def as_dtype(x: AnyValue, dtype: DType) -> AnyValue:
    """As NumPy's `astype`: a real dtype other than bool drops the imaginary part."""
    if x.dtype == dtype:
        return x
    part = p.Cast(part_dtype(dtype))
    if isinstance(x, Value):
        real = x if x.dtype == part.dtype else apply(part, x)
        return Complex(real, full(x.shape, 0, part.dtype)) if dtype.kind == "c" else real
    real, imag = (cast(Value, as_dtype(broadcast_to(y, x.shape), part.dtype)) for y in x.parts)
    return real | imag if dtype == BOOL else Complex(real, imag) if dtype.kind == "c" else real
