"""The interpreter's memory, which checks each access: for bounds and, if shared, for races."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.core.errors import KernelError, OutOfRangeError
from pumice.ir.kernel import Instruction, Op
from pumice.ir.types import Memory, dtype_of, width_of

_NOBODY, _SEVERAL = -1, -2
_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_CONFLICTS = {
    Op.LOAD: (Op.STORE, Op.ATOMIC),
    Op.STORE: (Op.STORE, Op.ATOMIC, Op.LOAD),
    Op.ATOMIC: (Op.STORE, Op.LOAD),
}
_VERBS = {Op.LOAD: "reads", Op.STORE: "writes", Op.ATOMIC: "atomically changes"}


class _History:
    """For each element of a shared array, who has done what to it since the last barrier."""

    def __init__(self, groups: int, length: int) -> None:
        self._groups = groups
        self._threads = {op: np.full(groups * length, _NOBODY, np.int32) for op in _CONFLICTS}
        self._sites = {op: np.zeros(groups * length, np.int32) for op in _CONFLICTS}
        self._instructions: dict[Instruction, int] = {}
        self._is_set = np.zeros(groups * length, bool)

    def forget(self, groups: NDArray) -> None:
        for threads in self._threads.values():
            threads.reshape(self._groups, -1)[groups] = _NOBODY

    def note(self, instruction: Instruction, spots: NDArray, threads: NDArray, values: Any) -> None:
        """`values` is what a store puts there, and what it finds there afterwards."""
        op = instruction.op
        if op is not Op.STORE and not self._is_set[spots].all():
            raise KernelError(f"shared memory is read before it is written, at {instruction.place}")
        for other in _CONFLICTS[op]:
            earlier = self._threads[other][spots]
            if (clashes := (earlier != _NOBODY) & (earlier != threads)).any():
                site = self._sites[other][spots[clashes.argmax()]]
                raise _race(instruction, list(self._instructions)[site])
        if op is Op.STORE and values[0].tobytes() != values[1].tobytes():
            raise _race(instruction, instruction)
        record = self._threads[op]
        earlier = record[spots]
        record[spots] = threads
        shared = (record[spots] != threads) | (earlier != _NOBODY) & (earlier != threads)
        record[spots[shared]] = _SEVERAL
        self._sites[op][spots] = self._instructions.setdefault(instruction, len(self._instructions))
        self._is_set[spots] = True


def _race(one: Instruction, other: Instruction) -> KernelError:
    return KernelError(
        f"a race in shared memory: one thread {_VERBS[one.op]} an element at {one.place}\n"
        f"and, with no barrier between, another {_VERBS[other.op]} it at {other.place}"
    )


class Memories:
    """A shared array is those of all groups end to end, and a local one those of all threads."""

    def __init__(self, buffers: Sequence[NDArray], groups: range, threads: int) -> None:
        self._buffers, self._groups, self._threads = buffers, len(groups), threads
        self._count = len(groups) * threads
        self._histories: dict[Instruction, _History] = {}

    def barrier(self, groups: NDArray) -> None:
        for history in self._histories.values():
            history.forget(groups)

    def run(self, instruction: Instruction, operands: list[Any], active: NDArray) -> Any:
        if instruction.op in _CONFLICTS:
            return self._access(instruction, operands, active)
        if instruction.op is Op.BUFFER:
            return self._buffers[instruction.attribute]
        memory, is_shared = instruction.result, instruction.op is Op.SHARED
        assert isinstance(memory, Memory) and memory.length
        if is_shared:
            self._histories[instruction] = _History(self._groups, memory.length)
        count = memory.length * (self._groups if is_shared else self._count)
        return np.zeros(count * width_of(memory.element), dtype_of(memory))

    def _access(self, instruction: Instruction, operands: list[Any], active: NDArray) -> Any:
        (owner, *_), (memory, index, *rest), op = instruction.operands, operands, instruction.op
        moved = instruction.operands[2].result if op is Op.STORE else instruction.result
        tail = () if (width := width_of(moved)) == 1 else (width,)
        memory = memory[: len(memory) // width * width].view(dtype_of(moved)).reshape(-1, *tail)
        length = getattr(owner.result, "length", None) or len(memory)
        if owner.op is Op.LOCAL and len(index) == 1 and index[0] < length:  # a variable, mostly
            own = memory.reshape(length, self._count, *tail)[index[0]]
            if op is Op.LOAD:
                return own.copy()
            return np.copyto(own, rest[0], where=active.reshape(-1, *[1] * len(tail)))

        lanes = np.flatnonzero(active & rest.pop() if op is Op.LOAD and rest else active)
        spots, *values = (
            np.broadcast_to(x, (self._count, *x.shape[1:]))[lanes] for x in (index, *rest)
        )
        if len(spots) and spots.max() >= length:
            raise OutOfRangeError(f"an access is out of bounds at {instruction.place}")
        if owner.op is Op.LOCAL:
            spots = spots.astype(np.intp) * self._count + lanes
        elif owner.op is Op.SHARED:
            spots = lanes // self._threads * length + spots

        result = np.zeros((self._count, *tail), memory.dtype)
        if op is Op.STORE:
            memory[spots] = values[0]
        elif op is Op.LOAD:
            result[lanes] = memory[spots]
        elif instruction.attribute == "compare":
            result[lanes] = _compare_exchange(memory, spots, *values)
        else:
            result[lanes] = _in_turn(instruction.attribute, memory, spots, *values)
        if owner.op is Op.SHARED:
            self._histories[owner].note(instruction, spots, lanes, (*values, memory[spots]))
        return result


def _in_turn(name: str, memory: NDArray, spots: NDArray, values: NDArray) -> NDArray:
    """The threads that want one element have it one after another. Gives what each found."""
    order = np.argsort(spots, kind="stable")
    spots, after = spots[order], values[order]
    is_first = np.insert(spots[1:] != spots[:-1], 0, True)
    if name in _COMBINE:
        after[is_first] = _COMBINE[name](memory[spots[is_first]], after[is_first])
        reach = 1
        while (same := spots[reach:] == spots[:-reach]).any():
            joined = _COMBINE[name](after[:-reach], after[reach:])
            after[reach:], reach = np.where(same, joined, after[reach:]), 2 * reach
    found = np.empty_like(after)
    found[order] = np.where(is_first, memory[spots], np.roll(after, 1))
    is_last = np.roll(is_first, -1)
    memory[spots[is_last]] = after[is_last]
    return found


def _compare_exchange(memory: NDArray, spots: NDArray, new: NDArray, expected: NDArray) -> NDArray:
    """Those that would fail go first. One succeeds for each element, and the rest look again."""
    found, waiting = np.empty_like(new), np.arange(len(spots))
    while len(waiting):
        found[waiting] = memory[spots[waiting]]
        waiting = waiting[(found[waiting] == expected[waiting]) & (found[waiting] != new[waiting])]
        winners = np.unique(spots[waiting], return_index=True)[1]
        memory[spots[waiting[winners]]] = new[waiting[winners]]
        waiting = np.delete(waiting, winners)
    return found
