"""Checks a kernel before any driver sees it: drivers crash on malformed code."""

import numpy as np

from pumice.core.dtypes import BOOL, FLOAT32, INT8, INT32, UINT32, UINT64
from pumice.core.errors import CompileError, UnsupportedError
from pumice.core.features import Features
from pumice.core.pacing import give_way
from pumice.ir.kernel import ATOMICS, Block, Instruction, Kernel, Op
from pumice.ir.printer import format_kernel
from pumice.ir.types import (
    VECTOR_BYTES,
    Matrix,
    MatrixRole,
    Memory,
    Type,
    VectorType,
    bytes_of,
    dtype_of,
    same,
)

_ARITHMETIC = {  # the number of operands, and the kinds of dtype; all have the result's type
    **dict.fromkeys([Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE], (2, "iuf")),
    **dict.fromkeys([Op.SQRT, Op.EXP2, Op.LOG2, Op.FLOOR], (1, "f")),
    **dict.fromkeys([Op.AND, Op.OR, Op.XOR], (2, "biu")),
    **dict.fromkeys([Op.SHIFT_LEFT, Op.SHIFT_RIGHT], (2, "iu")),
    **dict.fromkeys([Op.REMAINDER, Op.MULTIPLY_HIGH], (2, "u")),
    Op.LEADING_ZEROS: (1, "u"),
    Op.NEGATE: (1, "iuf"),
    Op.NOT: (1, "biu"),
    **dict.fromkeys([Op.FMA, Op.CLAMP], (3, "f")),
}


def verify(kernel: Kernel, features: Features) -> None:
    """Raise unless `kernel` is well formed and within what the device can do."""
    _verify_block(kernel, kernel.body, set())
    room = features.warpgroup_bytes if kernel.uses_warpgroups else features.shared_bytes
    needs = {
        "threads in a workgroup": (kernel.threads, features.max_threads),
        "bytes of shared memory": (kernel.shared_bytes, room),
        "buffers": (len(kernel.buffers), features.max_bindings),
    }
    for what, (needed, limit) in needs.items():
        if needed > limit:
            raise UnsupportedError(
                f"kernel {kernel.name} needs {needed} {what}, and this device allows {limit}"
            )
    size = features.subgroup_size
    if kernel.signature.uses_subgroups and (not size or kernel.threads % size):
        raise UnsupportedError(f"kernel {kernel.name} needs whole subgroups of a known size")


def _verify_block(
    kernel: Kernel, block: Block, visible: set[Instruction], *, is_loop: bool = False
) -> None:
    for instruction in block:
        give_way()
        problem = None
        if not visible.issuperset(instruction.operands):
            problem = "uses a value outside the block that defines it"
        elif instruction.op is Op.BREAK and not is_loop:
            problem = "stands in no loop"
        elif not _is_well_typed(instruction):
            types = ", ".join(str(operand.type) for operand in instruction.operands)
            problem = f"cannot take ({types}) to {instruction.type}"
        if problem:
            where = instruction.place or format_kernel(kernel)
            raise CompileError(f"{instruction.op.name} {problem}, in\n{where}")
        inner = {instruction} if instruction.op is Op.FOR else set()
        for nested in instruction.blocks:
            _verify_block(kernel, nested, visible | inner, is_loop=instruction.op is not Op.IF)
        if instruction.op is not Op.FOR:
            visible.add(instruction)


def _all(type_: Type | None, *others: Type | None) -> bool:
    return all(same(type_, other) for other in others)


def _is_scalar(type_: Type | None, kinds: str = "biuf") -> bool:
    return isinstance(type_, np.dtype) and type_.kind in kinds


def _can_access(memory: Instruction, index: Type | None, value: Type | None) -> bool:
    if not same(index, UINT32) and not (same(index, UINT64) and memory.op is Op.BUFFER):
        return False
    if not isinstance(memory.type, Memory) or value is None:
        return False
    if memory.op is Op.BUFFER and isinstance(value, VectorType):
        return same(memory.type.element, value.dtype) and bytes_of(value) <= VECTOR_BYTES
    is_word = memory.op is Op.SHARED and same(memory.type.element, INT8) and same(value, UINT32)
    return is_word or same(memory.type.element, value)


def _is_well_typed(instruction: Instruction) -> bool:
    result, operands = instruction.type, instruction.operands
    types = [operand.type for operand in operands]
    match instruction.op, types:
        case Op.ADD, [Matrix(), Matrix()]:
            return _all(result, *types)
        case op, _ if op in _ARITHMETIC:
            count, kinds = _ARITHMETIC[op]
            return len(types) == count and _is_scalar(result, kinds) and _all(result, *types)
        case Op.EQUAL | Op.LESS | Op.LESS_EQUAL as op, [left, right]:
            kinds = "biuf" if op is Op.EQUAL else "iuf"
            return _is_scalar(left, kinds) and same(left, right) and same(result, BOOL)
        case Op.DOT, [left, right, total]:
            is_total = same(total, FLOAT32) or same(total, INT32)
            return _all(UINT32, left, right) and is_total and same(total, result)
        case Op.CALL, _:
            return _all(UINT32, *types) and same(result, instruction.attribute.result.type)
        case Op.SELECT, [condition, yes, no]:
            return same(condition, BOOL) and _is_scalar(result) and _all(result, yes, no)
        case Op.CAST, [Matrix(_, rows, columns, MatrixRole.SUM)]:
            left = Matrix(dtype_of(instruction.result), rows, columns, MatrixRole.LEFT)
            return same(result, left) and bytes_of(left) == 2
        case Op.CAST, [source]:
            return _is_scalar(source, "iuf") and _is_scalar(result, "iuf") and source != result
        case Op.BITCAST, [np.dtype() as source]:
            return _is_scalar(result, "iuf") and source.itemsize == bytes_of(instruction.result)
        case Op.BITCAST, [VectorType() as source]:
            return isinstance(result, VectorType) and bytes_of(source) == bytes_of(result)
        case Op.PACK, _:
            fits = isinstance(result, VectorType) and result.width == len(types)
            is_sum = isinstance(result, Matrix) and result.role is MatrixRole.SUM
            return (fits or is_sum) and _all(dtype_of(instruction.result), *types)
        case Op.EXTRACT, [Matrix(dtype, _, _, MatrixRole.SUM)]:
            return same(result, dtype)
        case Op.EXTRACT, [VectorType(dtype, width)]:
            return same(result, dtype) and 0 <= instruction.attribute < width
        case Op.LOAD, [_, index, *masking]:
            is_masked = _all(BOOL, *masking[:1]) and _all(result, *masking[1:])
            return _can_access(operands[0], index, result) and is_masked
        case Op.STORE, [_, index, value]:
            return _can_access(operands[0], index, value)
        case Op.PREFETCH, [Memory(element), index]:
            return _can_access(operands[0], index, element)
        case Op.IF, [condition]:
            return same(condition, BOOL) and len(instruction.blocks) == 2
        case Op.FOR, [_, _, _]:
            return _is_scalar(result, "iu") and _all(result, *types)
        case Op.LOOP, []:
            return len(instruction.blocks) == 1
        case Op.BREAK | Op.ANY, [condition]:
            return same(condition, BOOL)
        case Op.ATOMIC, [Memory(element) as memory, index, *values]:
            name, is_buffer = instruction.attribute, operands[0].op is Op.BUFFER
            fits = same(element, result) or (is_buffer and _is_scalar(result, "u"))
            return (
                (name in ATOMICS and len(values) == 1 + (name == "compare"))
                and (_is_scalar(result, "iuf" if name == "add" else "iu") and _all(result, *values))
                and (fits and _can_access(operands[0], index, element))
                and bytes_of(memory.element) == bytes_of(instruction.result) >= 4
            )
        case Op.SHUFFLE | Op.SHUFFLE_XOR, [value, bits]:
            return _is_scalar(value) and same(result, value) and same(bits, UINT32)
        case Op.BUFFER, []:
            return isinstance(result, Memory) and _is_scalar(result.element, "iuf")
        case Op.SHARED | Op.LOCAL, []:
            return isinstance(result, Memory) and bool(result.length)
        case Op.ARGUMENT, []:
            return _is_scalar(result, "iuf") and bytes_of(instruction.result) == 4
        case Op.COPY, [Memory(VectorType() as run), index, Memory(), source, *mask]:
            fits = _can_access(operands[0], index, run) and bytes_of(run) == VECTOR_BYTES
            is_index = _is_scalar(source, "u") and operands[2].op is Op.BUFFER
            return fits and is_index and _all(BOOL, *mask[:1])
        case Op.WARPGROUP_PRODUCT, [Memory(Matrix()), Memory(), left, right]:
            is_left = same(left, UINT32) or operands[2].op is Op.LOCAL
            return operands[1].op is Op.SHARED and is_left and same(right, UINT32)
        case Op.AWAIT_MMA, [Memory(Matrix())]:
            return True
        case Op.CONSTANT | Op.THREAD | Op.GROUP | Op.BARRIER | Op.AWAIT_COPIES, []:
            return True
    return _is_well_typed_matrix(instruction, types)


def _is_well_typed_matrix(instruction: Instruction, types: list[Type | None]) -> bool:
    result, operands = instruction.type, instruction.operands
    match instruction.op, [*types, result] if result is not None else types:
        case Op.MATRIX_LOAD | Op.MATRIX_STORE, [Memory(), index, stride, Matrix()]:
            return operands[0].op is Op.SHARED and _all(UINT32, index, stride)
        case Op.MATRIX_PRODUCT, [Matrix() as a, Matrix() as b, Matrix() as c, _]:
            return (
                (a.role, b.role, c.role) == (MatrixRole.LEFT, MatrixRole.RIGHT, MatrixRole.SUM)
                and (a.rows, a.columns, b.columns) == (c.rows, b.rows, c.columns)
                and a.dtype == b.dtype
                and same(result, c)
            )
    return False
