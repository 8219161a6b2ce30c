"""A plan for a bucket of sizes: its kernels in levels, and its tensors laid out by lifetime."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

from pumice.compiler.lower.formulas import StoredTensor
from pumice.compiler.lower.lowering import Loop
from pumice.compiler.plan.arena import Arena, Block
from pumice.compiler.plan.calls import Call, dispatch
from pumice.compiler.plan.capacities import Capacities
from pumice.compiler.plan.choosing import Choices
from pumice.compiler.plan.levels import LevelBuilder, Task, Transfer
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.variants import Variant
from pumice.core import algebra, pacing
from pumice.core.algebra import Term
from pumice.core.caching import cached_property
from pumice.core.errors import UnsupportedError
from pumice.core.sizes import Bindings, term, terms
from pumice.graph.value import Value
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Place, Region

_MOST_STEPS = 1_000_000
_MOST_ROWS = 65535  # of a grid that is folded into two axes


class Residence(NamedTuple):
    """Where a call's data lies, by position. All else comes from the host, or goes there."""

    device_inputs: tuple[int, ...] = ()
    device_outputs: frozenset[int] = frozenset()
    donated: frozenset[int] = frozenset()
    """The device inputs whose memory the call may write."""


def _count_steps(plan: Plan, bindings: Bindings) -> int:
    total = len(plan.steps)
    for loop, body in plan.bodies.items():
        total += algebra.evaluate(term(loop.repeat.count), bindings) * _count_steps(body, bindings)
        if total > _MOST_STEPS:
            raise UnsupportedError(
                f"{loop.origin}: its steps come to over {_MOST_STEPS:,} kernels, too many to record"
            )
    return total


def choose(plan: Plan, bindings: Bindings, *, may_substitute: bool = False) -> Choices:
    """The kernels for these sizes, those of its loops included."""
    largest = max(plan.measure(bindings), default=0)
    choices = plan.chooser.choose(bindings, largest, may_substitute=may_substitute)
    for body in plan.bodies.values():
        choices |= choose(body, bindings, may_substitute=may_substitute)
    return choices


class Schedule:
    """Its tensors are the plan's, then more: staging buffers, scratch, and each step of a loop.

    It serves all sizes that fit its `capacities`. A `padded` one leaves room for them to grow.
    """

    def __init__(
        self,
        plan: Plan,
        bindings: Bindings,
        choices: Choices,
        residence: Residence,
        *,
        padded: bool = False,
    ) -> None:
        self.plan, self.choices, self._bindings = plan, choices, bindings
        self.awaited: list[Variant] = [x.awaited for x in choices.values() if x.awaited]
        """The variants that others run in the place of."""
        features = plan.device.features
        self.capacities = Capacities(bindings, features, padded=padded, is_exact=bool(plan.bodies))
        self.lengths: list[Term] = []
        self.room: list[int] = []
        """The most bytes that each tensor may have."""
        self.arena = Arena(self.room, features.max_allocation)
        self.constants: dict[int, StoredTensor] = {}
        self.flags: dict[int, Value] = {}
        self._builder = LevelBuilder()
        self.levels = self._builder.levels
        self._versions: dict[int, int] = {}
        self._tensors: dict[Plan, list[int]] = {}
        self._calls: dict[Call, int] = {}
        """How often each runs."""
        _count_steps(plan, bindings)
        tensors = self._tensors_of(plan)
        for first, later in plan.chains.items():
            self._share(later[-1], first, later)

        results = [(i, n) for i, n in enumerate(plan.results) if n is not None]
        self.device_outputs = dict.fromkeys(n for i, n in results if i in residence.device_outputs)
        self.device_inputs: dict[int, int] = {}
        self.inputs: dict[int, int] = {}
        """Those from the host. Like `device_inputs`, it has the tensor that each is given in."""
        for position, tensor in plan.inputs.items():
            self._add_input(position, tensor, residence)
        wanted = dict.fromkeys(n for i, n in results if i not in residence.device_outputs)
        self.results = {n: self._on_host(n) for n in wanted}
        for staging in self.results.values():
            self.arena.place_result(staging)
        self._add_steps(plan, tensors, floor=0)
        last = len(self.levels)
        for tensor, staging in self.results.items():
            if staging != tensor:
                self._builder.add(Transfer(tensor, staging), [tensor], [], last)
        self.external = [*dict.fromkeys([*self.device_inputs.values(), *self.device_outputs])]
        """The tensors that outlive the call."""
        self._lay_out()
        blocks = self.arena.blocks.items()
        self.blocks = {place: {x: n for x, n in blocks if x[0] is place} for place in Place}
        self.stages = bool(self.blocks[Place.HOST])
        donated = set(self.device_inputs.values())
        self.fresh_outputs = [n for n in self.device_outputs if n not in donated]
        self.capacities.finish(plan.chooser.limits)

    @property
    def is_outdated(self) -> bool:
        return bool(self.awaited) and not any(
            x.is_urgent and x.spills is None for x in self.awaited
        )

    @property
    def output_bytes(self) -> int:
        """What a call allocates for the outputs that stay on the device."""
        return sum(self.capacities.add(self.lengths[tensor]) for tensor in self.fresh_outputs)

    @cached_property
    def measure(self) -> Callable[[Bindings], tuple[Sequence[Any], ...]]:
        """The shapes of the outputs; and the bytes of `fresh_outputs`, `inputs` and `results`."""
        shapes = tuple(terms(output.shape) for output in self.plan.outputs)
        tensors = self.fresh_outputs, self.inputs.values(), self.results.values()
        lengths = (tuple(self.lengths[n] for n in own) for own in tensors)
        return algebra.compiled((shapes, *lengths))

    def seconds(self, bindings: Bindings) -> float:
        """At the device's peak rates."""
        return sum(n * call.seconds(bindings) for call, n in self._calls.items())

    def _new_tensor(self, length: Term) -> int:
        self.lengths.append(length)
        self.room.append(self.capacities.add_length(length))
        return len(self.lengths) - 1

    def _tensors_of(self, plan: Plan) -> list[int]:
        if plan not in self._tensors:
            self._tensors[plan] = tensors = [*map(self._new_tensor, plan.lengths)]
            self.constants.update((tensors[n], key) for n, key in plan.constants.items())
            for number, indexing in plan.flags.items():
                self.flags[tensors[number]] = indexing
                self.arena.place(tensors[number], Place.HOST)
        return self._tensors[plan]

    def _share(self, home: int, first: int, later: Sequence[int]) -> None:
        self._builder.homes.update(dict.fromkeys([first, *later], home))
        self._versions.update((tensor, 1 + tensor) for tensor in later)

    def _add_input(self, position: int, tensor: int, residence: Residence) -> None:
        home = self._builder.homes.get(tensor)
        if position not in residence.device_inputs:
            self.inputs[position] = given = self._on_host(tensor)
            self.arena.place(given, Place.HOST)
        elif home is None or position in residence.donated:
            self.device_inputs[position], given = tensor if home is None else home, tensor
        else:
            self.device_inputs[position] = given = self._new_tensor(self.lengths[tensor])
        if given != tensor:
            self._builder.add(Transfer(given, tensor), [], [tensor])

    def _on_host(self, tensor: int) -> int:
        """What the host writes or reads lies in its own memory for the whole call."""
        is_shared = tensor in self.device_outputs or tensor in self._builder.homes
        if is_shared or not self.plan.device.features.unified_memory:
            return self._new_tensor(self.lengths[tensor])
        return tensor

    def _add_steps(self, plan: Plan, numbers: Sequence[int], floor: int) -> int:
        """`numbers` gives our tensor for each of the plan's. Returns the first level after all."""
        end = floor
        for step, slots in zip(plan.steps, plan.slots, strict=True):
            pacing.give_way()
            tensors = [numbers[slot] for slot in slots]
            if isinstance(step, Loop):
                end = max(end, self._add_loop(step, plan.bodies[step], tensors, floor))
                continue
            chosen = self.choices[id(step.template)]
            for call in chosen.calls:
                if call not in self._calls:
                    self._add_call(call, step.nodes[-1].origin)
                self._calls[call] += 1
            end = max(end, self._builder.add_calls(step, chosen, tensors, self._new_tensor, floor))
        return end

    def _add_call(self, call: Call, origin: str) -> None:
        most = min(2**31, self.plan.device.features.max_groups * _MOST_ROWS) - 1
        if (groups := self.capacities.add_groups(call.groups, most)) > most:
            raise UnsupportedError(f"{origin}: a device cannot start {groups:,} workgroups")
        for scalar in call.scalars:
            if isinstance(scalar, algebra.Expr):
                self.capacities.add(scalar)
        self._calls[call] = 0

    def _add_loop(self, loop: Loop, body: Plan, slots: list[int], floor: int) -> int:
        """Each step gets tensors of its own, so a state passes on without a copy."""
        repeat, tensors = loop.repeat, self._tensors_of(body)
        given = slots[: len(repeat.parameters)]
        targets = dict(zip(loop.picks, slots[len(given) :], strict=True))
        results = cast(list[int], body.results)
        states = results[: repeat.states]
        own = {i for i, n in enumerate(states) if states.count(n) == 1 and i not in body.appends}
        count = self.capacities.add(term(repeat.count))
        shared = {*body.constants, *body.flags}
        for turn in range(count):
            numbers = [
                tensor if number in shared else self._new_tensor(self.lengths[tensor])
                for number, tensor in enumerate(tensors)
            ]
            for first, later in body.chains.items():
                self._share(numbers[later[-1]], numbers[first], [numbers[n] for n in later])
            for position, number in body.inputs.items():
                old = given[position]
                if number not in body.chains:
                    numbers[number] = old
                elif turn and position in own:  # the step before made it, and nothing else needs it
                    numbers[number], later = old, [numbers[n] for n in body.chains[number]]
                    self._share(self.home(old), old, later)
                else:
                    self._builder.add(
                        Transfer(old, numbers[number]), [old], [numbers[number]], floor
                    )
            floor = self._add_steps(body, numbers, floor)
            given[: repeat.states] = [numbers[number] for number in states]
            for position, target in targets.items():
                source, is_state = numbers[results[position]], position < repeat.states
                if not is_state or turn == count - 1:
                    offset = 0 if is_state else turn * self.room[source]
                    self._builder.add(Transfer(source, target, offset), [source], [target])
        return floor

    def _lay_out(self) -> None:
        born, dying, external = defaultdict(list), defaultdict(list), set(self.external)
        for tensor, level in self._builder.first_written.items():
            if tensor not in self.arena.spots and tensor not in external:
                born[level].append(tensor)
                dying[self._builder.last_used[tensor]].append(tensor)
        for level in range(len(self.levels)):
            for tensor in born[level]:
                self.arena.place(tensor, Place.DEVICE)
            for tensor in dying[level]:
                self.arena.release(tensor)

    def home(self, tensor: int) -> int:
        """The tensor whose memory it has."""
        return self._builder.homes.get(tensor, tensor)

    def region(
        self, buffers: Mapping[Block | int, Buffer], value: Callable[[Term], int], tensor: int
    ) -> Region:
        spot = self.arena.spots.get(home := self.home(tensor))
        key, offset = spot or (home, 0)
        buffer = buffers.get(key) or self.plan.buffers[self.constants[home]]
        size, version = value(self.lengths[tensor]), self._versions.get(tensor, 0)
        return Region(buffer, offset, size, home if spot else ~home, version)

    def commands(
        self,
        buffers: Mapping[Block | int, Buffer],
        numbers: Sequence[int],
        bindings: Bindings | None = None,
    ) -> Iterator[Level]:
        """`buffers` has each block and `external` tensor. With `bindings`, times are estimated."""
        value = self.capacities.reader(numbers)
        region = cache(partial(self.region, buffers, value))

        @cache
        def seconds(call: Call) -> float:
            return 0 if bindings is None else call.seconds(bindings)

        def command(work: Task | Transfer) -> Dispatch | Copy:
            if isinstance(work, Transfer):
                return Copy(region(work.source), region(work.target), work.offset)
            regions = [*map(region, work.tensors)]
            return dispatch(work.step, work.call, regions, value, seconds(work.call))

        return ([*map(command, level)] for level in self.levels)
