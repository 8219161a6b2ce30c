"""The instructions that have no effect. None of them may give LLVM's poison, or trap."""

import operator
from collections.abc import Callable
from functools import reduce

from pumice.codegen.llvm.function import Function, Held, constant, listed, signed
from pumice.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, UINT32, UINT64, DType
from pumice.core.features import Processor
from pumice.ir.kernel import Bytes, Op

_BINARY = {  # for floats, for signed integers, and for the rest
    Op.ADD: ("fadd", "add", "add"),
    Op.SUBTRACT: ("fsub", "sub", "sub"),
    Op.MULTIPLY: ("fmul", "mul", "mul"),
    Op.DIVIDE: ("fdiv", "sdiv", "udiv"),
    Op.REMAINDER: ("", "", "urem"),
    Op.AND: ("", "and", "and"),
    Op.OR: ("", "or", "or"),
    Op.XOR: ("", "xor", "xor"),
    Op.SHIFT_LEFT: ("", "shl", "shl"),
    Op.SHIFT_RIGHT: ("", "ashr", "lshr"),
    Op.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Op.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Op.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
}
_INTRINSICS = {Op.FMA: "fma", Op.SQRT: "sqrt", Op.FLOOR: "floor"}
_LINEAR: dict[Op, Callable[[int, int], int]] = {Op.ADD: operator.add, Op.SUBTRACT: operator.sub}
_FOLDED: dict[Op, Callable[[int, int], int]] = _LINEAR | {
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.floordiv,
    Op.REMAINDER: operator.mod,
    Op.AND: operator.and_,
    Op.SHIFT_RIGHT: operator.rshift,
}


class Arithmetic:
    def __init__(self, function: Function, processor: Processor, *, is_strict: bool) -> None:
        self._f, self._processor, self._is_strict = function, processor, is_strict

    def apply(self, op: Op, dtype: DType, operands: list[Held]) -> Held:
        f = self._f
        match op, operands:
            case _, [a, b] if op in _BINARY:
                return self._offset(op, a, b) or self._binary(op, dtype, a, b)
            case _ if op in _INTRINSICS:
                x, *_ = operands = f.alike(*operands)
                name = f"{_INTRINSICS[op]}.{f.suffix(dtype, x.is_vector)}"
                return x._replace(text=f.call(f.argument(x)[0], name, *map(f.argument, operands)))
            case Op.SELECT, _:
                return f.select(*operands)
            case Op.CAST | Op.BITCAST, [x] if _are_alike(x.dtype, dtype):
                return x._replace(dtype=dtype)
            case Op.CAST, [x]:
                return self.cast(x, dtype)
            case Op.BITCAST, [x]:
                return f.convert("bitcast", x, dtype)
            case Op.NOT, [x]:
                return f.binary("xor", x, constant(-1, dtype))
            case Op.NEGATE, [x] if dtype.kind == "f":
                return x._replace(text=f.let(f"fneg {f.typed(x)}"))
            case Op.NEGATE, [x]:
                return self.apply(Op.SUBTRACT, dtype, [constant(0, dtype), x])
            case Op.CLAMP, [x, least, greatest]:
                x = f.select(f.binary("fcmp ogt", x, least, BOOL), x, least)
                return f.select(f.binary("fcmp olt", x, greatest, BOOL), x, greatest)
            case Op.MULTIPLY_HIGH, _ if dtype == UINT32:
                whole = f.binary("mul", *(self.cast(x, UINT64) for x in operands))  # type: ignore[arg-type]
                return self.cast(f.binary("lshr", whole, constant(32, UINT64)), dtype)
        raise AssertionError(op)

    def _offset(self, op: Op, a: Held, b: Held) -> Held | None:
        """Keeps a scalar with offsets so, where the result is one too."""
        if a.is_vector or b.is_vector or not (a.offsets or b.offsets):
            return None
        lefts, rights = (x.offsets or (0,) * self._f.width for x in (a, b))
        pairs, bases = zip(lefts, rights, strict=True), [x._replace(offsets=()) for x in (a, b)]
        factor = next((x.known for x in (a, b) if not x.offsets), None)
        if a.known is not None and b.known and b.is_uniform and a.dtype == UINT32 and op in _FOLDED:
            base = constant(0, a.dtype)
            offsets = [_FOLDED[op]((a.known + x) % 2**32, b.known % 2**32) for x in lefts]
        elif op in _LINEAR:
            base, offsets = self._binary(op, a.dtype, *bases), [_LINEAR[op](*x) for x in pairs]
        elif op is Op.MULTIPLY and factor is not None:
            base, offsets = self._binary(op, a.dtype, *bases), [(x + y) * factor for x, y in pairs]
        else:
            return None
        return base._replace(offsets=tuple(map(signed, offsets)) if any(offsets) else ())

    def _binary(self, op: Op, dtype: DType, a: Held, b: Held) -> Held:
        f, kind = self._f, a.dtype.kind
        name = _BINARY[op][{"f": 0, "i": 1}.get(kind, 2)]
        if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
            b = f.binary("and", b, constant(8 * dtype.itemsize - 1, dtype))
        elif op in (Op.DIVIDE, Op.REMAINDER) and kind != "f":
            traps = f.binary("icmp eq", b, constant(0, dtype), BOOL)
            if kind == "i":
                least = f.binary("icmp eq", a, constant(1 << 8 * dtype.itemsize - 1, dtype), BOOL)
                wraps = f.binary("and", least, f.binary("icmp eq", b, constant(-1, dtype), BOOL))
                traps = f.binary("or", traps, wraps)
            is_known, b = (
                b.is_uniform and b.known is not None,
                f.select(traps, constant(1, dtype), b),
            )
            if dtype == UINT32 and not (is_known or (a.is_uniform and b.is_uniform)):
                return self._divide_lanes(op, a, b)
        elif kind == dtype.kind == "f" and not self._is_strict:
            name += " contract"
        return f.binary(name, a, b, dtype)

    def _divide_lanes(self, op: Op, a: Held, b: Held) -> Held:
        """No instruction does that. With half added, no rounding of float64 crosses an integer."""
        f, (x, y) = self._f, (self.cast(own, FLOAT64) for own in (a, b))
        ratio = f.binary(
            "fmul",
            f.binary("fadd", x, constant(0.5, FLOAT64)),
            f.binary("fdiv", constant(1, FLOAT64), y),
        )
        quotient = self.cast(ratio, UINT32)
        return quotient if op is Op.DIVIDE else f.binary("sub", a, f.binary("mul", quotient, b))

    def cast(self, x: Held, dtype: DType) -> Held:
        f, source = self._f, x.dtype
        if source == dtype:
            return x
        if FLOAT16 in (source, dtype):
            (x,) = f.alike(x if source == FLOAT16 else self.cast(x, FLOAT32))
            half = f"<{f.width} x half>" if x.is_vector else "half"
            first, second = ("bitcast", "fpext") if source == FLOAT16 else ("fptrunc", "bitcast")
            result = FLOAT32 if source == FLOAT16 else FLOAT16
            text = f.let(f"{first} {f.typed(x)} to {half}")
            text = f.let(f"{second} {half} {text} to {f.type(result, x.is_vector)}")
            return self.cast(Held(text, result, x.is_vector), dtype)
        grows = dtype.itemsize > source.itemsize
        if source.kind == "f" != dtype.kind:
            whole = dtype if dtype.itemsize >= 4 else INT32
            x = f.convert("fptosi" if whole.kind == "i" else "fptoui", x, whole)
            return self.cast(x._replace(text=f.let(f"freeze {f.typed(x)}")), dtype)
        if source.kind == "f":
            return f.convert("fpext" if grows else "fptrunc", x, dtype)
        sign = "s" if source.kind == "i" else "u"
        if dtype.kind == "f":
            return f.convert(f"{sign}itofp", x, dtype)
        if _are_alike(source, dtype):
            return x._replace(dtype=dtype)
        return f.convert({"s": "sext", "u": "zext"}[sign] if grows else "trunc", x, dtype)

    def dot(self, left: Bytes, *operands: Held) -> Held:
        """Of four bytes in each lane."""
        f, own = self._f, self._processor
        a, b, total = map(f.vector, operands)
        if own.is_arm and "dotprod" in own.flags and left is not Bytes.UNSIGNED:
            return self._arm_dot(a, b, total)
        if own.is_arm or f.width != own.lanes:
            return reduce(self._add, (self._field(left, a, b, i) for i in range(4)), total)
        bits, type_ = 32 * f.width, f.type(INT32, True)
        if own.unsigned_dots and left is not Bytes.SIGNED:
            name = f"x86.avx512.vpdpbusd.{bits}"
            return total._replace(text=f.call(type_, name, *map(f.argument, (total, a, b))))
        halves, bytes_ = f"<{2 * f.width} x i16>", f"<{4 * f.width} x i8>"
        spelling = "x86.avx512.pmadd{}.{}.512" if bits == 512 else "x86.avx2.pmadd.{}{}"

        def pairs(x: str, y: str) -> Held:
            text = f.call(type_, spelling.format("w", "d"), (halves, x), (halves, y))
            return total._replace(text=text)

        if left is Bytes.SMALL:  # then no sum of two products saturates
            name = spelling.format("ubs", "w") if bits == 512 else spelling.format("ub.", "sw")
            both = ((bytes_, f.let(f"bitcast {f.typed(x)} to {bytes_}")) for x in (a, b))
            return self._add(total, pairs(f.call(halves, name, *both), "splat (i16 1)"))

        def widened(x: Held, shift: str) -> list[str]:
            odd = f.let(f"bitcast {f.typed(x)} to {halves}")
            even = f.let(f"shl {halves} {odd}, splat (i16 8)")
            return [f.let(f"{shift} {halves} {y}, splat (i16 8)") for y in (even, odd)]

        lefts = widened(a, "lshr" if left is Bytes.UNSIGNED else "ashr")
        return reduce(self._add, map(pairs, lefts, widened(b, "ashr")), total)

    def _add(self, a: Held, b: Held) -> Held:
        return self._f.binary("add", a, b)

    def _field(self, left: Bytes, a: Held, b: Held, number: int) -> Held:
        f, shifts = self._f, ("lshr" if left is Bytes.UNSIGNED else "ashr", "ashr")
        raised = (f.binary("shl", x, constant(8 * number, INT32)) for x in (a, b))
        x, y = (f.binary(*pair, constant(24, INT32)) for pair in zip(shifts, raised, strict=True))
        return f.binary("mul", x, y)

    def _arm_dot(self, a: Held, b: Held, total: Held) -> Held:
        """Its instruction takes half the lanes."""
        f, quad, bytes_, halves = self._f, "<4 x i32>", "<16 x i8>", []
        for start in (0, 4):
            own, *both = (f.shuffle(*f.argument(x), range(start, start + 4)) for x in (total, a, b))
            factors = ((bytes_, f.let(f"bitcast {quad} {x} to {bytes_}")) for x in both)
            halves.append(f.call(quad, "aarch64.neon.sdot.v4i32.v16i8", (quad, own), *factors))
        joined = f"shufflevector {quad} {halves[0]}, {quad} {halves[1]}, {listed('i32', range(8))}"
        return total._replace(text=f.let(joined))


def _are_alike(a: DType, b: DType) -> bool:
    """Whether LLVM has one type for both."""
    return a.kind in "iu" and b.kind in "iu" and a.itemsize == b.itemsize
