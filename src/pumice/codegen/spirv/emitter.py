"""Walks a kernel and writes its control flow, memory accesses and matrix operations."""

from dataclasses import replace

from pumice.codegen.spirv import arithmetic
from pumice.codegen.spirv.grammar import (
    Addressing,
    Capability,
    EntryPointMode,
    ExecutionModel,
    LoopControl,
    MatrixOperands,
    MemoryAccess,
    MemoryModel,
    Opcode,
    ScopeId,
    Semantics,
    StorageClass,
)
from pumice.codegen.spirv.interface import Interface
from pumice.codegen.spirv.module import SCOPES, Section, SpirvFunction, SpirvModule, text
from pumice.core.dtypes import BOOL, FLOAT16, FLOAT64, UINT64
from pumice.core.features import Features
from pumice.core.pacing import give_way
from pumice.ir.kernel import DECLARATIONS, Block, Instruction, Kernel, Op, Routine
from pumice.ir.types import Element, Matrix, Memory, ThreadScope, bytes_of, dtype_of

_SHUFFLES = {
    Op.SHUFFLE: Opcode.GroupNonUniformShuffle,
    Op.SHUFFLE_XOR: Opcode.GroupNonUniformShuffleXor,
}
_SIGNED = (
    MatrixOperands.MatrixASignedComponentsKHR
    | MatrixOperands.MatrixBSignedComponentsKHR
    | MatrixOperands.MatrixCSignedComponentsKHR
    | MatrixOperands.MatrixResultSignedComponentsKHR
)
_ATOMICS = {  # by the kinds of dtype that each one takes
    "add": {"iu": Opcode.AtomicIAdd, "f": Opcode.AtomicFAddEXT},
    "minimum": {"i": Opcode.AtomicSMin, "u": Opcode.AtomicUMin},
    "maximum": {"i": Opcode.AtomicSMax, "u": Opcode.AtomicUMax},
    "and": {"iu": Opcode.AtomicAnd},
    "or": {"iu": Opcode.AtomicOr},
    "xor": {"iu": Opcode.AtomicXor},
    "exchange": {"iu": Opcode.AtomicExchange},
    "compare": {"iu": Opcode.AtomicCompareExchange},
}


def emit(kernel: Kernel, features: Features) -> bytes:
    """The SPIR-V module of a verified kernel. Its entry point is `main`."""
    module = SpirvModule()
    module.require(Capability.Shader)
    module.require(Capability.PhysicalStorageBufferAddresses)
    glsl = module.new_id()
    module.state(Section.IMPORTS, Opcode.ExtInstImport, glsl, *text("GLSL.std.450"))

    main, interface = SpirvFunction(module), Interface(module, kernel, features)
    interface.leave_if_spare(main)
    _SpirvEmitter(kernel, features, interface, main, glsl).block(kernel.body)
    main.do(Opcode.Return)
    main.finish()

    def state(opcode: Opcode, *operands: int) -> None:
        module.state(Section.HEADER, opcode, *operands)

    if kernel.signature.uses_matrices:
        module.require(Capability.VulkanMemoryModel)
    model = MemoryModel.Vulkan if kernel.signature.uses_matrices else MemoryModel.GLSL450
    state(Opcode.MemoryModel, Addressing.PhysicalStorageBuffer64, model)
    state(Opcode.EntryPoint, ExecutionModel.GLCompute, main.id, *text("main"), *module.variables)
    state(Opcode.ExecutionMode, main.id, EntryPointMode.LocalSize, kernel.threads, 1, 1)
    strict = kernel.dtypes & features.strict_floats if kernel.is_strict else ()
    for size in sorted(dtype.itemsize for dtype in strict):
        module.require(Capability.SignedZeroInfNanPreserve)
        state(Opcode.ExecutionMode, main.id, EntryPointMode.SignedZeroInfNanPreserve, 8 * size)
    if FLOAT16 in kernel.dtypes and features.rounds_float16:
        module.require(Capability.RoundingModeRTE)
        for bits in (16, 64) if FLOAT64 in kernel.dtypes else (16,):  # some devices tie the two
            state(Opcode.ExecutionMode, main.id, EntryPointMode.RoundingModeRTE, bits)
    return module.assemble()


class _SpirvEmitter:
    def __init__(
        self,
        kernel: Kernel,
        features: Features,
        interface: Interface,
        function: SpirvFunction,
        glsl: int,
    ) -> None:
        self.features = features
        self.kernel, self.interface, self.function, self.glsl = kernel, interface, function, glsl
        self.module = function.module
        self.ids: dict[Instruction, int] = {}
        self.ends: list[int] = []
        """The label after each loop around."""
        self.routines: dict[Routine, int] = {}

    def block(self, block: Block) -> None:
        for instruction in block:
            give_way()
            result = self._instruction(instruction, [self.ids[i] for i in instruction.operands])
            if result is not None:
                self.ids[instruction] = result

    def _instruction(self, instruction: Instruction, operands: list[int]) -> int | None:
        module, function = self.module, self.function
        match instruction.op:
            case op if op in DECLARATIONS:
                return self._declare(instruction)
            case Op.THREAD:
                return self.interface.thread(function)
            case Op.GROUP:
                return self.interface.group(function)
            case Op.LOAD:
                return self._load(instruction, *operands[2:])
            case Op.STORE:
                memory, _, value = instruction.operands
                pointer = self._pointer(instruction, value)
                access = self._access(memory, value, MemoryAccess.MakePointerAvailable)
                function.do(Opcode.Store, pointer, operands[2], *access)
            case Op.IF:
                self._branch(instruction, *operands)
            case Op.FOR:
                self._loop(instruction, *operands)
            case Op.LOOP:
                self._forever(instruction)
            case Op.BREAK:
                onwards = module.new_id()
                function.do(Opcode.BranchConditional, operands[0], self.ends[-1], onwards)
                function.begin(onwards)
            case Op.ATOMIC:
                return self._atomic(instruction, *operands[2:])
            case Op.BARRIER:
                scope = module.number(SCOPES[instruction.attribute])
                semantics = module.number(Semantics.AcquireRelease | Semantics.WorkgroupMemory)
                if (
                    instruction.attribute is ThreadScope.WORKGROUP
                    or self.features.subgroup_barriers
                ):
                    function.do(Opcode.ControlBarrier, scope, scope, semantics)
                else:
                    function.do(Opcode.MemoryBarrier, scope, semantics)
            case Op.SHUFFLE | Op.SHUFFLE_XOR as op:
                module.require(Capability.GroupNonUniformShuffle)
                scope = module.number(SCOPES[ThreadScope.SUBGROUP])
                return self._make(_SHUFFLES[op], instruction, scope, *operands)
            case Op.ANY:
                module.require(Capability.GroupNonUniformVote)
                scope = module.number(SCOPES[ThreadScope.SUBGROUP])
                return self._make(Opcode.GroupNonUniformAny, instruction, scope, *operands)
            case Op.MATRIX_LOAD | Op.MATRIX_STORE:
                return self._shared_matrix(instruction, *operands[2:])
            case Op.MATRIX_PRODUCT:
                signs = [_SIGNED] * (dtype_of(instruction.result).kind == "i")
                return self._make(Opcode.CooperativeMatrixMulAddKHR, instruction, *operands, *signs)
            case Op.CALL:
                called = self._routine(instruction.attribute, len(operands))
                return self._make(Opcode.FunctionCall, instruction, called, *operands)
            case Op.CAST if not self.features.rounds_unsigned and arithmetic.is_unsigned_to_float(
                instruction
            ):
                return arithmetic.float_by_halves(function, *operands)
            case _:
                return arithmetic.compute(
                    function, instruction, operands, self.glsl, self.kernel.is_strict
                )
        return None

    def _make(self, opcode: Opcode, instruction: Instruction, *operands: int) -> int:
        return self.function.make(opcode, self.module.type(instruction.result), *operands)

    def _routine(self, routine: Routine, words: int) -> int:
        if routine not in self.routines:
            function = SpirvFunction(self.module, routine.result.result, words)
            loose = replace(self.kernel, is_strict=False)
            inner = _SpirvEmitter(loose, self.features, self.interface, function, self.glsl)
            inner.block(routine.body)
            function.do(Opcode.ReturnValue, inner.ids[routine.result])
            function.finish()
            self.routines[routine] = function.id
        return self.routines[routine]

    def _declare(self, instruction: Instruction) -> int:
        module, type_ = self.module, instruction.result
        match instruction.op:
            case Op.ARGUMENT if self.function.parameters:
                return self.function.parameters[int(instruction.attribute)]
            case Op.ARGUMENT:
                return self.interface.scalar(self.function, instruction.attribute)
            case Op.BUFFER:
                return self.interface.address(self.function, instruction.attribute)
            case Op.SHARED:
                return module.variable(module.type(type_), StorageClass.Workgroup)
            case Op.LOCAL:
                return self.function.variable(module.type(type_), StorageClass.Function)
        number = module.number(instruction.attribute, dtype_of(type_))
        if isinstance(type_, Matrix):
            return module.declare(Opcode.ConstantComposite, module.type(type_), number, typed=True)
        return number

    # Memory

    def _pointer(self, access: Instruction, value: Instruction | None = None) -> int:
        """The address that `access` names. In a buffer it has the type of `value`."""
        (memory, position), module, function = access.operands[:2], self.module, self.function
        base, index = self.ids[memory], self.ids[position]
        assert isinstance(memory.type, Memory)
        element: Element = memory.type.element
        path = [index]
        storage = StorageClass.Workgroup if memory.op is Op.SHARED else StorageClass.Function
        if memory.op is Op.BUFFER:
            if value is not None and not isinstance(value.result, Memory):
                element = value.result
            if dtype_of(position.result) == UINT64:
                base, index = self._advanced(base, index, bytes_of(element)), module.number(0)
            storage, path = StorageClass.PhysicalStorageBuffer, [module.number(0), index]
            is_written = memory.attribute in self.kernel.signature.writes
            array = module.pointer(module.buffer(element, read_only=not is_written), storage)
            base = function.make(Opcode.Bitcast, array, base)
        pointer = module.pointer(module.type(element), storage)
        return function.make(Opcode.AccessChain, pointer, base, *path)

    def _advanced(self, base: int, index: int, size: int) -> int:
        """Vulkan does not promise that an index reaches more than 4 GiB into an array."""
        make, wide = self.function.make, self.module.type(UINT64)
        offset = make(Opcode.IMul, wide, index, self.module.number(size, UINT64))
        return make(Opcode.IAdd, wide, make(Opcode.Bitcast, wide, base), offset)

    def _access(
        self, memory: Instruction, value: Instruction, coherence: MemoryAccess
    ) -> list[int]:
        if memory.op is Op.BUFFER:
            return [MemoryAccess.Aligned, bytes_of(value.result)]
        if memory.op is Op.SHARED and self.kernel.signature.uses_matrices:
            # Matrices need Vulkan's memory model, where a barrier orders only marked accesses.
            return [
                coherence | MemoryAccess.NonPrivatePointer,
                self.module.number(ScopeId.Workgroup),
            ]
        return []

    def _load(
        self, instruction: Instruction, mask: int | None = None, fill: int | None = None
    ) -> int:
        function, memory = self.function, instruction.operands[0]

        def load() -> int:
            pointer = self._pointer(instruction, instruction)
            access = self._access(memory, instruction, MemoryAccess.MakePointerVisible)
            return self._make(Opcode.Load, instruction, pointer, *access)

        if mask is None:
            return load()
        before, inside, after = function.label, self.module.new_id(), self.module.new_id()
        function.do(Opcode.SelectionMerge, after, 0)
        function.do(Opcode.BranchConditional, mask, inside, after)
        function.begin(inside)
        value = load()
        function.do(Opcode.Branch, after)
        function.begin(after)
        fill = fill or self.module.null(instruction.result)
        return self._make(Opcode.Phi, instruction, value, inside, fill, before)

    def _atomic(self, instruction: Instruction, *values: int) -> int:
        module, memory, dtype = self.module, instruction.operands[0], dtype_of(instruction.result)
        if dtype.kind == "f":
            module.require(Capability.AtomicFloat32AddEXT, "SPV_EXT_shader_atomic_float_add")
        elif dtype.itemsize == 8:
            module.require(Capability.Int64Atomics)
        scope = module.number(ScopeId.Device if memory.op is Op.BUFFER else ScopeId.Workgroup)
        opcodes, relaxed = _ATOMICS[instruction.attribute], [module.number(0)] * len(values)
        opcode = next(opcode for kinds, opcode in opcodes.items() if dtype.kind in kinds)
        pointer = self._pointer(instruction, instruction)
        return self._make(opcode, instruction, pointer, scope, *relaxed, *values)

    # Control flow

    def _branch(self, instruction: Instruction, condition: int) -> None:
        function = self.function
        *arms, after = (self.module.new_id() for _ in range(3))
        function.do(Opcode.SelectionMerge, after, 0)
        function.do(Opcode.BranchConditional, condition, *arms)
        for label, block in zip(arms, instruction.blocks, strict=True):
            function.begin(label)
            self.block(block)
            function.do(Opcode.Branch, after)
        function.begin(after)

    def _loop(self, instruction: Instruction, start: int, stop: int, step: int) -> None:
        module, function, before = self.module, self.function, self.function.label
        header, test, body, advance, after, following = (module.new_id() for _ in range(6))
        function.do(Opcode.Branch, header)
        function.begin(header)
        counter = self._make(Opcode.Phi, instruction, start, before, following, advance)
        control = {None: 0, True: LoopControl.Unroll, False: LoopControl.DontUnroll}
        function.do(Opcode.LoopMerge, after, advance, control[instruction.attribute])
        function.do(Opcode.Branch, test)
        function.begin(test)
        less = arithmetic.opcode_for(Op.LESS, dtype_of(instruction.result))
        running = function.make(less, module.type(BOOL), counter, stop)
        function.do(Opcode.BranchConditional, running, body, after)
        function.begin(body)
        self.ids[instruction] = counter
        self._loop_body(instruction, advance, after)
        function.do(Opcode.IAdd, module.type(instruction.result), following, counter, step)
        function.do(Opcode.Branch, header)
        function.begin(after)

    def _forever(self, instruction: Instruction) -> None:
        function = self.function
        header, body, advance, after = (self.module.new_id() for _ in range(4))
        function.do(Opcode.Branch, header)
        function.begin(header)
        function.do(Opcode.LoopMerge, after, advance, 0)
        function.do(Opcode.Branch, body)
        function.begin(body)
        self._loop_body(instruction, advance, after)
        function.do(Opcode.Branch, header)
        function.begin(after)

    def _loop_body(self, instruction: Instruction, advance: int, after: int) -> None:
        self.ends.append(after)
        self.block(instruction.blocks[0])
        self.ends.pop()
        self.function.do(Opcode.Branch, advance)
        self.function.begin(advance)

    # Cooperative matrices

    def _shared_matrix(
        self, instruction: Instruction, stride: int, matrix: int | None = None
    ) -> int | None:
        memory = instruction.operands[0]
        pointer = self._pointer(instruction)
        layout = (self.module.number(bool(instruction.attribute)), stride)
        if matrix is None:
            access = self._access(memory, instruction, MemoryAccess.MakePointerVisible)
            opcode = Opcode.CooperativeMatrixLoadKHR
            return self._make(opcode, instruction, pointer, *layout, *access)
        access = self._access(memory, instruction, MemoryAccess.MakePointerAvailable)
        self.function.do(Opcode.CooperativeMatrixStoreKHR, pointer, matrix, *layout, *access)
        return None
