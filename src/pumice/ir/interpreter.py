"""Runs a kernel in NumPy, many workgroups at a time, and reports what a GPU would let pass.

All threads go through the instructions together, each under a mask. A value is an array with an
element for each thread, or one for all.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pumice.core.dtypes import FLOAT32, FLOAT64, UINT32, NDArray
from pumice.core.errors import KernelError
from pumice.ir.kernel import Block, Instruction, Kernel, Op
from pumice.ir.memories import Memories
from pumice.ir.types import bytes_of, dtype_of

_MOST_THREADS = 1 << 15
_MOST_BYTES = 32 << 20  # of the shared and local arrays of one batch


def _divide(a: NDArray, b: NDArray) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a: NDArray, b: NDArray, c: NDArray) -> Any:
    return (a.astype(FLOAT64) * b + c).astype(a.dtype) if a.dtype == FLOAT32 else a * b + c


ARITHMETIC: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.MULTIPLY_HIGH: lambda a, b: (a.astype(np.uint64) * b >> 32).astype(UINT32),
    Op.DIVIDE: _divide,
    Op.REMAINDER: operator.mod,
    Op.NEGATE: operator.neg,
    Op.FMA: _fma,
    Op.CLAMP: lambda x, least, greatest: np.fmin(np.fmax(x, least), greatest),
    Op.SQRT: np.sqrt,
    Op.EXP2: np.exp2,
    Op.LOG2: np.log2,
    Op.FLOOR: np.floor,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.EQUAL: operator.eq,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.SELECT: np.where,
}


def interpret(
    kernel: Kernel, buffers: Sequence[NDArray], scalars: Sequence[float], groups: int, subgroup: int
) -> None:
    """It changes the flat `buffers` that `kernel` writes."""
    own = sum(bytes_of(i.result) for i in kernel.body if i.op is Op.LOCAL) * kernel.threads
    room = _MOST_BYTES // (own + 8 * kernel.shared_bytes + 1)
    batch = max(1, min(_MOST_THREADS // kernel.threads, room))
    with np.errstate(all="ignore"):
        for first in range(0, groups, batch):
            run = _Batch(
                kernel, buffers, scalars, range(first, min(first + batch, groups)), subgroup
            )
            run.block(kernel.body, np.ones(run.count, bool))


class _Batch:
    def __init__(
        self,
        kernel: Kernel,
        buffers: Sequence[NDArray],
        scalars: Sequence[float],
        groups: range,
        subgroup: int,
    ) -> None:
        self.count, self._threads = len(groups) * kernel.threads, kernel.threads
        self._scalars, self._subgroup, self._first = scalars, subgroup, groups.start
        self._memories = Memories(buffers, groups, kernel.threads)
        self._lanes = np.arange(self.count, dtype=UINT32)
        self._values: dict[Instruction, Any] = {}

    def block(self, block: Block, active: NDArray) -> NDArray:
        """Returns the threads that have not left it by a `BREAK`."""
        values = self._values
        for instruction in block:
            operands = [values[operand] for operand in instruction.operands]
            match instruction.op:
                case Op.IF:
                    for arm, test in zip(
                        instruction.blocks, (operands[0], ~operands[0]), strict=True
                    ):
                        if arm and (chosen := active & test).any():
                            self.block(arm, chosen)
                case Op.FOR:
                    counter, stop, step = operands
                    going = active
                    while (going := going & (counter < stop)).any():
                        values[instruction] = counter
                        going, counter = self.block(instruction.blocks[0], going), counter + step
                case Op.LOOP:
                    going = active
                    while going.any():
                        going = self.block(instruction.blocks[0], going)
                case Op.BREAK:
                    if not (active := active & ~operands[0]).any():
                        break
                case _:
                    values[instruction] = self._compute(instruction, operands, active)
        return active

    def _compute(self, instruction: Instruction, operands: list[Any], active: NDArray) -> Any:
        match instruction.op:
            case op if op in ARITHMETIC:
                return ARITHMETIC[op](*operands)
            case Op.CONSTANT:
                return np.array([instruction.attribute], dtype_of(instruction.result))
            case Op.ARGUMENT:
                return np.array(
                    [self._scalars[instruction.attribute]], dtype_of(instruction.result)
                )
            case Op.THREAD:
                return self._lanes % self._threads
            case Op.GROUP:
                return self._lanes // self._threads + self._first
            case Op.CAST:
                return operands[0].astype(dtype_of(instruction.result))
            case Op.BITCAST:
                return np.ascontiguousarray(operands[0]).view(dtype_of(instruction.result))
            case Op.PACK:
                return np.stack(np.broadcast_arrays(*operands), -1)
            case Op.EXTRACT:
                return operands[0][:, instruction.attribute]
            case Op.SHUFFLE | Op.SHUFFLE_XOR:
                return self._shuffle(instruction, operands[0], operands[1], active)
            case Op.BARRIER:
                arrived = active.reshape(-1, self._threads)
                if (arrived.any(1) != arrived.all(1)).any():
                    raise KernelError(
                        f"only some threads of a group reach a barrier at {instruction.place}"
                    )
                return self._memories.barrier(arrived[:, 0])
        return self._memories.run(instruction, operands, active)

    def _shuffle(self, instruction: Instruction, x: NDArray, lane: NDArray, active: NDArray) -> Any:
        own, lane = self._lanes, lane % self._subgroup
        source = (
            own ^ lane if instruction.op is Op.SHUFFLE_XOR else own - own % self._subgroup + lane
        )
        present = active.reshape(-1, self._subgroup)
        if (present.any(1) != present.all(1)).any():
            raise KernelError(f"only some threads of a subgroup take part at {instruction.place}")
        return np.broadcast_to(x, self.count)[source]
