"""The binary form of a SPIR-V module: its sections, ids, types and constants."""

import struct
from collections.abc import Hashable
from enum import IntEnum

import numpy as np

from pumice.codegen.spirv.grammar import Capability, Decoration, MatrixUse, Opcode, ScopeId
from pumice.core import dtypes
from pumice.core.dtypes import BOOL, UINT32, DType
from pumice.ir.types import Matrix, Memory, Role, Scope, Type, Vector, bytes_of

_MAGIC, _VERSION_1_5 = 0x07230203, 0x00010500
_CAPABILITIES = {
    ("i", 1): (Capability.Int8, Capability.StorageBuffer8BitAccess),
    ("i", 2): (Capability.Int16, Capability.StorageBuffer16BitAccess),
    ("i", 8): (Capability.Int64,),
    ("f", 2): (Capability.Float16, Capability.StorageBuffer16BitAccess),
    ("f", 8): (Capability.Float64,),
}
_USES = {
    Role.LEFT: MatrixUse.MatrixAKHR,
    Role.RIGHT: MatrixUse.MatrixBKHR,
    Role.SUM: MatrixUse.MatrixAccumulatorKHR,
}
SCOPES = {Scope.SUBGROUP: ScopeId.Subgroup, Scope.WORKGROUP: ScopeId.Workgroup}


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
    return isinstance(type_, Vector) and type_.width > 4


class Module:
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
        self.decorate(result, Decoration.Block)
        for member, offset in enumerate(offsets):
            words = (result, member, Decoration.Offset, offset)
            self.state(Section.DECORATIONS, Opcode.MemberDecorate, *words)
        return result

    def type(self, type_: Type) -> int:
        key = ("type", type(type_).__name__, type_)
        if key not in self._ids:
            self._ids[key] = self._declare_type(type_)
        return self._ids[key]

    def _declare_type(self, type_: Type) -> int:
        match type_:
            case Vector() if is_packed(type_):
                return self.type(Vector(UINT32, bytes_of(type_) // 4))
            case Vector(dtype, width):
                return self.declare(Opcode.TypeVector, self.type(dtype), width)
            case Matrix(dtype, rows, columns, role, scope):
                self.require(Capability.CooperativeMatrixKHR, "SPV_KHR_cooperative_matrix")
                numbers = map(self.number, (SCOPES[scope], rows, columns, _USES[role]))
                return self.declare(Opcode.TypeCooperativeMatrixKHR, self.type(dtype), *numbers)
            case Memory(element, int(length)):
                return self.declare(Opcode.TypeArray, self.type(element), self.number(length))
            case Memory(element):
                array = self.declare(Opcode.TypeRuntimeArray, self.type(element))
                self.decorate(array, Decoration.ArrayStride, bytes_of(element))
                return self.block([array], [0])
        if type_ == BOOL:
            return self.declare(Opcode.TypeBool)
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


class Function:
    """The body of a function, as it is written."""

    def __init__(self, module: Module, returns: int, parameters: list[int]) -> None:
        self.module = module
        self.id = module.new_id()
        self.parameters = [module.new_id() for _ in parameters]
        self.label = module.new_id()
        signature = module.declare(Opcode.TypeFunction, returns, *parameters)
        self._head = list(encode(Opcode.Function, returns, self.id, 0, signature))
        for type_, parameter in zip(parameters, self.parameters, strict=True):
            self._head += encode(Opcode.FunctionParameter, type_, parameter)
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
