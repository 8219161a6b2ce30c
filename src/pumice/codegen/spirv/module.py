"""The binary form of a SPIR-V module: its sections, ids, types and constants."""

import struct
from collections.abc import Hashable
from enum import IntEnum

import numpy as np

from pumice.codegen.spirv.grammar import (
    Capability,
    Decoration,
    Encoding,
    MatrixUse,
    Opcode,
    ScopeId,
)
from pumice.core import dtypes
from pumice.core.dtypes import BFLOAT16, BOOL, UINT32, DType
from pumice.ir.types import (
    Element,
    Matrix,
    MatrixRole,
    Memory,
    ThreadScope,
    Type,
    VectorType,
    bytes_of,
)

_MAGIC, _VERSION_1_5 = 0x07230203, 0x00010500
_CAPABILITIES = {
    ("i", 1): (Capability.Int8, Capability.StorageBuffer8BitAccess),
    ("i", 2): (Capability.Int16, Capability.StorageBuffer16BitAccess),
    ("i", 8): (Capability.Int64,),
    ("f", 2): (Capability.Float16, Capability.StorageBuffer16BitAccess),
    ("f", 8): (Capability.Float64,),
}
_USES = {
    MatrixRole.LEFT: MatrixUse.MatrixAKHR,
    MatrixRole.RIGHT: MatrixUse.MatrixBKHR,
    MatrixRole.SUM: MatrixUse.MatrixAccumulatorKHR,
}
SCOPES = {ThreadScope.SUBGROUP: ScopeId.Subgroup, ThreadScope.WORKGROUP: ScopeId.Workgroup}


class Section(IntEnum):
    """In the order that the specification demands."""

    CAPABILITIES = 0
    EXTENSIONS = 1
    IMPORTS = 2
    HEADER = 3
    DECORATIONS = 4
    GLOBALS = 5
    FUNCTIONS = 6


def encode(opcode: Opcode, *operands: int) -> tuple[int, ...]:
    return ((len(operands) + 1) << 16 | opcode, *operands)


def text(string: str) -> tuple[int, ...]:
    data = string.encode()
    count = len(data) // 4 + 1
    return struct.unpack(f"<{count}I", data.ljust(4 * count, b"\0"))


def is_packed(type_: Type) -> bool:
    """SPIR-V's vectors have four lanes at most, so longer ones travel as 32-bit words."""
    return isinstance(type_, VectorType) and type_.width > 4


class SpirvModule:
    def __init__(self) -> None:
        self.sections: list[list[int]] = [[] for _ in Section]
        self.variables: list[int] = []
        self._bound = 1
        self._ids: dict[Hashable, int] = {}
        self._stated: set[Hashable] = set()

    def assemble(self) -> bytes:
        words = [_MAGIC, _VERSION_1_5, 0, self._bound, 0]
        for section in self.sections:
            words += section
        return np.array(words, np.uint32).tobytes()

    def new_id(self) -> int:
        self._bound += 1
        return self._bound - 1

    def state(self, section: Section, opcode: Opcode, *operands: int) -> None:
        """Add an instruction that has no result, unless the module has it already."""
        if (opcode, operands) not in self._stated:
            self._stated.add((opcode, operands))
            self.sections[section] += encode(opcode, *operands)

    def require(self, capability: Capability, extension: str | None = None) -> None:
        self.state(Section.CAPABILITIES, Opcode.Capability, capability)
        if extension:
            self.state(Section.EXTENSIONS, Opcode.Extension, *text(extension))

    def decorate(self, target: int, decoration: Decoration, *operands: int) -> None:
        self.state(Section.DECORATIONS, Opcode.Decorate, target, decoration, *operands)

    def declare(self, opcode: Opcode, *operands: int, typed: bool = False) -> int:
        """The id of a type or, if `typed`, of a constant whose first operand is its type."""
        key = (opcode, operands)
        if key not in self._ids:
            result = self._ids[key] = self.new_id()
            words = (operands[0], result, *operands[1:]) if typed else (result, *operands)
            self.sections[Section.GLOBALS] += encode(opcode, *words)
        return self._ids[key]

    def variable(self, pointee: int, storage: int) -> int:
        pointer, result = self.pointer(pointee, storage), self.new_id()
        self.sections[Section.GLOBALS] += encode(Opcode.Variable, pointer, result, storage)
        self.variables.append(result)
        return result

    def pointer(self, pointee: int, storage: int) -> int:
        return self.declare(Opcode.TypePointer, storage, pointee)

    def block(self, members: list[int], offsets: list[int]) -> int:
        """A structure that lies in memory outside the kernel."""
        result = self.declare(Opcode.TypeStruct, *members)
        self._lay_out(result, offsets)
        return result

    def _lay_out(self, structure: int, offsets: list[int]) -> None:
        self.decorate(structure, Decoration.Block)
        for member, offset in enumerate(offsets):
            words = (structure, member, Decoration.Offset, offset)
            self.state(Section.DECORATIONS, Opcode.MemberDecorate, *words)

    def buffer(self, element: Element, *, read_only: bool) -> int:
        """No store changes one that is `read_only`, so the driver may load from it early."""
        array = self.declare(Opcode.TypeRuntimeArray, self.type(element))
        if (key := (array, read_only)) not in self._ids:
            self.decorate(array, Decoration.ArrayStride, bytes_of(element))
            result = self._ids[key] = self.new_id()
            self.sections[Section.GLOBALS] += encode(Opcode.TypeStruct, result, array)
            self._lay_out(result, [0])
            for mark in (Decoration.NonWritable, Decoration.Restrict) if read_only else ():
                self.state(Section.DECORATIONS, Opcode.MemberDecorate, result, 0, mark)
        return self._ids[key]

    def type(self, type_: Type) -> int:
        key = ("type", type(type_).__name__, type_)
        if key not in self._ids:
            self._ids[key] = self._declare_type(type_)
        return self._ids[key]

    def _declare_type(self, type_: Type) -> int:
        match type_:
            case VectorType() if is_packed(type_):
                return self.type(VectorType(UINT32, bytes_of(type_) // 4))
            case VectorType(dtype, width):
                return self.declare(Opcode.TypeVector, self.type(dtype), width)
            case Matrix(dtype, rows, columns, role):
                self.require(Capability.CooperativeMatrixKHR, "SPV_KHR_cooperative_matrix")
                numbers = map(self.number, (ScopeId.Subgroup, rows, columns, _USES[role]))
                return self.declare(Opcode.TypeCooperativeMatrixKHR, self.type(dtype), *numbers)
            case Memory(element, length):
                assert length is not None
                return self.declare(Opcode.TypeArray, self.type(element), self.number(length))
        if type_ == BOOL:
            return self.declare(Opcode.TypeBool)
        if type_ == BFLOAT16:  # only matrices hold it
            self.require(Capability.BFloat16TypeKHR, "SPV_KHR_bfloat16")
            self.require(Capability.BFloat16CooperativeMatrixKHR)
            return self.declare(Opcode.TypeFloat, 16, Encoding.BFloat16KHR)
        kind = "f" if dtypes.is_float(type_) else "i"
        for capability in _CAPABILITIES.get((kind, type_.itemsize), ()):
            self.require(capability)
        if kind == "f":
            return self.declare(Opcode.TypeFloat, 8 * type_.itemsize)
        return self.declare(Opcode.TypeInt, 8 * type_.itemsize, type_.kind == "i")

    def number(self, value: float, dtype: DType = UINT32) -> int:
        if dtype == BOOL:
            opcode = Opcode.ConstantTrue if value else Opcode.ConstantFalse
            return self.declare(opcode, self.type(BOOL), typed=True)
        if dtype.kind == "i" and dtype.itemsize < 4:  # narrow literals are sign-extended
            data = np.int32(value).tobytes()
        else:
            data = dtype.type(value).tobytes().ljust(4, b"\0")
        words = struct.unpack(f"{len(data) // 4}I", data)
        return self.declare(Opcode.Constant, self.type(dtype), *words, typed=True)

    def null(self, type_: Type) -> int:
        return self.declare(Opcode.ConstantNull, self.type(type_), typed=True)


class SpirvFunction:
    """The body of a function, as it is written."""

    def __init__(self, module: SpirvModule, result: Type | None = None, words: int = 0) -> None:
        """It takes that many `words`."""
        self.module = module
        self.id, self.label = module.new_id(), module.new_id()
        self.parameters = [module.new_id() for _ in range(words)]
        type_ = module.declare(Opcode.TypeVoid) if result is None else module.type(result)
        taken = [module.type(UINT32) for _ in self.parameters]
        signature = module.declare(Opcode.TypeFunction, type_, *taken)
        self._head = list(encode(Opcode.Function, type_, self.id, 0, signature))
        for parameter in zip(taken, self.parameters, strict=True):
            self._head += encode(Opcode.FunctionParameter, *parameter)
        self._head += encode(Opcode.Label, self.label)
        self._body: list[int] = []

    def variable(self, pointee: int, storage: int) -> int:
        pointer, result = self.module.pointer(pointee, storage), self.module.new_id()
        self._head += encode(Opcode.Variable, pointer, result, storage)
        return result

    def do(self, opcode: Opcode, *operands: int) -> None:
        self._body += encode(opcode, *operands)

    def make(self, opcode: Opcode, type_: int, *operands: int) -> int:
        result = self.module.new_id()
        self._body += encode(opcode, type_, result, *operands)
        return result

    def begin(self, label: int) -> None:
        self.label = label
        self.do(Opcode.Label, label)

    def finish(self) -> None:
        self.do(Opcode.FunctionEnd)
        self.module.sections[Section.FUNCTIONS] += self._head + self._body
