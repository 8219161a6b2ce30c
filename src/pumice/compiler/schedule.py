"""A plan for one shape: its kernels sorted into levels, and its tensors laid out by lifetime."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pumice.compiler.lowering import Step
from pumice.compiler.plan import Call, Chosen, Plan
from pumice.core.ranges import Ranges, aligned
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Scalar
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Place, Region

Block = tuple[Place, int]

_BLOCK_BYTES = 1 << 30


class Task(NamedTuple):
    step: Step
    chosen: Chosen
    call: Call
    tensors: list[int]


@dataclass(frozen=True)
class Transfer:
    source: int
    target: int


class Arena:
    """Lays tensors out in blocks, since a driver caps the size of one allocation."""

    def __init__(self, lengths: Sequence[int], largest: int) -> None:
        self._lengths, self._largest = lengths, min(largest, _BLOCK_BYTES)
        self._ranges: dict[Block, Ranges] = {}
        self.spots: dict[int, tuple[Block, int]] = {}
        self.blocks: dict[Block, int] = {}
        """The bytes that each block needs."""

    def place(self, tensor: int, place: Place) -> None:
        length, number = aligned(self._lengths[tensor]), 0
        while True:
            block = (place, number)
            if block not in self._ranges:
                self._ranges[block] = Ranges(max(self._largest, length))
            if (offset := self._ranges[block].take(length)) is not None:
                break
            number += 1
        self.spots[tensor] = block, offset
        self.blocks[block] = max(self.blocks.get(block, 0), offset + length)

    def release(self, tensor: int) -> None:
        block, offset = self.spots[tensor]
        self._ranges[block].give_back(offset, self._lengths[tensor])


class Schedule:
    def __init__(self, plan: Plan, bindings: Bindings) -> None:
        self.plan = plan
        self.lengths = plan.measure(bindings)
        self.levels: list[list[Task | Transfer]] = []
        self._written: dict[int, int] = {}
        self._last_used: dict[int, int] = {}
        self.arena = Arena(self.lengths, plan.device.features.max_allocation)

        # What the host writes or reads lies in its own memory for the whole call.
        staged = not plan.device.features.unified_memory
        self.inputs = {i: self._on_host(n, staged) for i, n in plan.inputs.items()}
        self.results = {n: self._on_host(n, staged) for n in plan.results if n is not None}
        for flag in plan.flags:
            self.arena.place(flag, Place.HOST)

        for position, tensor in plan.inputs.items() if staged else ():
            self._add(Transfer(self.inputs[position], tensor), [], [tensor])
        self._add_kernels(plan.choose(bindings))
        last = len(self.levels)
        for tensor, copy in self.results.items() if staged else ():
            self._add(Transfer(tensor, copy), [tensor], [], last)
        self._lay_out()

    def _new_tensor(self, length: int) -> int:
        self.lengths.append(length)
        return len(self.lengths) - 1

    def _on_host(self, tensor: int, staged: bool) -> int:
        tensor = self._new_tensor(self.lengths[tensor]) if staged else tensor
        if tensor not in self.arena.spots:
            self.arena.place(tensor, Place.HOST)
        return tensor

    def _add_kernels(self, choices: dict[int, Chosen]) -> None:
        for step, slots in zip(self.plan.steps, self.plan.slots, strict=True):
            chosen = choices[id(step.template)]
            scratch = self._new_tensor(chosen.scratch_bytes) if chosen.scratch_bytes else -1
            for call in chosen.calls:
                tensors = [slots[key] if isinstance(key, int) else scratch for key in call.buffers]
                kernel = call.program.kernel
                reads, writes = (
                    [tensors[i] for i in part] for part in (kernel.reads, kernel.writes)
                )
                self._add(Task(step, chosen, call, tensors), reads, writes)

    def _add(
        self, work: Task | Transfer, reads: list[int], writes: list[int], level: int = 0
    ) -> None:
        """Put `work` in the first level after all that it reads."""
        level = max(level, 0, *(self._written.get(tensor, -1) + 1 for tensor in reads))
        if level == len(self.levels):
            self.levels.append([])
        self.levels[level].append(work)
        for tensor in writes:
            self._written[tensor] = level
        for tensor in (*reads, *writes):
            self._last_used[tensor] = max(level, self._last_used.get(tensor, 0))

    def _lay_out(self) -> None:
        born, dying = defaultdict(list), defaultdict(list)
        for tensor, level in self._written.items():
            if tensor not in self.arena.spots:
                born[level].append(tensor)
                dying[self._last_used[tensor]].append(tensor)
        for level in range(len(self.levels)):
            for tensor in born[level]:
                self.arena.place(tensor, Place.DEVICE)
            for tensor in dying[level]:
                self.arena.release(tensor)

    def regions(self, blocks: dict[Block, Buffer]) -> dict[int, Region]:
        regions = {n: Region(held, 0, held.size, n) for n, held in self.plan.constants.items()}
        for tensor, (block, offset) in self.arena.spots.items():
            regions[tensor] = Region(blocks[block], offset, self.lengths[tensor], tensor)
        return regions

    def commands(self, regions: dict[int, Region]) -> list[Level]:
        def command(work: Task | Transfer) -> Dispatch | Copy:
            if isinstance(work, Transfer):
                return Copy(regions[work.source], regions[work.target])
            call, constants = work.call, work.step.scalars
            scalars = [constants[x.position] if isinstance(x, Scalar) else x for x in call.scalars]
            return Dispatch(call.program, [regions[n] for n in work.tensors], scalars, call.groups)

        return [[command(work) for work in level] for level in self.levels]
