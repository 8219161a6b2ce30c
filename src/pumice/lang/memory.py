"""Tensors in device memory, and arrays that are shared by a workgroup or local to a thread."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from pumice.core import dtypes
from pumice.core.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT16,
    FLOAT32,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
)
from pumice.ir.kernel import Instruction, Op
from pumice.ir.types import Element, Memory, VectorType, dtype_of, vector, width_of
from pumice.lang.tracing import active, builder, features
from pumice.lang.value import Condition, IrValue, Number, Position, constant, select

_STORED_AS = {BOOL: UINT8, BFLOAT16: UINT16, **dict.fromkeys(dtypes.NARROW, UINT8)}


def rounded(value: IrValue, dtype: DType) -> IrValue:
    """A float32 rounded to the nearest 16-bit float, ties to even.

    It works on the bits because drivers drop a conversion that is converted back.
    """
    dropped = 16 if dtype == BFLOAT16 else 13
    bits = value.bitcast(UINT32)
    magnitude = bits & 0x7FFFFFFF
    result = magnitude + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1) >> dropped << dropped
    if dtype == FLOAT16:
        subnormal = (magnitude.bitcast(FLOAT32) + 0.5) - 0.5  # steps near 0.5 are float16's least
        result = select(magnitude < 0x38800000, subnormal.bitcast(UINT32), result)
        result = select(result > 0x477FE000, 0x7F800000, result)
    return select(magnitude > 0x7F800000, 0x7FC00000, result | bits & 0x80000000).bitcast(FLOAT32)


def _to_storage(value: IrValue, dtype: DType) -> IrValue:
    if dtype == BFLOAT16:
        return (rounded(value, dtype).bitcast(UINT32) >> 16).cast(UINT16)
    return value.cast(_STORED_AS.get(dtype, dtype))


def _from_storage(value: IrValue, dtype: DType) -> IrValue:
    if dtype == BFLOAT16:
        return (value.cast(UINT32) << 16).bitcast(FLOAT32)
    return value.cast(dtypes.carrier(dtype))


def reinterpreted(value: IrValue, source: DType, dtype: DType) -> IrValue:
    """The `dtype` whose bits are those that `value` has when stored as `source`."""
    bits, stored = _to_storage(value, source), _STORED_AS.get(dtype, dtype)
    return _from_storage(bits if bits.dtype == stored else bits.bitcast(stored), dtype)


def pack(lanes: Sequence[IrValue]) -> IrValue:
    if len(lanes) == 1:
        return lanes[0]
    type_ = VectorType(lanes[0].dtype, len(lanes))
    return IrValue(builder().pure(Op.PACK, type_, *(lane.instruction for lane in lanes)))


def unpack(value: IrValue) -> list[IrValue]:
    whole = value.instruction
    if not isinstance(whole.type, VectorType):
        return [value]
    lanes = range(whole.type.width)
    return [IrValue(builder().pure(Op.EXTRACT, value.dtype, whole, attribute=i)) for i in lanes]


def word(position: Position) -> Instruction:
    return constant(position, UINT32).instruction


def address(position: Position) -> Instruction:
    """A driver takes an index of 32 bits as signed, and may scale it to bytes in as few."""
    return constant(position, UINT32).cast(UINT64 if features().far else UINT32).instruction


@dataclass(frozen=True)
class GlobalTensor:
    """A flat buffer. Values have its working dtype."""

    buffer: Instruction
    dtype: DType
    changes: bool = False
    """Whether the kernel reads it between writes. Otherwise it either reads or writes."""

    def load(
        self, index: Position, width: int = 1, mask: Condition = True, fill: IrValue | None = None
    ) -> list[IrValue]:
        """The `index`-th run of `width` elements. Where `mask` is false: `fill` or 0, any index."""
        test = constant(mask, BOOL).instruction
        masks = [] if test.op is Op.CONSTANT and test.attribute else [test]
        # On a GPU, each of many loads under branches would wait for the last.
        if masks and width == 1 and not features().lanes:
            return [select(mask, self.load(select(mask, index, 0))[0], 0 if fill is None else fill)]
        if masks and fill is not None:
            if self.dtype in features().emulated:
                return [select(mask, lane, fill) for lane in self.load(index, width, mask)]
            masks.append(pack([_to_storage(fill, self.dtype)] * width).instruction)
        type_ = vector(dtype_of(self.buffer.result), width)
        make = builder().emit if self.changes else builder().pure
        loaded = IrValue(make(Op.LOAD, type_, self.buffer, address(index), *masks))
        return [_from_storage(lane, self.dtype) for lane in unpack(loaded)]

    def prefetch(self, index: Position) -> None:
        """On a CPU, ask for its cache line. It may lie past the end."""
        builder().emit(Op.PREFETCH, None, self.buffer, address(index))

    def store(self, index: Position, lanes: Sequence[IrValue]) -> None:
        value = pack([_to_storage(lane, self.dtype) for lane in lanes])
        builder().emit(Op.STORE, None, self.buffer, address(index), value.instruction)


def tensor(key: Hashable, dtype: DType) -> GlobalTensor:
    """A buffer that each launch supplies, under `key`."""
    trace = active.get()
    if key not in trace.buffers:
        trace.buffers[key] = trace.builder.buffer(_STORED_AS.get(dtype, dtype))
    return GlobalTensor(trace.buffers[key], dtype)


@dataclass(frozen=True)
class ScratchArray:
    memory: Instruction
    element: Element
    length: int

    def __getitem__(self, index: Position) -> IrValue:
        return IrValue(builder().emit(Op.LOAD, self.element, self.memory, word(index)))

    def __setitem__(self, index: Position, value: Number) -> None:
        stored = constant(value, dtype_of(self.element)).instruction
        builder().emit(Op.STORE, None, self.memory, word(index), stored)

    def assign(self, values: Sequence[IrValue]) -> None:
        for index, value in enumerate(values):
            self[index] = value

    def lanes(self, start: Position, count: int) -> list[IrValue]:
        """Scalars from the `start`-th run of `count`, whatever the array's own vector width."""
        steps = count // width_of(self.element)
        return [lane for i in range(steps) for lane in unpack(self[start * steps + i])]


def shared(element: Element, length: int) -> ScratchArray:
    return ScratchArray(builder().emit(Op.SHARED, Memory(element, length)), element, length)


def local(element: Element, length: int = 1) -> ScratchArray:
    """It stays in registers as long as every index is known while compiling."""
    return ScratchArray(builder().emit(Op.LOCAL, Memory(element, length)), element, length)
