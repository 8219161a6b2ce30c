"""Walks a kernel and writes its declarations, control flow and memory accesses.

Binding 0 is the arguments, and the buffers follow. All are read-write, since wgpu takes one buffer
twice only then. A binding has one type, so it is declared in the unit that its accesses allow.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from pumice.codegen.wgsl import numbers
from pumice.codegen.wgsl.numbers import ZERO, type_name
from pumice.codegen.writer import Writer
from pumice.core.dtypes import BOOL, INT32, UINT32, DType
from pumice.core.features import Features
from pumice.ir.kernel import Instruction, Kernel, Op, Routine, Signature, walk
from pumice.ir.types import Memory, Type, VectorType, bytes_of, dtype_of, width_of

_ROUNDED = (Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE)
_ATOMICS = {
    "add": "atomicAdd",
    "minimum": "atomicMin",
    "maximum": "atomicMax",
    "and": "atomicAnd",
    "or": "atomicOr",
    "xor": "atomicXor",
    "exchange": "atomicExchange",
}


def arguments(
    kernel: Signature, scalars: Sequence[float], first_group: int
) -> tuple[str, list[float]]:
    """The words of binding 0, after their types as `struct` spells them."""
    padding = -(2 + len(scalars)) % 4
    return f"II{kernel.scalar_format}{'I' * padding}", [0, first_group, *scalars, *[0] * padding]


class _Unit(NamedTuple):
    """The element that a memory is declared with."""

    dtype: DType
    width: int
    is_atomic: bool = False

    def __str__(self) -> str:
        name = type_name(self.dtype)
        if self.width > 4:
            return f"array<{name}, {self.width}>"
        return (
            f"atomic<{name}>"
            if self.is_atomic
            else f"vec{self.width}<{name}>"
            if self.width > 1
            else name
        )


def _moved(access: Instruction) -> Type:
    return access.operands[2].result if access.op is Op.STORE else access.result


def _unit(memory: Instruction, accesses: Sequence[Instruction]) -> _Unit:
    assert isinstance(memory.type, Memory)
    dtype, atomics = dtype_of(memory.type), [x for x in accesses if x.op is Op.ATOMIC]
    if atomics:
        return _Unit(dtype_of(atomics[0].result), 1, is_atomic=True)
    if memory.op is Op.SHARED and dtype == BOOL:  # NVIDIA's overlap, under wgpu
        return _Unit(UINT32, 1)
    if memory.op is not Op.BUFFER or dtype.itemsize == 8:
        return _Unit(dtype, width_of(memory.type.element))
    stores = [bytes_of(_moved(x)) for x in accesses if x.op is Op.STORE]
    # A store to one lane may write the whole vector, and one to part of a word must be atomic.
    size = min(stores) if stores else max((bytes_of(x.result) for x in accesses), default=4)
    return _Unit(UINT32, max(size // 4, 1), is_atomic=bool(stores) and size < 4)


def _without_sign(x: Instruction) -> Instruction:
    while x.op is Op.NEGATE:
        x = x.operands[0]
    return x


def _unsafe_operands(instruction: Instruction) -> list[int]:
    """Those that a driver must not recognise, since it may take floats for real numbers."""
    operands = instruction.operands
    if instruction.op is Op.SELECT:  # or it would become a minimum, which drops NaN
        return [i for i in (1, 2) if operands[i] in operands[0].operands][-1:]
    plain = {_without_sign(x) for x in operands}
    if len(plain) == 1 < len(operands):  # or x - x, and x + -x, would be 0
        return [-1]
    is_sum = instruction.op in (Op.ADD, Op.SUBTRACT)  # or fma(x, 1, c) - c would be x
    return [i for i, x in enumerate(operands) if is_sum and x.op is Op.FMA]


def emit(kernel: Kernel, features: Features) -> bytes:
    """The WGSL of a verified kernel. Its entry point is `main`."""
    return _WgslEmitter(kernel, features).module().encode()


class _WgslEmitter(Writer):
    FOREVER = "loop"

    def __init__(self, kernel: Kernel, features: Features) -> None:
        super().__init__(kernel)
        self._features, self._globals = features, list[str]()
        instructions = list(walk(kernel.body))
        self._accesses: dict[Instruction, list[Instruction]] = {}
        for x in instructions:
            if x.op in (Op.LOAD, Op.STORE, Op.ATOMIC):
                self._accesses.setdefault(x.operands[0], []).append(x)
        self._units: dict[Instruction, _Unit] = {}
        self._counters: dict[Instruction, int] = {}
        """Those of the loops that are being spelled out."""
        self._words: dict[tuple[str, ...], list[str]] = {}
        """The words that lanes were taken from, and so need not be packed into again."""
        self._apart = {
            memory
            for memory, accesses in self._accesses.items()
            if memory.op is Op.LOCAL and all(x.operands[1].op is Op.CONSTANT for x in accesses)
        }
        """These become variables. NVIDIA's driver takes minutes over long code with an array."""

    def module(self) -> str:
        kernel = self.kernel
        self.line(f"let {ZERO} = given.{ZERO};")
        self.block(kernel.body)
        body = "\n".join(self.lines)
        called = {x.attribute: None for x in walk(kernel.body) if x.op is Op.CALL}
        routines = "\n".join(_routine(routine, self._features) for routine in called)
        fields = "".join(f" a{i}: {type_name(dtype)}," for i, dtype in enumerate(kernel.scalars))
        inputs = {"workgroup_id": "vec3<u32>", "num_workgroups": "vec3<u32>"}
        if kernel.signature.uses_subgroups:
            inputs |= dict.fromkeys(
                ("subgroup_id", "subgroup_size", "subgroup_invocation_id"), "u32"
            )
        else:
            inputs["local_invocation_index"] = "u32"
        listed = ", ".join(f"@builtin({name}) {name}: {type_}" for name, type_ in inputs.items())
        parts = [
            f"struct Given {{ {ZERO}: u32, first_group: u32,{fields} }}",
            "@group(0) @binding(0) var<uniform> given: Given;",
            *self._globals,
            *(text for name, text in numbers.HELPERS.items() if f"{name}(" in body + routines),
            *routines.splitlines(),
            f"@compute @workgroup_size({kernel.threads})",
            f"fn main({listed}) {{\n{body}\n}}\n",
        ]
        return "\n".join(parts)

    def _let(self, text: str) -> str:
        self.line(f"let {(name := self.new_name())} = {text};")
        return name

    def count(self, loop: Instruction) -> None:
        dtype, (body,) = dtype_of(loop.result), loop.blocks
        fixed = [bound.attribute for bound in loop.operands if bound.op is Op.CONSTANT]
        if loop.attribute and len(fixed) == 3:  # WGSL has no hint to unroll
            for number in range(*fixed):
                with self.braces(""):
                    self._counters[loop] = number
                    self.lanes[loop] = [self._let(numbers.constant(number, dtype))]
                    self.block(body)
            return
        (start, stop, step), counter = map(self.name, loop.operands), self.new_name()
        with self.braces(f"for (var {counter} = {start}; {counter} < {stop}; {counter} += {step})"):
            self.lanes[loop] = [self._let(counter)]
            self.block(body)

    def branch(self, branch: Instruction) -> None:
        """Of a `switch` in a loop that is spelled out, only the case that runs is written."""
        (test,) = branch.operands
        counter, case = test.operands if test.op is Op.EQUAL else (test, test)
        if counter in self._counters and case.op is Op.CONSTANT:
            self.block(branch.blocks[self._counters[counter] != case.attribute])
        else:
            super().branch(branch)

    def instruction(self, instruction: Instruction) -> list[str]:
        match instruction.op:
            case Op.BUFFER | Op.SHARED | Op.LOCAL:
                return [self._declare(instruction)]
            case Op.LOAD:
                return self._load(instruction)
            case Op.STORE:
                self._store(*instruction.operands)
                return []
            case Op.ATOMIC:
                return [self._atomic(instruction)]
            case Op.CALL:
                given = ", ".join(map(self.name, instruction.operands))
                whole, width = (
                    self._let(f"{instruction.attribute}({given})"),
                    width_of(instruction.result),
                )
                return [whole] if width == 1 else [self._let(f"{whole}[{i}]") for i in range(width)]
            case Op.BARRIER:
                self.line("workgroupBarrier();")
                return []
            case Op.BITCAST if isinstance(instruction.result, VectorType):
                return self._from_words(self._to_words(*instruction.operands), instruction.result)
        return [self._let(self._expression(instruction, [*map(self.name, instruction.operands)]))]

    def _expression(self, instruction: Instruction, operands: list[str]) -> str:
        dtype = dtype_of(instruction.result)
        source = dtype_of(instruction.operands[-1].result) if operands else dtype
        match instruction.op:
            case Op.CONSTANT:
                return numbers.constant(instruction.attribute, dtype)
            case Op.ARGUMENT:
                return f"given.a{instruction.attribute}"
            case Op.THREAD:  # with its range, a driver can drop wgpu's checks of many indices
                within = "(subgroup_id * subgroup_size + subgroup_invocation_id)"
                name = within if self.kernel.signature.uses_subgroups else "local_invocation_index"
                return f"{name} & {(1 << (self.kernel.threads - 1).bit_length()) - 1}u"
            case Op.GROUP:
                return "given.first_group + workgroup_id.y * num_workgroups.x + workgroup_id.x"
            case Op.SHUFFLE:  # the device's own subgroup may be several of ours
                first = f"(subgroup_invocation_id & ~{self._features.subgroup_size - 1}u)"
                return f"subgroupShuffle({operands[0]}, {first} | {operands[1]})"
            case Op.SHUFFLE_XOR:
                return f"subgroupShuffleXor({operands[0]}, {operands[1]})"
            case Op.CAST:
                return numbers.cast(operands[0], source, dtype)
            case Op.BITCAST:
                return numbers.bitcast(operands[0], source, dtype)
        if self.kernel.is_strict and source.kind == "f":
            for i in _unsafe_operands(instruction):
                operands[i] = numbers.opaque(operands[i], source)
        text = numbers.compute(instruction.op, source, operands)
        is_guarded = self.kernel.is_strict and dtype.kind == "f" and instruction.op in _ROUNDED
        return numbers.opaque(text, dtype) if is_guarded else text

    # Memory

    def _declare(self, memory: Instruction) -> str:
        assert isinstance(memory.type, Memory)
        unit = self._units[memory] = _unit(memory, self._accesses.get(memory, ()))
        name = self.new_name()
        if memory.op is Op.BUFFER:
            where = f"@group(0) @binding({memory.attribute + 1}) var<storage, read_write>"
            self._globals.append(f"{where} {name}: array<{unit}>;")
        elif memory.op is Op.SHARED:
            self._globals.append(f"var<workgroup> {name}: array<{unit}, {memory.type.length}>;")
        elif memory in self._apart:
            for i in range(memory.type.length or 0):
                self.line(f"var {name}_{i}: {unit};")
        else:
            self.line(f"var {name}: array<{unit}, {memory.type.length}>;")
        return name

    def _place(self, memory: Instruction, index: str) -> str:
        return self.name(memory) + (f"_{index}" if memory in self._apart else f"[{index}]")

    def _get(self, memory: Instruction, index: str) -> list[str]:
        unit, place = self._units[memory], self._place(memory, index)
        whole = self._let(f"atomicLoad(&{place})" if unit.is_atomic else place)
        return [whole] if unit.width == 1 else [f"{whole}[{i}]" for i in range(unit.width)]

    def _set(self, memory: Instruction, index: str, lanes: Sequence[str]) -> None:
        unit, place = self._units[memory], self._place(memory, index)
        value = lanes[0] if unit.width == 1 else f"{unit}({', '.join(lanes)})"
        self.line(f"atomicStore(&{place}, {value});" if unit.is_atomic else f"{place} = {value};")

    def _load(self, load: Instruction) -> list[str]:
        """Its bits are taken apart after the branch of a mask, so that this waits for nothing."""
        memory, index, *mask = load.operands
        held, dtype, size = self._units[memory].dtype, dtype_of(load.result), bytes_of(load.result)
        if mask:
            count = -(-size // held.itemsize) if memory.op is Op.BUFFER else width_of(load.result)
            parts = [self.new_name() for _ in range(count)]
            # Without a first value, wgpu does not clear it again in each step of a loop.
            fills = self._to_words(mask[1]) if mask[1:] else [f"{type_name(held)}()"] * count
            for name, fill in zip(parts, fills, strict=True):
                self.line(f"var {name} = {fill};")
            with self.braces(f"if ({self.name(mask[0])})"):
                read = self._read(memory, self._index(memory, index), size)
                for name, part in zip(parts, read, strict=True):
                    self.line(f"{name} = {part};")
        else:
            parts = self._read(memory, self._index(memory, index), size)
        if memory.op is not Op.BUFFER:
            return [self._let(f"bool({part})" if dtype == BOOL else part) for part in parts]
        if dtype.itemsize >= 4:
            return [self._let(numbers.bitcast(part, held, dtype)) for part in parts]
        return self._from_words(parts, load.result)

    def _from_words(self, words: Sequence[str], type_: Type) -> list[str]:
        words = [*map(self._let, words)]
        lanes = [*map(self._let, numbers.from_words(words, dtype_of(type_), width_of(type_)))]
        if bytes_of(type_) >= 4:
            self._words[tuple(lanes)] = words
        return lanes

    def _to_words(self, value: Instruction) -> list[str]:
        lanes = self.lanes[value]
        return self._words.get(tuple(lanes)) or numbers.to_words(lanes, dtype_of(value.result))

    def _index(self, memory: Instruction, index: Instruction) -> str:
        if memory in self._apart:  # an index past the end stands where it is never reached
            assert isinstance(memory.type, Memory) and memory.type.length
            return str(index.attribute % memory.type.length)
        name = self.name(index)
        return name if dtype_of(index.result) in (UINT32, INT32) else f"u32({name})"

    def _read(self, memory: Instruction, index: str, size: int) -> list[str]:
        """`size` bytes, in the dtype that `memory` is declared with."""
        unit = self._units[memory]
        if memory.op is not Op.BUFFER:
            return self._get(memory, index)
        if size >= (whole := unit.dtype.itemsize * unit.width):
            count = size // whole
            return [x for i in range(count) for x in self._get(memory, _scaled(index, count, i))]
        if size >= 4:
            vector = f"{self.name(memory)}[{index} / {whole // size}u]"
            first = f"{index} % {whole // size}u * {size // 4}u"
            return [f"{vector}[{first} + {i}u]" for i in range(size // 4)]
        (word,) = self._read(memory, f"({index} / {4 // size}u)", 4)
        return [f"{word} >> ({index} % {4 // size}u * {8 * size}u)"]

    def _store(self, memory: Instruction, position: Instruction, value: Instruction) -> None:
        unit, index, parts = self._units[memory], self._index(memory, position), self.lanes[value]
        dtype, size = dtype_of(value.result), bytes_of(value.result)
        if memory.op is Op.BUFFER and dtype.itemsize < 4:
            parts = self._to_words(value)
        elif memory.op is Op.BUFFER:
            parts = [numbers.bitcast(part, dtype, unit.dtype) for part in parts]
        elif dtype == BOOL:
            parts = [f"{unit}({part})" for part in parts]
        if memory.op is Op.BUFFER and size < 4:
            word = f"&{self.name(memory)}[{index} / {4 // size}u]"
            shift = self._let(f"{index} % {4 // size}u * {8 * size}u")
            self.line(f"atomicAnd({word}, ~({256**size - 1}u << {shift}));")
            self.line(f"atomicOr({word}, ({parts[0]}) << {shift});")
            return
        for i in range(count := len(parts) // unit.width):
            self._set(memory, _scaled(index, count, i), parts[i * unit.width :][: unit.width])

    def _atomic(self, atomic: Instruction) -> str:
        memory, index, *operands = atomic.operands
        place, values = (
            f"&{self.name(memory)}[{self._index(memory, index)}]",
            [*map(self.name, operands)],
        )
        if atomic.attribute != "compare":
            return self._let(f"{_ATOMICS[atomic.attribute]}({place}, {values[0]})")
        self.line(f"var {(old := self.new_name())} = {values[1]};")
        with self.braces("loop"):  # it may fail though the two are equal
            outcome = self._let(f"atomicCompareExchangeWeak({place}, {values[1]}, {values[0]})")
            self.line(f"{old} = {outcome}.old_value;")
            self.line(f"if ({outcome}.exchanged || {old} != {values[1]}) {{ break; }}")
        return self._let(old)


@functools.cache
def _routine(routine: Routine, features: Features) -> str:
    emitter = _WgslEmitter(Kernel(routine.name, 1, (), (), routine.body, is_strict=False), features)
    given = [x for x in routine.body if x.op is Op.ARGUMENT]
    emitter.lanes = {x: [f"a{x.attribute}"] for x in given}
    emitter.block([x for x in routine.body if x.op is not Op.ARGUMENT])
    type_ = _Unit(dtype_of(routine.result.result), width_of(routine.result.result))
    emitter.line(f"return {type_}({', '.join(emitter.lanes[routine.result])});")
    listed = ", ".join(f"a{x.attribute}: u32" for x in given)
    return "\n".join([f"fn {routine}({listed}) -> {type_} {{", *emitter.lines, "}"])


def _scaled(index: str, count: int, part: int) -> str:
    return index if count == 1 else f"{index} * {count}u + {part}u"
