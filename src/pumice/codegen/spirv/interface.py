"""How a kernel receives its arguments and learns its position.

Arguments are the 64-bit addresses of its buffers, then its 32-bit scalars. They are push constants.
If those have no room, or the specialisation constant `INDIRECT` is true, the one push constant is
the address of that same list. A count of groups then follows it, and further groups do nothing.
"""

import struct
from collections.abc import Callable
from functools import partial
from itertools import accumulate

from pumice.codegen.spirv.grammar import (
    BuiltIn,
    Capability,
    Decoration,
    MemoryAccess,
    Opcode,
    StorageClass,
)
from pumice.codegen.spirv.module import Section, SpirvFunction, SpirvModule
from pumice.core.dtypes import BOOL, UINT32
from pumice.core.features import Features
from pumice.ir.kernel import Kernel, Signature
from pumice.ir.types import Type, VectorType, bytes_of

INDIRECT = 0
_ADDRESS = VectorType(UINT32, 2)  # two words, so that devices without 64-bit integers can take it
_GRID = VectorType(UINT32, 3)


def argument_format(kernel: Signature) -> struct.Struct:
    return struct.Struct(f"={len(kernel.buffers)}Q{kernel.scalar_format}")


def fits_push_constants(kernel: Signature, features: Features) -> bool:
    return argument_format(kernel).size <= features.argument_bytes


class Interface:
    def __init__(self, module: SpirvModule, kernel: Kernel, features: Features) -> None:
        self._module, self._kernel, self._features = module, kernel, features
        self._types: list[Type] = [*[_ADDRESS] * len(kernel.buffers), *kernel.scalars, UINT32]
        offsets = [0, *accumulate(map(bytes_of, self._types))][:-1]
        types = [module.type(type_) for type_ in self._types]
        self._list = module.block(types, offsets)
        for member in range(len(types)):
            words = (self._list, member, Decoration.NonWritable)
            module.state(Section.DECORATIONS, Opcode.MemberDecorate, *words)
        self._fits = fits_push_constants(kernel.signature, features)
        count = len(types) - 1 if self._fits else 1
        pushed = module.block(types[:count], offsets[:count])
        self._pushed = module.variable(pushed, StorageClass.PushConstant)
        self._builtins: dict[BuiltIn, int] = {}
        if self._fits:
            self._is_indirect = module.declare(
                Opcode.SpecConstantFalse, module.type(BOOL), typed=True
            )
            module.decorate(self._is_indirect, Decoration.SpecId, INDIRECT)

    def leave_if_spare(self, function: SpirvFunction) -> None:
        if not self._kernel.buffers:
            return

        def is_needed() -> int:
            groups = self._listed(function, len(self._types) - 1)
            return function.make(Opcode.ULessThan, module.type(BOOL), self.group(function), groups)

        module = self._module
        stays = self._either(function, BOOL, is_needed, lambda: module.number(True, BOOL))
        leaving, onwards = module.new_id(), module.new_id()
        function.do(Opcode.SelectionMerge, onwards, 0)
        function.do(Opcode.BranchConditional, stays, onwards, leaving)
        function.begin(leaving)
        function.do(Opcode.Return)
        function.begin(onwards)

    def address(self, function: SpirvFunction, buffer: int) -> int:
        return self._argument(function, buffer)

    def scalar(self, function: SpirvFunction, position: int) -> int:
        return self._argument(function, len(self._kernel.buffers) + position)

    def _argument(self, function: SpirvFunction, member: int) -> int:
        pushed = partial(self._push_constant, function, member)
        if not self._kernel.buffers:
            return pushed()
        listed = partial(self._listed, function, member)
        return self._either(function, self._types[member], listed, pushed)

    def _either(
        self,
        function: SpirvFunction,
        type_: Type,
        indirect: Callable[[], int],
        direct: Callable[[], int],
    ) -> int:
        """The driver keeps one of the two branches."""
        if not self._fits:
            return indirect()
        yes, no, after = (self._module.new_id() for _ in range(3))
        function.do(Opcode.SelectionMerge, after, 0)
        function.do(Opcode.BranchConditional, self._is_indirect, yes, no)
        incoming: list[int] = []
        for label, value in ((yes, indirect), (no, direct)):
            function.begin(label)
            incoming += value(), label
            function.do(Opcode.Branch, after)
        function.begin(after)
        return function.make(Opcode.Phi, self._module.type(type_), *incoming)

    def _push_constant(self, function: SpirvFunction, member: int) -> int:
        type_, storage = self._types[member], StorageClass.PushConstant
        return self._member(function, self._pushed, member, type_, storage)

    def _listed(self, function: SpirvFunction, member: int) -> int:
        type_, storage = self._types[member], StorageClass.PhysicalStorageBuffer
        pointer = self._module.pointer(self._list, storage)
        base = function.make(Opcode.Bitcast, pointer, self._push_constant(function, 0))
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
