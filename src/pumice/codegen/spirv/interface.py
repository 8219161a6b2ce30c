"""How a kernel receives its arguments and learns its position.

Arguments are the 64-bit addresses of its buffers, then its 32-bit scalars. They are push
constants where they fit; otherwise the one push constant is the address of that same list.
"""

import struct
from itertools import accumulate

from pumice.codegen.spirv.grammar import (
    BuiltIn,
    Capability,
    Decoration,
    MemoryAccess,
    Opcode,
    StorageClass,
)
from pumice.codegen.spirv.module import SpirvFunction, SpirvModule
from pumice.core.dtypes import UINT32
from pumice.core.features import Features
from pumice.ir.kernel import Kernel, Signature
from pumice.ir.types import Type, VectorType, bytes_of

_ADDRESS = VectorType(UINT32, 2)  # two words, so that devices without 64-bit integers can take it
_GRID = VectorType(UINT32, 3)


def argument_format(kernel: Signature) -> struct.Struct:
    return struct.Struct(f"={len(kernel.buffers)}Q{kernel.scalar_format}")


def has_indirect_arguments(kernel: Signature, features: Features) -> bool:
    return argument_format(kernel).size > features.argument_bytes


class Interface:
    def __init__(self, module: SpirvModule, kernel: Kernel, features: Features) -> None:
        self._module, self._kernel, self._features = module, kernel, features
        self._types: list[Type] = [_ADDRESS] * len(kernel.buffers) + list(kernel.scalars)
        offsets = [0, *accumulate(map(bytes_of, self._types))][:-1]
        self._list = module.block([module.type(type_) for type_ in self._types], offsets)
        self._is_indirect = has_indirect_arguments(kernel.signature, features)
        pushed = module.block([module.type(_ADDRESS)], [0]) if self._is_indirect else self._list
        self._pushed = module.variable(pushed, StorageClass.PushConstant)
        self._builtins: dict[BuiltIn, int] = {}

    def address(self, function: SpirvFunction, buffer: int) -> int:
        return self._argument(function, buffer)

    def scalar(self, function: SpirvFunction, position: int) -> int:
        return self._argument(function, len(self._kernel.buffers) + position)

    def _argument(self, function: SpirvFunction, member: int) -> int:
        type_ = self._types[member]
        if not self._is_indirect:
            return self._member(function, self._pushed, member, type_, StorageClass.PushConstant)
        address = self._member(function, self._pushed, 0, _ADDRESS, StorageClass.PushConstant)
        storage = StorageClass.PhysicalStorageBuffer
        base = function.make(Opcode.Bitcast, self._module.pointer(self._list, storage), address)
        return self._member(
            function, base, member, type_, storage, MemoryAccess.Aligned, bytes_of(type_)
        )

    def _member(
        self,
        function: SpirvFunction,
        base: int,
        member: int,
        type_: Type,
        storage: int,
        *access: int,
    ) -> int:
        module, value = self._module, self._module.type(type_)
        pointer = module.pointer(value, storage)
        chain = function.make(Opcode.AccessChain, pointer, base, module.number(member))
        return function.make(Opcode.Load, value, chain, *access)

    def thread(self, function: SpirvFunction) -> int:
        if not self._kernel.signature.uses_subgroups:
            return self._builtin(function, BuiltIn.LocalInvocationIndex)
        # Vulkan does not promise that a subgroup holds consecutive invocations.
        self._module.require(Capability.GroupNonUniform)
        return self._linear(
            function,
            self._builtin(function, BuiltIn.SubgroupId),
            self._module.number(self._features.for_workgroup(self._kernel.threads).subgroup_size),
            self._builtin(function, BuiltIn.SubgroupLocalInvocationId),
        )

    def group(self, function: SpirvFunction) -> int:
        def along(builtin: BuiltIn, axis: int) -> int:
            grid = self._builtin(function, builtin, _GRID)
            return function.make(Opcode.CompositeExtract, self._module.type(UINT32), grid, axis)

        y, x = along(BuiltIn.WorkgroupId, 1), along(BuiltIn.WorkgroupId, 0)
        return self._linear(function, y, along(BuiltIn.NumWorkgroups, 0), x)

    def _linear(self, function: SpirvFunction, row: int, width: int, column: int) -> int:
        word = self._module.type(UINT32)
        start = function.make(Opcode.IMul, word, row, width)
        return function.make(Opcode.IAdd, word, start, column)

    def _builtin(self, function: SpirvFunction, builtin: BuiltIn, type_: Type = UINT32) -> int:
        value = self._module.type(type_)
        if builtin not in self._builtins:
            self._builtins[builtin] = self._module.variable(value, StorageClass.Input)
            self._module.decorate(self._builtins[builtin], Decoration.BuiltIn, builtin)
        return function.make(Opcode.Load, value, self._builtins[builtin])
