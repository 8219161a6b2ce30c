"""Writes a kernel for all lanes at once. Where threads part ways, a mask tells which run.

The entry is `run(frame, operands, first, stop, scratch)`, for the workgroups from `first` up to
`stop`. Each of its buffers and then its scalars is a pair of int64 in `operands`: a place in
`frame`, and a number to add to what lies there. Shared arrays lie in the thread's `scratch`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import cast

from pumice.codegen.llvm.accesses import Accesses, Address
from pumice.codegen.llvm.arithmetic import Arithmetic
from pumice.codegen.llvm.divergence import divergent
from pumice.codegen.llvm.function import Function, Held, constant, scalar_type
from pumice.core.dtypes import BOOL, INT32, INT64, UINT8, UINT32, DType
from pumice.core.errors import UnsupportedError
from pumice.core.features import Features, Processor
from pumice.ir.kernel import Block, Instruction, Kernel, Op, walk
from pumice.ir.types import Memory, bytes_of, dtype_of, width_of

ENTRY = "run"
STOP = 1
"""The place in the frame that another thread sets, to end a long loop."""
_WIDEST = 32  # threads that are one vector, whatever the processor's own width
_VARIABLE, _MOST_ON_STACK, _STACK = 256, 4096, 32768  # bytes: of a vector, an array, and all arrays
_MOST_UNPOLLED = 1 << 16  # turns of a loop, with those inside it
_WIDENED = {Op.ADD: "add", Op.SUBTRACT: "sub", Op.MULTIPLY: "mul"}
_KEPT = (Op.DIVIDE, Op.REMAINDER, Op.SELECT)
"""LLVM's analysis of loops would compute these again, deep inside them."""
_ROLLED = ", !llvm.loop !0"
_METADATA = ["!0 = distinct !{!0, !1}", '!1 = !{!"llvm.loop.unroll.disable"}']


def emit(kernel: Kernel, features: Features) -> str:
    """Only a workgroup of one vector may have shared arrays, barriers or shuffles."""
    return _Emitter(kernel, features).module()


class _Emitter:
    def __init__(self, kernel: Kernel, features: Features) -> None:
        processor, threads = cast(Processor, features.processor), kernel.threads
        self._kernel, self._room, self._taken = kernel, features.shared_bytes, 0
        self._f = Function(
            1 << (threads - 1).bit_length() if threads <= _WIDEST else processor.lanes
        )
        self._arithmetic = Arithmetic(self._f, processor, is_strict=kernel.is_strict)
        self._accesses = Accesses(self._f, has_masks=processor.has_masks)
        self._divergent = divergent(kernel)
        self._values: dict[Instruction, list[Held]] = {}
        """One for each element of a vector type."""
        self._pointers: dict[Instruction, str] = {}
        self._wides: dict[Instruction, str] = {}
        self._in_scratch: dict[str, int] = {}
        self._stack = _STACK
        self._mask: Held | None = None
        self._loops: list[tuple[str, str | None]] = []
        """Each one's end and, if threads leave it at different times, the variable of its mask."""

    def module(self) -> str:
        f, threads = self._f, self._kernel.threads
        with f.counting("%first", "%stop", "1", _ROLLED) as self._group:
            is_long = threads > f.width
            with (
                f.counting("0", str(threads), str(f.width), _ROLLED)
                if is_long
                else nullcontext("0") as first
            ):
                start = f.let(f"trunc i64 {first} to i32") if is_long else first
                self._thread = Held(start, UINT32, offsets=tuple(range(f.width)) * (threads > 1))
                if threads % f.width:
                    self._mask = f.binary("icmp ult", self._thread, constant(threads, UINT32), BOOL)
                self._block(self._kernel.body)
        return "\n".join([*self._functions(), *f.declarations, *_METADATA, ""])

    def _functions(self) -> Iterator[str]:
        """The body is a function of its own, so that its arrays can promise to overlap nothing."""
        kernel, entry = self._kernel, Function(1)

        def operand(number: int) -> str:
            places = (
                entry.let(f"getelementptr i64, ptr %operands, i64 {2 * number + i}") for i in (0, 1)
            )
            place, more = (entry.let(f"load i64, ptr {x}") for x in places)
            given = entry.let(
                f"load i64, ptr {entry.let(f'getelementptr i64, ptr %frame, i64 {place}')}"
            )
            return entry.let(f"add i64 {given}, {more}")

        passed = {"i64 %first": "i64 %first", "i64 %stop": "i64 %stop"}
        passed["ptr %halt"] = "ptr " + entry.let(f"getelementptr i64, ptr %frame, i64 {STOP}")
        for i in range(len(kernel.buffers)):
            passed[f"ptr %b{i}"] = "ptr " + entry.let(f"inttoptr i64 {operand(i)} to ptr")
        for i, dtype in enumerate(kernel.scalars):
            word, own = (
                entry.let(f"trunc i64 {operand(len(kernel.buffers) + i)} to i32"),
                scalar_type(dtype),
            )
            passed[f"{own} %a{i}"] = f"{own} " + entry.let(f"bitcast i32 {word} to {own}")
        for name, start in self._in_scratch.items():
            passed[f"ptr noalias {name}"] = "ptr " + entry.let(
                f"getelementptr i8, ptr %scratch, i64 {start}"
            )
        yield f"define internal void @body({', '.join(passed)}) nounwind noinline {{"
        yield from [*self._f.head, *self._f.lines, "ret void", "}"]
        parameters = "ptr %frame, ptr %operands, i64 %first, i64 %stop, ptr %scratch"
        yield f"define void @{ENTRY}({parameters}) nounwind {{"
        yield from [*entry.lines, f"call void @body({', '.join(passed.values())})", "ret void", "}"]

    def _one(self, instruction: Instruction) -> Held:
        return self._values[instruction][0]

    def _block(self, block: Block) -> None:
        wides, mask = dict(self._wides), self._mask
        for instruction in block:
            self._values[instruction] = self._instruction(instruction)
        self._wides, self._mask = wides, mask

    def _instruction(self, instruction: Instruction) -> list[Held]:
        f, op, operands = self._f, instruction.op, instruction.operands
        match op:
            case Op.BUFFER:
                self._pointers[instruction] = f"%b{instruction.attribute}"
            case Op.SHARED | Op.LOCAL:
                self._pointers[instruction] = self._allocate(instruction)
            case Op.LOAD:
                return self._load(instruction)
            case Op.STORE:
                self._store(*operands)
            case Op.PREFETCH:
                (at,) = self._addresses(operands[0], operands[1], dtype_of(operands[0].result), 1)
                self._accesses.prefetch(at)
            case Op.IF:
                self._branch(instruction)
            case Op.FOR if (
                instruction not in self._divergent and dtype_of(instruction.result).itemsize <= 4
            ):
                self._count(instruction)
            case Op.FOR | Op.LOOP:
                self._repeat(instruction)
            case Op.BREAK:
                self._go_on(f.negation(self._one(operands[0])))
            case Op.PACK:
                return [*map(self._one, operands)]
            case Op.EXTRACT:
                return [self._values[operands[0]][instruction.attribute]]
            case _ if op is not Op.BARRIER:  # the lanes are in step
                return [self._scalar(instruction, dtype_of(instruction.result))]
        return []

    def _scalar(self, instruction: Instruction, dtype: DType) -> Held:
        f, operands = self._f, instruction.operands
        match instruction.op:
            case Op.CONSTANT:
                return constant(instruction.attribute, dtype)
            case Op.ARGUMENT:
                return Held(f"%a{instruction.attribute}", dtype)
            case Op.THREAD:
                return self._thread
            case Op.GROUP:
                return Held(f.let(f"trunc i64 {self._group} to i32"), dtype)
            case Op.ATOMIC:
                (at,), values = (
                    self._addresses(operands[0], operands[1], dtype, 1),
                    map(self._one, operands[2:]),
                )
                return self._accesses.atomic(instruction.attribute, at, [*values], self._mask)
            case Op.DOT:
                return self._arithmetic.dot(instruction.attribute, *map(self._one, operands))
            case Op.SHUFFLE:
                x, lane = map(self._one, operands)
                if lane.offsets and lane.known is not None:
                    lanes = (lane.known + offset for offset in lane.offsets)
                    return Held(f.shuffle(*f.argument(f.vector(x)), lanes), dtype, True)
                return Held(f.let(f"extractelement {f.typed(f.vector(x))}, {f.typed(lane)}"), dtype)
            case Op.SHUFFLE_XOR:
                lanes = (lane ^ operands[1].attribute for lane in range(f.width))
                return Held(
                    f.shuffle(*f.argument(f.vector(self._one(operands[0]))), lanes), dtype, True
                )
        result = self._arithmetic.apply(instruction.op, dtype, [*map(self._one, operands)])
        is_position = dtype == UINT32 and result.is_uniform and result.known is None
        return f.opaque(result) if is_position and instruction.op in _KEPT else result

    # Memory

    def _allocate(self, array: Instruction) -> str:
        """A local array whose lanes differ has a vector for each element."""
        size = bytes_of(array.result) * (self._f.width if array in self._divergent else 1)
        if array.op is Op.LOCAL and (size <= _VARIABLE or size <= min(_MOST_ON_STACK, self._stack)):
            self._stack -= size * (size > _VARIABLE)
            memory, own = cast(Memory, array.result), _stored(dtype_of(array.result))
            count = (memory.length or 0) * width_of(memory.element)
            return self._f.variable(f"[{count} x {self._f.type(own, array in self._divergent)}]")
        self._in_scratch[name := self._f.name()] = self._taken
        self._taken += -(-size // 64) * 64
        if self._taken > self._room:
            raise UnsupportedError(f"the arrays of kernel {self._kernel.name} are too large")
        return name

    def _wide(self, index: Instruction) -> str:
        """Its scalar in 64 bits, in which LLVM can step a pointer. Only a user's sums may wrap."""
        if index not in self._wides:
            own, parts = self._one(index), map(self._one, index.operands)
            if (
                index.op in _WIDENED
                and not index.place
                and own.known is None
                and not any(x.is_vector for x in parts)
            ):
                a, b = map(self._wide, index.operands)
                text = f"{_WIDENED[index.op]} nsw i64 {a}, {b}"
            else:
                text = f"sext i32 {own.text} to i64"
            self._wides[index] = self._f.let(text)
        return self._wides[index]

    def _addresses(
        self, memory: Instruction, index: Instruction, dtype: DType, count: int
    ) -> Iterator[Address]:
        """Those of the `index`-th run of `count` elements."""
        f, own = self._f, self._one(index)
        if own.dtype.itemsize == 8:
            own = own._replace(dtype=INT64)
        elif own.is_vector:
            own = own._replace(dtype=INT32)
        else:
            own = own._replace(text=self._wide(index), dtype=INT64)
        lanes = f.width if memory in self._divergent else 1
        for number in range(count):
            at = own._replace(offsets=())
            if count * lanes > 1:
                at = f.binary("mul", at, constant(count * lanes, at.dtype))
                at = f.binary("add", at, constant(number * lanes, at.dtype))
            offsets = [x * count * lanes for x in own.offsets or [0] * f.width]
            offsets = [x + lane % lanes for lane, x in enumerate(offsets)]
            if any(offsets) and at.is_vector:
                at = f.binary("add", at, Held("0", at.dtype, offsets=tuple(offsets)))
            elif any(offsets):
                at = at._replace(offsets=tuple(offsets))
            address = Address(self._pointers[memory], at, _stored(dtype))
            if memory.op is Op.BUFFER and not number:
                self._accesses.look_ahead(address)
            yield address

    def _load(self, instruction: Instruction) -> list[Held]:
        memory, index, *masking = instruction.operands
        type_, f, found = instruction.result, self._f, []
        # What one lane may read, all may: a block runs only if some lane is in it.
        active = None if self._one(index).is_uniform else self._mask
        mask = f.both(active, self._one(masking[0]) if masking else None)
        for number, at in enumerate(
            self._addresses(memory, index, dtype_of(type_), width_of(type_))
        ):
            value = self._accesses.load(at, mask)
            if len(masking) > 1:
                value = f.select(self._one(masking[0]), value, self._values[masking[1]][number])
            found.append(f.convert("trunc", value, BOOL) if dtype_of(type_) == BOOL else value)
        return found

    def _store(self, memory: Instruction, index: Instruction, stored: Instruction) -> None:
        f, values = self._f, self._values[stored]
        addresses = self._addresses(memory, index, values[0].dtype, len(values))
        for at, value in zip(addresses, values, strict=True):
            value, mask = (
                f.convert("zext", value, UINT8) if value.dtype == BOOL else value,
                self._mask,
            )
            if (
                mask and memory.op is Op.LOCAL and self._one(index).is_uniform
            ):  # it may be a register
                value, mask = f.select(mask, value, self._accesses.load(at, None)), None
            self._accesses.store(at, value, mask)

    # Control flow

    def _branch(self, instruction: Instruction) -> None:
        f, outer, condition = self._f, self._mask, self._one(instruction.operands[0])
        for number, arm in enumerate(instruction.blocks):
            if not arm:
                continue
            own = f.negation(condition) if number else condition
            if not own.is_uniform:
                own = self._mask = cast(Held, f.both(outer, own))
            is_safe = not own.is_uniform and all(map(self._may_run_for_no_lane, walk(arm)))
            with nullcontext() if is_safe else f.only_if(f.across("or", own)):
                self._block(arm)
            self._mask = outer

    def _may_run_for_no_lane(self, instruction: Instruction) -> bool:
        """A store under an empty mask is very slow where its page is missing."""
        if instruction.op is Op.STORE:
            memory, index, _ = instruction.operands
            return memory.op is Op.LOCAL and index.op is Op.CONSTANT
        return not instruction.blocks and instruction.op is not Op.LOAD

    def _poll(self) -> None:
        f = self._f
        halt = f.let("load atomic i64, ptr %halt monotonic, align 8")
        with f.only_if(f.let(f"icmp ne i64 {halt}, 0")):
            f.lines.append("ret void")
            f.begin(f.name())

    @contextmanager
    def _inside(self, end: str, mask: str | None) -> Iterator[None]:
        self._loops.append((end, mask))
        yield
        self._loops.pop()

    def _count(self, loop: Instruction) -> None:
        """A loop that all lanes take together. One with no hint may be a user's, and long."""
        f, dtype, end = self._f, dtype_of(loop.result), self._f.name()
        start, stop, step = (self._arithmetic.cast(self._one(x), INT64).text for x in loop.operands)
        with (
            f.counting(start, stop, step, _ROLLED * (loop.attribute is False)) as counter,
            self._inside(end, None),
        ):
            if (loop.attribute is None or loop.place) and _turns(loop) > _MOST_UNPOLLED:
                self._poll()
            self._values[loop], self._wides[loop] = (
                [self._arithmetic.cast(Held(counter, INT64), dtype)],
                counter,
            )
            self._block(loop.blocks[0])
        f.enter(end)

    def _repeat(self, loop: Instruction) -> None:
        f, outer, differs = self._f, self._mask, loop in self._divergent
        top, end = f.name(), f.name()
        bounds = [f.vector(x) if differs else x for x in map(self._one, loop.operands)]
        mask = f.variable(f.type(BOOL, True)) if differs else None
        if mask:
            f.lines.append(f"store {f.typed(f.vector(outer or constant(True, BOOL)))}, ptr {mask}")
        if bounds:
            counter = f.variable(type_ := f.argument(bounds[0])[0])
            f.lines.append(f"store {f.typed(bounds[0])}, ptr {counter}")
        f.enter(top)
        self._poll()
        if mask:
            self._mask = Held(f.let(f"load {f.type(BOOL, True)}, ptr {mask}"), BOOL, True)
        with self._inside(end, mask):
            if bounds:
                self._values[loop] = [
                    own := bounds[0]._replace(text=f.let(f"load {type_}, ptr {counter}"))
                ]
                f.lines.append(f"store {f.typed(f.binary('add', own, bounds[2]))}, ptr {counter}")
                self._go_on(self._arithmetic.apply(Op.LESS, BOOL, [own, bounds[1]]))
            self._block(loop.blocks[0])
        f.lines.append(f"br label {top}")
        f.begin(end)
        self._mask = outer

    def _go_on(self, condition: Held) -> None:
        """The lanes for which it is false leave the innermost loop."""
        f, (end, mask) = self._f, self._loops[-1]
        if mask:
            condition = self._mask = f.vector(cast(Held, f.both(self._mask, condition)))
            f.lines.append(f"store {f.typed(condition)}, ptr {mask}")
        f.leave_unless(f.across("or", condition), end)


def _turns(loop: Instruction) -> float:
    """At most, with those of the loops inside it."""
    if loop.op is Op.LOOP or any(x.op is not Op.CONSTANT for x in loop.operands):
        return math.inf
    inner = (_turns(x) for x in walk(loop.blocks[0]) if x.op in (Op.FOR, Op.LOOP))
    return len(range(*(x.attribute for x in loop.operands))) * max(inner, default=1)


def _stored(dtype: DType) -> DType:
    return UINT8 if dtype == BOOL else dtype
