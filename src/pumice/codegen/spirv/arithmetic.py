"""The instructions that compute a value from other values."""

import numpy as np

from pumice.codegen.spirv.grammar import Capability, Decoration, Glsl, Opcode, PackedFormat
from pumice.codegen.spirv.module import SpirvFunction, is_packed
from pumice.core.dtypes import FLOAT16, FLOAT32, INT32, UINT32, DType
from pumice.ir.kernel import Instruction, Op
from pumice.ir.types import Matrix, VectorType, dtype_of

_OPCODES: dict[Op, dict[str, Opcode]] = {  # by the kinds of dtype that each one takes
    Op.ADD: {"iu": Opcode.IAdd, "f": Opcode.FAdd},
    Op.SUBTRACT: {"iu": Opcode.ISub, "f": Opcode.FSub},
    Op.MULTIPLY: {"iu": Opcode.IMul, "f": Opcode.FMul},
    Op.DIVIDE: {"i": Opcode.SDiv, "u": Opcode.UDiv, "f": Opcode.FDiv},
    Op.REMAINDER: {"u": Opcode.UMod},
    Op.NEGATE: {"iu": Opcode.SNegate, "f": Opcode.FNegate},
    Op.AND: {"b": Opcode.LogicalAnd, "iu": Opcode.BitwiseAnd},
    Op.OR: {"b": Opcode.LogicalOr, "iu": Opcode.BitwiseOr},
    Op.XOR: {"b": Opcode.LogicalNotEqual, "iu": Opcode.BitwiseXor},
    Op.NOT: {"b": Opcode.LogicalNot, "iu": Opcode.Not},
    Op.SHIFT_LEFT: {"iu": Opcode.ShiftLeftLogical},
    Op.SHIFT_RIGHT: {"i": Opcode.ShiftRightArithmetic, "u": Opcode.ShiftRightLogical},
    Op.EQUAL: {"b": Opcode.LogicalEqual, "iu": Opcode.IEqual, "f": Opcode.FOrdEqual},
    Op.LESS: {"i": Opcode.SLessThan, "u": Opcode.ULessThan, "f": Opcode.FOrdLessThan},
    Op.LESS_EQUAL: {
        "i": Opcode.SLessThanEqual,
        "u": Opcode.ULessThanEqual,
        "f": Opcode.FOrdLessThanEqual,
    },
    Op.SELECT: {"b": Opcode.Select},
    Op.BITCAST: {"iuf": Opcode.Bitcast},
}
_LIBRARY = {
    Op.FMA: Glsl.Fma,
    Op.CLAMP: Glsl.NClamp,
    Op.SQRT: Glsl.Sqrt,
    Op.EXP2: Glsl.Exp2,
    Op.LOG2: Glsl.Log2,
    Op.FLOOR: Glsl.Floor,
}
_CONVERSIONS = {
    "ff": Opcode.FConvert,
    "fi": Opcode.ConvertFToS,
    "fu": Opcode.ConvertFToU,
    "if": Opcode.ConvertSToF,
    "uf": Opcode.ConvertUToF,
}
_CONTRACTIBLE = {Opcode.FAdd, Opcode.FSub, Opcode.FMul, Opcode.FDiv}


def opcode_for(op: Op, dtype: DType) -> Opcode:
    return next(opcode for kinds, opcode in _OPCODES[op].items() if dtype.kind in kinds)


def compute(
    function: SpirvFunction,
    instruction: Instruction,
    operands: list[int],
    glsl: int,
    is_strict: bool,
) -> int:
    module = function.module
    result = module.type(instruction.result)
    source = instruction.operands[0].result
    match instruction.op:
        case Op.PACK:
            return _pack(function, instruction, operands)
        case Op.EXTRACT:
            return _extract(function, instruction, operands[0])
        case Op.BITCAST if module.type(source) == result:
            return operands[0]
        case Op.MULTIPLY_HIGH:
            halves = module.declare(Opcode.TypeStruct, result, result)
            product = function.make(Opcode.UMulExtended, halves, *operands)
            return function.make(Opcode.CompositeExtract, result, product, 1)
        case Op.LEADING_ZEROS:
            highest = function.make(Opcode.ExtInst, result, glsl, Glsl.FindUMsb, *operands)
            return function.make(Opcode.ISub, result, module.number(31), highest)
        case Op.DOT if dtype_of(instruction.result) == INT32:
            module.require(Capability.DotProduct, "SPV_KHR_integer_dot_product")
            module.require(Capability.DotProductInput4x8BitPacked)
            packing = PackedFormat.PackedVectorFormat4x8Bit
            dot = function.make(Opcode.SDot, result, *operands[:2], packing)
            return function.make(Opcode.IAdd, result, dot, operands[2])
        case Op.DOT:
            capability = Capability.DotProductFloat16AccFloat32VALVE
            module.require(capability, "SPV_VALVE_mixed_float_dot_product")
            pair = module.type(VectorType(FLOAT16, 2))
            pairs = [function.make(Opcode.Bitcast, pair, word) for word in operands[:2]]
            return function.make(Opcode.FDot2MixAcc32VALVE, result, *pairs, operands[2])
        case op if op in _LIBRARY:
            return function.make(Opcode.ExtInst, result, glsl, _LIBRARY[op], *operands)
        case Op.CAST if isinstance(source, Matrix):
            module.require(Capability.CooperativeMatrixConversionsNV, "SPV_NV_cooperative_matrix2")
            opcode = Opcode.FConvert
        case Op.CAST:
            kinds = dtype_of(source).kind + dtype_of(instruction.result).kind
            if kinds not in _CONVERSIONS:
                return _resize(
                    function, operands[0], dtype_of(source), dtype_of(instruction.result)
                )
            opcode = _CONVERSIONS[kinds]
        case op:
            opcode = opcode_for(op, dtype_of(source))
    value = function.make(opcode, result, *operands)
    if is_strict and opcode in _CONTRACTIBLE:
        module.decorate(value, Decoration.NoContraction)
    return value


def is_unsigned_to_float(cast: Instruction) -> bool:
    return (dtype_of(cast.operands[0].result), dtype_of(cast.result)) == (UINT32, FLOAT32)


def float_by_halves(function: SpirvFunction, word: int) -> int:
    """Each half of a uint32 converts exactly, so only their sum is rounded."""
    module, make = function.module, function.make
    unsigned, single = module.type(UINT32), module.type(FLOAT32)
    high = make(Opcode.ShiftRightLogical, unsigned, word, module.number(16))
    low = make(Opcode.BitwiseAnd, unsigned, word, module.number(0xFFFF))
    high, low = (make(Opcode.ConvertUToF, single, half) for half in (high, low))
    return make(
        Opcode.FAdd, single, make(Opcode.FMul, single, high, module.number(2**16, FLOAT32)), low
    )


def _resize(function: SpirvFunction, value: int, source: DType, target: DType) -> int:
    """Convert between integers. The source's signedness decides how it is extended."""
    module = function.module
    if source.itemsize != target.itemsize:
        opcode = Opcode.SConvert if source.kind == "i" else Opcode.UConvert
        source = np.dtype(f"{source.kind}{target.itemsize}")
        value = function.make(opcode, module.type(source), value)
    return value if source == target else function.make(Opcode.Bitcast, module.type(target), value)


def _pack(function: SpirvFunction, instruction: Instruction, lanes: list[int]) -> int:
    module, dtype = function.module, dtype_of(instruction.result)
    if isinstance(instruction.result, Matrix):
        type_ = module.type(instruction.result)
        matrix = function.make(Opcode.CompositeConstruct, type_, lanes[0])
        for i, lane in enumerate(lanes[1:], 1):
            matrix = function.make(Opcode.CompositeInsert, type_, lane, matrix, i)
        return matrix
    if is_packed(instruction.result):
        count = 4 // dtype.itemsize
        part, word = module.type(VectorType(dtype, count)), module.type(UINT32)
        parts = [
            function.make(Opcode.CompositeConstruct, part, *lanes[start : start + count])
            for start in range(0, len(lanes), count)
        ]
        lanes = [function.make(Opcode.Bitcast, word, value) for value in parts]
    return function.make(Opcode.CompositeConstruct, module.type(instruction.result), *lanes)


def _extract(function: SpirvFunction, instruction: Instruction, vector: int) -> int:
    module, dtype, lane = function.module, dtype_of(instruction.result), instruction.attribute
    if is_packed(instruction.operands[0].result):
        count = 4 // dtype.itemsize
        word = function.make(Opcode.CompositeExtract, module.type(UINT32), vector, lane // count)
        vector = function.make(Opcode.Bitcast, module.type(VectorType(dtype, count)), word)
        lane %= count
    return function.make(Opcode.CompositeExtract, module.type(dtype), vector, lane)
