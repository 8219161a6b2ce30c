"""A plan for one shape: its kernels sorted into levels, and its tensors laid out by lifetime."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from functools import cache, partial
from itertools import chain
from typing import NamedTuple, cast

from pumice.compiler.lower.formulas import StoredTensor
from pumice.compiler.lower.lowering import Loop, Step
from pumice.compiler.plan.arena import RESULTS, Arena, Block
from pumice.compiler.plan.calls import Call, Chosen, dispatch
from pumice.compiler.plan.levels import LevelBuilder, Task, Transfer
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.variants import Variant
from pumice.core import algebra
from pumice.core.dtypes import NDArray
from pumice.core.errors import UnsupportedError
from pumice.core.sizes import Bindings, term
from pumice.graph.value import Value
from pumice.kernels.specialization import symbols
from pumice.kernels.template import Scratch
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Place, Region

_MOST_PADDED_BYTES = 8 << 20
_MOST_STEPS = 1_000_000


class _Sized(NamedTuple):
    """A plan's kernels for this shape, and our tensor for each of its own."""

    choices: dict[int, Chosen]
    tensors: list[int]


def _count_steps(plan: Plan, bindings: Bindings) -> int:
    total = len(plan.steps)
    for loop, body in plan.bodies.items():
        total += algebra.evaluate(term(loop.repeat.count), bindings) * _count_steps(body, bindings)
        if total > _MOST_STEPS:
            raise UnsupportedError(
                f"{loop.origin}: its steps come to over {_MOST_STEPS:,} kernels, too many to record"
            )
    return total


def _awaited(choices: Mapping[int, Chosen]) -> list[Variant]:
    return [chosen.awaited for chosen in choices.values() if chosen.awaited]


class Schedule:
    """`device_inputs` and `device_outputs` give the positions of those that lie on the device.

    Its tensors are the plan's, then more: staging buffers, scratch, and each step of a loop.
    A `padded` one gives spare capacity to those that vary, so that it can be `resized`.
    One that `may_substitute` runs other variants in the place of those that are `awaited`.
    """

    def __init__(
        self,
        plan: Plan,
        bindings: Bindings,
        device_inputs: Collection[int],
        device_outputs: Collection[int],
        *,
        padded: bool = False,
        may_substitute: bool = False,
    ) -> None:
        self.plan, self._bindings, self._may_substitute = plan, bindings, may_substitute
        self.awaited: list[Variant] = []
        self.lengths: list[int] = []
        self._room: list[int] = []
        self.is_padded = padded and not plan.bodies
        self._staging: dict[int, int] = {}
        """For each staging buffer, its tensor."""
        self._steady: dict[Task | Transfer, Dispatch | Copy | None] = {}
        """The work that is the same at every size and placement, with its command once made."""
        self._builder = LevelBuilder()
        self.levels = self._builder.levels
        self.constants: dict[int, StoredTensor] = {}
        self.flags: dict[int, Value] = {}
        self.arena = Arena(self._room, plan.device.features.max_allocation)
        self._sized: dict[Plan, _Sized] = {}
        _count_steps(plan, bindings)
        sized = self._size(plan)

        results = [(i, n) for i, n in enumerate(plan.results) if n is not None]
        self.device_inputs = {i: n for i, n in plan.inputs.items() if i in device_inputs}
        self.device_outputs = dict.fromkeys(n for i, n in results if i in device_outputs)
        self.inputs = {
            i: self._on_host(n) for i, n in plan.inputs.items() if i not in device_inputs
        }
        wanted = dict.fromkeys(n for i, n in results if i not in device_outputs)
        self.results = {n: self._on_host(n) for n in wanted}
        for staging in self.results.values():
            self.arena.place_result(staging)
        for position, staging in self.inputs.items():
            self.arena.place(staging, Place.HOST)
            if staging != (tensor := plan.inputs[position]):
                self._builder.add(Transfer(staging, tensor), [], [tensor])
        self._add_steps(plan, sized, sized.tensors, floor=0)
        last = len(self.levels)
        for tensor, staging in self.results.items():
            if staging != tensor:
                self._builder.add(Transfer(tensor, staging), [tensor], [], last)
        self._lay_out()
        if self.is_padded:
            self._steady = dict.fromkeys(filter(self._is_steady, chain(*self.levels)))

    @property
    def device_output_bytes(self) -> int:
        return sum(self.lengths[tensor] for tensor in self.device_outputs)

    @property
    def is_outdated(self) -> bool:
        return bool(self.awaited) and not any(
            x.is_urgent and x.spills is None for x in self.awaited
        )

    def resized(self, bindings: Bindings) -> "Schedule | None":
        """The same levels and layout for another shape, if that fits and runs the same kernels."""
        if not self.is_padded:
            return None
        lengths, old = self.plan.measure(bindings), self._sized[self.plan].choices
        choices = self.plan.choose(bindings, max(lengths, default=0), may_substitute=True)
        calls: dict[int, tuple[Chosen, Call]] = {}
        for key, chosen in choices.items():
            if [x.program for x in chosen.calls] != [x.program for x in old[key].calls]:
                return None
            calls.update(
                (id(a), (chosen, b)) for a, b in zip(old[key].calls, chosen.calls, strict=True)
            )
        lengths += self.lengths[len(lengths) :]
        for staging, tensor in self._staging.items():
            lengths[staging] = lengths[tensor]

        def resize(work: Task | Transfer) -> Task | Transfer:
            if isinstance(work, Transfer) or work in self._steady:
                return work
            chosen, call = calls[id(work.call)]
            for key, tensor in zip(call.buffers, work.tensors, strict=True) if call.scratch else ():
                if isinstance(key, Scratch) and key.writes:
                    lengths[tensor] = call.scratch[key.name]
            return Task(work.step, chosen, call, work.tensors)

        other = copy(self)
        other.awaited = _awaited(choices)
        other.levels = [[resize(work) for work in level] for level in self.levels]
        other.lengths, other._sized = lengths, {self.plan: _Sized(choices, [])}
        return other if all(lengths[n] <= self._room[n] for n in self.arena.spots) else None

    def _new_tensor(self, length: int, *, varies: bool = False) -> int:
        grows = varies and self.is_padded and length <= _MOST_PADDED_BYTES
        self.lengths.append(length)
        self._room.append(2 * length if grows else length)
        return len(self.lengths) - 1

    def _size(self, plan: Plan) -> _Sized:
        if plan not in self._sized:
            lengths = plan.measure(self._bindings)
            tensors = [
                self._new_tensor(length, varies=not isinstance(term_, int))
                for length, term_ in zip(lengths, plan.lengths, strict=True)
            ]
            choices = plan.choose(
                self._bindings, max(lengths, default=0), may_substitute=self._may_substitute
            )
            self.awaited += _awaited(choices)
            self._sized[plan] = _Sized(choices, tensors)
            self.constants.update((tensors[n], key) for n, key in plan.constants.items())
            for number, indexing in plan.flags.items():
                self.flags[tensors[number]] = indexing
                self.arena.place(tensors[number], Place.HOST)
        return self._sized[plan]

    def _on_host(self, tensor: int) -> int:
        """What the host writes or reads lies in its own memory for the whole call."""
        if not self.plan.device.features.unified_memory or tensor in self.device_outputs:
            varies = not isinstance(self.plan.lengths[tensor], int)
            self._staging[staging := self._new_tensor(self.lengths[tensor], varies=varies)] = tensor
            return staging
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
        varies = self.is_padded and bool(symbols(step.template))
        new_scratch = partial(self._new_tensor, varies=varies)
        return self._builder.add_calls(step, chosen, slots, new_scratch, floor)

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
                    self._builder.add(Transfer(source, target, offset), [source], [target])
        return floor

    def _lay_out(self) -> None:
        born, dying = defaultdict(list), defaultdict(list)
        for tensor, level in self._builder.first_written.items():
            if tensor not in self.arena.spots and tensor not in self.device_outputs:
                born[level].append(tensor)
                dying[self._builder.last_used[tensor]].append(tensor)
        for level in range(len(self.levels)):
            for tensor in born[level]:
                self.arena.place(tensor, Place.DEVICE)
            for tensor in dying[level]:
                self.arena.release(tensor)

    def _is_steady(self, work: Task | Transfer) -> bool:
        def stays(tensor: int) -> bool:
            spot, lengths = self.arena.spots.get(tensor), self.plan.lengths
            is_fixed = tensor >= len(lengths) or isinstance(lengths[tensor], int)
            return tensor in self.constants or (
                is_fixed and spot is not None and spot[0] != RESULTS
            )

        is_fixed = isinstance(work, Task) and not symbols(work.step.template)
        return is_fixed and all(map(stays, cast(Task, work).tensors))

    def results_in(self, memory: NDArray) -> dict[int, NDArray]:
        """The bytes of each tensor that lies in the block of results, if that is `memory`."""
        spots = ((n, *self.arena.spots[staging]) for n, staging in self.results.items())
        return {n: memory[at : at + self.lengths[n]] for n, block, at in spots if block == RESULTS}

    def commands(
        self, blocks: Mapping[Block, Buffer], external: Mapping[int, Buffer]
    ) -> Iterator[Level]:
        """`external` has the buffer of each input and output that lies on the device."""
        spots, lengths, steady = self.arena.spots, self.lengths, self._steady

        @cache
        def region(n: int) -> Region:
            if (spot := spots.get(n)) is not None:
                return Region(blocks[spot[0]], spot[1], lengths[n], n)
            return Region(external.get(n) or self.plan.buffers[self.constants[n]], 0, lengths[n], n)

        def command(work: Task | Transfer) -> Dispatch | Copy:
            if isinstance(work, Transfer):
                return Copy(region(work.source), region(work.target), work.offset)
            made = dispatch(work.step, work.call, list(map(region, work.tensors)))
            if work in steady:
                steady[work] = made
            return made

        return ([steady.get(work) or command(work) for work in level] for level in self.levels)
