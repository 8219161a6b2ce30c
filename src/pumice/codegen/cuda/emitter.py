"""Walks a kernel and writes it as C++. What CUDA and HIP spell differently is in their preludes.

Its parameters are its buffers, its scalars, and the number of its first group. A float16 is held as
its bits. Only CUDA has matrices.
"""

import functools
import math
import re
from importlib import resources

import numpy as np

from pumice.codegen.writer import SIGNS, Writer
from pumice.core.dtypes import BOOL, FLOAT16, FLOAT32, UINT32, UINT64, DType
from pumice.core.features import Features, MatrixShape
from pumice.ir.kernel import Instruction, Kernel, Op, Signature
from pumice.ir.types import (
    Matrix,
    MatrixRole,
    Memory,
    ThreadScope,
    Type,
    VectorType,
    bytes_of,
    dtype_of,
)

ENTRY = "run"
MATRIX = MatrixShape(
    rows=16, columns=16, k_size=16, threads=32, byte_k_size=32, converts=True, in_quads=True
)
_SWIZZLE_BYTES = 1024  # a warpgroup's operands are swizzled by their addresses
_CALLS = {
    Op.FMA: "fused",
    Op.CLAMP: "clamp",
    Op.SQRT: "root",
    Op.EXP2: "power_of_two",
    Op.LOG2: "logarithm",
    Op.FLOOR: "whole",
    Op.MULTIPLY_HIGH: "multiply_high",
    Op.THREAD: "thread",
    Op.ANY: "any",
    Op.DOT: "dot",
}
_WRAPPING = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.SHIFT_LEFT)


def emit(kernel: Kernel, features: Features) -> bytes:
    matrices = _prelude("matrices.h") if kernel.signature.uses_matrices else ""
    matrices += _prelude("warpgroups.h") if kernel.uses_warpgroups else ""
    return (_prelude("cuda.h") + matrices + _CudaEmitter(kernel).function()).encode()


def emit_hip(kernel: Kernel, features: Features) -> bytes:
    return (_prelude("hip.h") + _CudaEmitter(kernel).function()).encode()


def indirect(kernel: Signature, code: bytes) -> bytes:
    """The same kernel, whose one parameter points at the others and at a count of groups."""
    head, parameters = _head(kernel), _parameters(kernel)
    names = [parameter.rpartition(" ")[2] for parameter in parameters]
    entry = [
        f"struct Given {{ {'; '.join(parameters)}; u32 groups; }};",
        f"{head}(const Given* __restrict__ given) {{",
        *(f"  __builtin_assume(__isGlobal(given->{x}));" for x in names[: len(kernel.buffers)]),
        f"  if (group() < given->groups) body({''.join(f'given->{x}, ' for x in names)}0);",
        "}\n",
    ]
    return code.replace(head.encode(), b"INLINE void body") + "\n".join(entry).encode()


def _head(kernel: Signature) -> str:
    return f"KERNEL({kernel.threads}) void {ENTRY}"


def _parameters(kernel: Signature) -> list[str]:
    buffers = (
        f"{'const ' * (i not in kernel.writes)}{_type(dtype)}* __restrict__ b{i}"
        for i, dtype in enumerate(kernel.buffers)
    )
    return [*buffers, *(f"{_type(dtype)} a{i}" for i, dtype in enumerate(kernel.scalars))]


@functools.cache
def _prelude(name: str) -> str:
    """With the files that it includes, so that the source stands alone."""
    text = resources.files(__package__).joinpath(name).read_text()
    return re.sub('#include "(.*)"\n', lambda found: _prelude(found[1]), text)


def _type(type_: Type) -> str:
    if isinstance(type_, Matrix):
        return f"Sums<{_type(type_.dtype)}>" if type_.role is MatrixRole.SUM else "Words"
    if isinstance(type_, VectorType):
        return f"Lanes<{_type(type_.dtype)}, {type_.width}>"
    dtype = dtype_of(type_)
    return "bool" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


def _constant(value: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype.kind == "f" and dtype != FLOAT16 and math.isfinite(value):
        return f"{value!r}{'f' * (dtype == FLOAT32)}"
    bits = int(np.array(value, dtype).view(unsigned := np.dtype(f"u{dtype.itemsize}")))
    if dtype.kind == "f":
        return f"bits<{_type(dtype)}>({_type(unsigned)}({bits}ull))"
    return f"{_type(dtype)}({bits}ull)" if value < 0 or value >= 2**31 else str(value)


def _alignment(array: Instruction) -> int:
    assert isinstance(array.type, Memory)
    return bytes_of(array.type.element)


class _CudaEmitter(Writer):
    FOREVER = "for (;;)"

    def function(self) -> str:
        kernel = self.kernel
        # In this order no shared array needs padding, which `Kernel.shared_bytes` does not count.
        shared = sorted((x for x in kernel.body if x.op is Op.SHARED), key=_alignment, reverse=True)
        self.block([*shared, *(x for x in kernel.body if x.op is not Op.SHARED)])
        parameters = [*_parameters(kernel.signature), "u32 first"]
        head = f"{_head(kernel.signature)}({', '.join(parameters)})"
        return "\n".join(["", head + " {", *self.lines, "}", ""])

    def count(self, loop: Instruction) -> None:
        (start, stop, step), i = map(self.name, loop.operands), self.new_name()
        self.lanes[loop] = [i]
        if loop.attribute is not None:
            self.line("#pragma unroll" if loop.attribute else "#pragma unroll 1")
        with self.braces(f"for ({_type(loop.result)} {i} = {start}; {i} < {stop}; {i} += {step})"):
            self.block(loop.blocks[0])

    def _whole(self, value: Instruction) -> str:
        if isinstance(value.result, VectorType):
            return f"{_type(value.result)}{{{{{', '.join(self.lanes[value])}}}}}"
        return self.name(value)

    def _element(self, memory: Instruction, index: Instruction, type_: Type) -> str:
        base = self.name(memory)
        if memory.op is Op.BUFFER and _type(type_) != _type(memory.result):
            is_read = memory.attribute not in self.kernel.signature.writes
            base = f"(({'const ' * is_read}{_type(type_)}*){base})"
        return f"{base}[{self.name(index)}]"

    def instruction(self, instruction: Instruction) -> list[str]:
        name, operands = self.new_name(), instruction.operands
        match instruction.op:
            case Op.BUFFER | Op.ARGUMENT as op:
                return [f"{'b' if op is Op.BUFFER else 'a'}{instruction.attribute}"]
            case Op.SHARED | Op.LOCAL as op:
                memory = instruction.result
                assert isinstance(memory, Memory)
                where = "SHARED " * (op is Op.SHARED)
                if where and self.kernel.uses_warpgroups:
                    where = f"alignas({_SWIZZLE_BYTES}) {where}"
                self.line(f"{where}{_type(memory.element)} {name}[{memory.length}];")
                return [name]
            case Op.STORE:
                place = self._element(operands[0], operands[1], operands[2].result)
                self.line(f"{place} = {self._whole(operands[2])};")
                return []
            case Op.BARRIER:
                self.line(
                    f"{'subgroup_' * (instruction.attribute is ThreadScope.SUBGROUP)}barrier();"
                )
                return []
            case Op.MATRIX_STORE:
                self.line("store_matrix({} + {}, {}, {});".format(*map(self.name, operands)))
                return []
            case _ if instruction.type is None:
                self.line(self._in_background(instruction) + ";")
                return []
        type_ = instruction.result
        self.line(f"const {_type(type_)} {name} = {self._expression(instruction)};")
        if isinstance(type_, VectorType):
            return [f"{name}.at[{i}]" for i in range(type_.width)]
        return [name]

    def _in_background(self, instruction: Instruction) -> str:
        operands, how = [*map(self._whole, instruction.operands)], instruction.attribute
        if instruction.op is Op.COPY:
            shared, index, buffer, source, *masking = operands
            places = f"{shared} + {index}", f"(Words*){buffer} + {source}"
            return f"copy({', '.join([*places, *masking])})"
        if instruction.op is Op.WARPGROUP_PRODUCT:
            sums, shared, left, right = operands
            is_held = instruction.operands[2].op is Op.LOCAL
            left = f"Held{{{left}}}" if is_held else f"{shared} + {left}"
            name = "warpgroup_product_{}<{}, {}, {:d}, {}, {:d}>".format(*how)
            return f"{name}({sums}, {left}, {shared} + {right})"
        return f"{instruction.op.name.lower()}<{how}>({', '.join(operands)})"

    def _expression(self, instruction: Instruction) -> str:
        type_, name = instruction.result, _type(instruction.result)
        if isinstance(type_, Matrix) and instruction.op is not Op.LOAD:
            return self._matrix(instruction, type_)
        match instruction.op, instruction.operands:
            case Op.GROUP, _:
                return "first + group()"
            case Op.CONSTANT, _:
                return _constant(instruction.attribute, dtype_of(type_))
            case Op.LOAD, [memory, index]:
                return self._element(memory, index, type_)
            case Op.LOAD, [memory, index, mask, *fill]:
                other = self._whole(*fill) if fill else f"{name}{{}}"
                return f"{self.name(mask)} ? {self._element(memory, index, type_)} : {other}"
            case Op.ATOMIC, [memory, index, *values]:
                # CUDA has only unsigned forms of 64 bits, apart from the least and the greatest.
                is_signed = instruction.attribute in ("minimum", "maximum")
                own = name if is_signed or name != "i64" else "u64"
                listed = ", ".join(f"{own}({self.name(value)})" for value in values)
                place = f"({own}*)&{self._element(memory, index, type_)}"
                return f"atomic_{instruction.attribute}({place}, {listed})"
            case Op.EXTRACT, [matrix]:
                return f"{self.name(matrix)}.at[{instruction.attribute}]"
            case Op.BITCAST, [source]:
                return f"bits<{name}>({self._whole(source)})"
            case Op.CAST, [source]:
                return _cast(self.name(source), dtype_of(source.result), dtype_of(type_))
            case Op.SHUFFLE | Op.SHUFFLE_XOR as op, [x, lane]:
                return (
                    f"bits<{name}>({op.name.lower()}(bits<u32>({self.name(x)}), {self.name(lane)}))"
                )
        operands = [*map(self.name, instruction.operands)]
        return self._arithmetic(instruction.op, dtype_of(type_), operands)

    def _matrix(self, instruction: Instruction, type_: Matrix) -> str:
        operands = [*map(self.name, instruction.operands)]
        match instruction.op:
            case Op.CONSTANT:
                return (
                    f"filled<{_type(type_.dtype)}>({_constant(instruction.attribute, type_.dtype)})"
                )
            case Op.PACK:
                return f"{{{{{', '.join(operands)}}}}}"
            case Op.CAST:
                return f"as_left_{type_.dtype}({operands[0]})"
            case Op.MATRIX_LOAD:
                how = f"{type_.role is MatrixRole.LEFT}, {bool(instruction.attribute)}".lower()
                return "load_matrix<{}>({} + {}, {})".format(how, *operands)
            case Op.MATRIX_PRODUCT:
                return f"product_{dtype_of(instruction.operands[0].result)}({', '.join(operands)})"
        return f"add({', '.join(operands)})"

    def _arithmetic(self, op: Op, dtype: DType, operands: list[str]) -> str:
        wide = _type(UINT64 if dtype.itemsize == 8 else UINT32)  # signed overflow is undefined
        is_strict = dtype.kind == "f" and self.kernel.is_strict
        match op, operands:
            case _ if op in _CALLS:
                return f"{_CALLS[op]}({', '.join(operands)})"
            case Op.SELECT, [condition, yes, no]:
                return f"{condition} ? {yes} : {no}"
            case Op.NOT, [x]:
                return f"!{x}" if dtype == BOOL else f"~{x}"
            case Op.NEGATE, [x]:
                return f"-{x}" if dtype.kind == "f" else f"-{wide}({x})"
            case Op.DIVIDE, [a, b] if dtype.kind == "f":
                return f"divide({a}, {b})"
            case Op.ADD | Op.SUBTRACT, [a, b] if is_strict:
                return f"add({a}, {'-' * (op is Op.SUBTRACT)}{b})"
            case Op.MULTIPLY, [a, b] if is_strict:
                return f"multiply({a}, {b})"
            case _, [a, b] if op in _WRAPPING and dtype.kind != "f" and _type(dtype) != wide:
                return f"{wide}({a}) {SIGNS[op]} {wide}({b})"
        return f" {SIGNS[op]} ".join(operands)


def _cast(text: str, source: DType, dtype: DType) -> str:
    if source == FLOAT16:
        text = f"from_half({text})"
    if dtype == FLOAT16:
        return f"to_half(f32({text}))"
    is_small = source.kind == "f" and dtype.kind != "f" and dtype.itemsize < 4
    return f"{_type(dtype)}({f'i32({text})' if is_small else text})"
