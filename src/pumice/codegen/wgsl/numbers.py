"""Expressions on one number.

WGSL has no narrow integers, so each is held in 32 bits and wrapped after arithmetic. A float16 is
only ever stored and converted, so it is held as its bits, and needs no feature.
"""

import math

import numpy as np

from pumice.codegen.writer import SIGNS
from pumice.core.dtypes import BOOL, FLOAT16, FLOAT32, INT32, UINT32, UINT64, DType
from pumice.ir.kernel import Op

ZERO = "zero"
"""A 0 that comes with the arguments. The driver cannot see through it."""

HELPERS = {
    "to_half": """fn to_half(x: f32) -> u32 {
  let size = bitcast<u32>(x) & 0x7fffffffu;
  let normal = min((size - 0x37fff001u + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
  let small = bitcast<u32>(abs(x) + 0.5f) - 0x3f000000u;
  let bits = select(select(normal, small, size < 0x38800000u), 0x7e00u, size > 0x7f800000u);
  return bits | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}""",
    "high_product": """fn high_product(a: u32, b: u32) -> u32 {
  let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
  let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
  return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}""",
}
_CALLS = {
    Op.FMA: "fma",
    Op.CLAMP: "clamp",
    Op.SQRT: "sqrt",
    Op.EXP2: "exp2",
    Op.LOG2: "log2",
    Op.FLOOR: "floor",
    Op.LEADING_ZEROS: "countLeadingZeros",
    Op.MULTIPLY_HIGH: "high_product",
}


def held_as(dtype: DType) -> DType:
    return dtype if dtype == BOOL or dtype.itemsize >= 4 else INT32 if dtype.kind == "i" else UINT32


def type_name(dtype: DType) -> str:
    held = held_as(dtype)
    return "bool" if dtype == BOOL else f"{held.kind}{8 * held.itemsize}"


def words_of(dtype: DType) -> DType:
    return UINT64 if dtype.itemsize == 8 else UINT32


def wrapped(text: str, dtype: DType) -> str:
    is_narrow = held_as(dtype) != dtype
    return f"extractBits({text}, 0u, {8 * dtype.itemsize}u)" if is_narrow else text


def bitcast(text: str, source: DType, dtype: DType) -> str:
    """From the low bits of `text`."""
    is_same = held_as(source) == held_as(dtype)
    return wrapped(text if is_same else f"bitcast<{type_name(dtype)}>({text})", dtype)


def opaque(text: str, dtype: DType) -> str:
    """WGSL lets a driver fuse and reorder arithmetic on floats. This stops it."""
    words = type_name(words_of(dtype))
    return f"bitcast<{type_name(dtype)}>(bitcast<{words}>({text}) ^ {words}({ZERO}))"


def constant(value: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    name, long = type_name(dtype), "l" * (dtype.itemsize == 8)
    if dtype.kind == "u" or (dtype.kind == "i" and value >= 0):
        return f"{int(value)}{long}{dtype.kind}"
    if dtype.kind == "i":
        return f"(-{-int(value) - 1}{long}i - 1{long}i)"
    bits = int(np.array(value, dtype).view(f"u{dtype.itemsize}"))
    if dtype == FLOAT16:
        return f"{bits}u"
    if math.isfinite(value) and abs(value) >= np.finfo(dtype).smallest_normal:
        return f"{value!r}{long}f"
    return f"bitcast<{name}>({bits}{long}u ^ {type_name(words_of(dtype))}({ZERO}))"


def cast(text: str, source: DType, dtype: DType) -> str:
    if source == FLOAT16:
        text, source = f"unpack2x16float({text}).x", FLOAT32
    if dtype == FLOAT16:
        return f"to_half(f32({text}))"
    if {source.kind, dtype.kind} == {"i", "u"}:  # wgpu would extend by the sign of the result
        text = f"{source.kind}{8 * held_as(dtype).itemsize}({text})"
    is_small = source.kind == "f" and dtype.kind != "f" and dtype.itemsize < 4
    return wrapped(f"{type_name(dtype)}({f'i32({text})' if is_small else text})", dtype)


def compute(op: Op, dtype: DType, operands: list[str]) -> str:
    """`dtype` is that of the last operand."""
    match op, operands:
        case _ if op is Op.DOT:
            return "dot4I8Packed({}, {}) + {}".format(*operands)
        case _ if op in _CALLS:
            return f"{_CALLS[op]}({', '.join(operands)})"
        case Op.SELECT, [condition, yes, no]:
            return f"select({no}, {yes}, {condition})"
        case Op.NOT, [x]:
            return f"!{x}" if dtype == BOOL else wrapped(f"~{x}", dtype)
        case Op.NEGATE, [x]:
            return wrapped(f"{type_name(dtype)}() - {x}" if dtype.kind == "u" else f"-{x}", dtype)
        case Op.XOR, [a, b] if dtype == BOOL:
            return f"{a} != {b}"
        case Op.SHIFT_LEFT | Op.SHIFT_RIGHT, [x, count]:
            return wrapped(f"{x} {SIGNS[op]} u32({count})", dtype)
    text = f" {SIGNS[op]} ".join(operands)
    return wrapped(text, dtype) if op in (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE) else text


def to_words(lanes: list[str], dtype: DType) -> list[str]:
    """The u32 in which they lie in memory. Fewer than four bytes fill the low end of one."""
    bits = 8 * dtype.itemsize
    if bits == 64:
        return [f"u32(bitcast<u64>({x}) >> {shift}u)" for x in lanes for shift in (0, 32)]
    if bits == 32:
        return [bitcast(x, dtype, UINT32) for x in lanes]
    fields = [f"((u32({x}) & {(1 << bits) - 1}u) << {i * bits % 32}u)" for i, x in enumerate(lanes)]
    return [" | ".join(fields[i : i + 32 // bits]) for i in range(0, len(lanes), 32 // bits)]


def from_words(words: list[str], dtype: DType, count: int) -> list[str]:
    bits = 8 * dtype.itemsize
    if bits == 64:
        pairs = zip(words[::2], words[1::2], strict=True)
        return [bitcast(f"(u64({a}) | (u64({b}) << 32u))", UINT64, dtype) for a, b in pairs]
    places = (divmod(i * bits, 32) for i in range(count))
    fields = (f"({words[word]} >> {shift}u)" if shift else words[word] for word, shift in places)
    return [bitcast(field, UINT32, dtype) for field in fields]
