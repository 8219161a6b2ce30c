"""A plan for one shape: its kernels sorted into levels, and its tensors laid out by lifetime."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from pumice.compiler.lowering import Loop, Step
from pumice.compiler.plan import Call, Chosen, Plan
from pumice.core import algebra
from pumice.core.errors import UnsupportedError
from pumice.core.ranges import Ranges, aligned
from pumice.core.sizes import Bindings, term
from pumice.graph.value import Value
from pumice.kernels.formula import Scalar
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Place, Region

Block = tuple[Place, int]

_BLOCK_BYTES = 1 << 30
_MOST_STEPS = 1_000_000


class Task(NamedTuple):
    step: Step
    chosen: Chosen
    call: Call
    tensors: list[int]


@dataclass(frozen=True)
class Transfer:
    source: int
    target: int
    offset: int = 0


class _Sized(NamedTuple):
    """A plan's kernels for this shape, and our tensor for each of its own."""

    choices: dict[int, Chosen]
    tensors: list[int]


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


def _count_steps(plan: Plan, bindings: Bindings) -> int:
    total = len(plan.steps)
    for loop, body in plan.bodies.items():
        total += algebra.evaluate(term(loop.repeat.count), bindings) * _count_steps(body, bindings)
        if total > _MOST_STEPS:
            raise UnsupportedError(
                f"{loop.origin}: its steps come to over {_MOST_STEPS:,} kernels, too many to record"
            )
    return total


class Schedule:
    """`lent` names the inputs that are on the device already, and `resident` the outputs that stay.

    Its tensors are the plan's, then more: copies on the host, scratch, and each step of a loop.
    """

    def __init__(
        self, plan: Plan, bindings: Bindings, lent: Collection[int], resident: Collection[int]
    ) -> None:
        self.plan, self._bindings = plan, bindings
        self.lengths: list[int] = []
        self.levels: list[list[Task | Transfer]] = []
        self.constants: dict[int, Buffer] = {}
        self.flags: dict[int, Value] = {}
        self.arena = Arena(self.lengths, plan.device.features.max_allocation)
        self._sized: dict[Plan, _Sized] = {}
        self._born: dict[int, int] = {}
        self._written: dict[int, int] = {}
        self._last_used: dict[int, int] = {}
        _count_steps(plan, bindings)
        sized = self._size(plan)

        results = [(i, n) for i, n in enumerate(plan.results) if n is not None]
        self.lent = {i: n for i, n in plan.inputs.items() if i in lent}
        self.resident = dict.fromkeys(n for i, n in results if i in resident)
        self.inputs = {i: self._on_host(n) for i, n in plan.inputs.items() if i not in lent}
        self.results = {
            n: self._on_host(n) for n in {n: 0 for i, n in results if i not in resident}
        }
        for position, copy in self.inputs.items():
            if copy != (tensor := plan.inputs[position]):
                self._add(Transfer(copy, tensor), [], [tensor])
        self._add_steps(plan, sized, sized.tensors, floor=0)
        last = len(self.levels)
        for tensor, copy in self.results.items():
            if copy != tensor:
                self._add(Transfer(tensor, copy), [tensor], [], last)
        self._lay_out()

    def _new_tensor(self, length: int) -> int:
        self.lengths.append(length)
        return len(self.lengths) - 1

    def _size(self, plan: Plan) -> _Sized:
        if plan not in self._sized:
            lengths = plan.measure(self._bindings)
            tensors = [self._new_tensor(length) for length in lengths]
            choices = plan.choose(self._bindings, max(lengths, default=0))
            self._sized[plan] = _Sized(choices, tensors)
            self.constants.update((tensors[n], buffer) for n, buffer in plan.constants.items())
            for number, indexing in plan.flags.items():
                self.flags[tensors[number]] = indexing
                self.arena.place(tensors[number], Place.HOST)
        return self._sized[plan]

    def _on_host(self, tensor: int) -> int:
        """What the host writes or reads lies in its own memory for the whole call."""
        if not self.plan.device.features.unified_memory or tensor in self.resident:
            tensor = self._new_tensor(self.lengths[tensor])
        self.arena.place(tensor, Place.HOST)
        return tensor

    def _add_steps(self, plan: Plan, sized: _Sized, numbers: Sequence[int], floor: int) -> int:
        """`numbers` gives our tensor for each of the plan's. Returns the first level after all."""
        end = floor
        for step, slots in zip(plan.steps, plan.slots, strict=True):
            tensors = [numbers[slot] for slot in slots]
            if isinstance(step, Loop):
                end = max(end, self._add_loop(step, plan.bodies[step], tensors, floor))
            else:
                end = max(
                    end, self._add_calls(step, sized.choices[id(step.template)], tensors, floor)
                )
        return end

    def _add_calls(self, step: Step, chosen: Chosen, slots: list[int], floor: int) -> int:
        scratch: dict[str, int] = {}
        for call in chosen.calls:
            fresh = {name: self._new_tensor(length) for name, length in call.scratch.items()}
            tensors = [
                slots[key] if isinstance(key, int) else (fresh if key.writes else scratch)[key.name]
                for key in call.buffers
            ]
            kernel = call.program.kernel
            reads, writes = ([tensors[i] for i in part] for part in (kernel.reads, kernel.writes))
            level = self._add(Task(step, chosen, call, tensors), reads, writes, floor)
            scratch.update(fresh)
        return level + 1

    def _add_loop(self, loop: Loop, body: Plan, slots: list[int], floor: int) -> int:
        """Each step gets tensors of its own, so a state passes on without a copy."""
        repeat, sized = loop.repeat, self._size(body)
        given = slots[: len(repeat.parameters)]
        targets = dict(zip(loop.picks, slots[len(given) :], strict=True))
        results = cast(list[int], body.results)
        count = algebra.evaluate(term(repeat.count), self._bindings)
        shared = {*body.constants, *body.flags}
        for turn in range(count):
            numbers = [
                tensor if number in shared else self._new_tensor(self.lengths[tensor])
                for number, tensor in enumerate(sized.tensors)
            ]
            for position, number in body.inputs.items():
                numbers[number] = given[position]
            floor = self._add_steps(body, sized, numbers, floor)
            given[: repeat.states] = [numbers[number] for number in results[: repeat.states]]
            for position, target in targets.items():
                source, is_state = numbers[results[position]], position < repeat.states
                if not is_state or turn == count - 1:
                    offset = 0 if is_state else turn * self.lengths[source]
                    self._add(Transfer(source, target, offset), [source], [target])
        return floor

    def _add(
        self, work: Task | Transfer, reads: list[int], writes: list[int], level: int = 0
    ) -> int:
        """Put `work` in the first level after all that it reads, or writes more of."""
        touched = (*reads, *writes)
        level = max(level, 0, *(self._written.get(tensor, -1) + 1 for tensor in touched))
        if level == len(self.levels):
            self.levels.append([])
        self.levels[level].append(work)
        for tensor in writes:
            self._written[tensor] = level
            self._born.setdefault(tensor, level)
        for tensor in touched:
            self._last_used[tensor] = max(level, self._last_used.get(tensor, 0))
        return level

    def _lay_out(self) -> None:
        born, dying = defaultdict(list), defaultdict(list)
        for tensor, level in self._born.items():
            if tensor not in self.arena.spots and tensor not in self.resident:
                born[level].append(tensor)
                dying[self._last_used[tensor]].append(tensor)
        for level in range(len(self.levels)):
            for tensor in born[level]:
                self.arena.place(tensor, Place.DEVICE)
            for tensor in dying[level]:
                self.arena.release(tensor)

    def commands(self, blocks: Mapping[Block, Buffer], loans: Mapping[int, Buffer]) -> list[Level]:
        """`loans` has the buffer of each lent or resident tensor."""
        whole = {**self.constants, **loans}
        regions = {n: Region(buffer, 0, self.lengths[n], n) for n, buffer in whole.items()}
        for tensor, (block, offset) in self.arena.spots.items():
            regions[tensor] = Region(blocks[block], offset, self.lengths[tensor], tensor)

        def command(work: Task | Transfer) -> Dispatch | Copy:
            if isinstance(work, Transfer):
                return Copy(regions[work.source], regions[work.target], work.offset)
            call, constants = work.call, work.step.scalars
            scalars = [constants[x.position] if isinstance(x, Scalar) else x for x in call.scalars]
            tensors = [regions[n] for n in work.tensors]
            return Dispatch(call.program, tensors, scalars, call.groups, work.chosen.work)

        return [[command(work) for work in level] for level in self.levels]
