"""Runs a segment in stages on several devices. What one hands to another goes through the host."""

import math
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from pumice import ops
from pumice.core import dtypes, sizes
from pumice.core.errors import OutOfMemoryError, TooLargeError
from pumice.core.text import format_bytes
from pumice.execution.executor.estimates import LinearOrder
from pumice.execution.executor.interface import DeviceExecutor
from pumice.execution.executor.report import Report, Stage, of_stages
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.partition.placement import Offer, Partition, Placer, rate
from pumice.graph import primitives as p
from pumice.graph.rewrite import nodes, substitute
from pumice.graph.value import Value, apply, originating
from pumice.runtime import workers
from pumice.runtime.arrays import Data

_SHARES = (1, 0.25, 0)  # of the memory of unfused work, which fusion mostly saves
_ATTEMPTS = 8
_LEAST_AHEAD = 0.05  # of all work, for a stage of its own that need not wait


@dataclass(eq=False)
class _Stage:
    executor: DeviceExecutor
    segment: Segment
    slots: list[int]
    """Where its results go among the call's data, which grows by them."""
    wave: int
    """The stages of one wave run at once."""
    staying: frozenset[int] = frozenset()
    """The results that only its own device reads."""
    bound: WeakKeyDictionary[BoundSegment, BoundSegment] = field(default_factory=WeakKeyDictionary)

    def at(self, whole: BoundSegment) -> BoundSegment:
        return self.bound.get(whole) or self.bound.setdefault(
            whole, BoundSegment(self.segment, whole.bindings)
        )


@dataclass(frozen=True)
class _Split:
    stages: list[_Stage]
    first: int
    """The slot of its first output. The others follow, and then what stages hand on."""
    constants: dict[DeviceExecutor, dict[Value, int]]


class SplitExecutor:
    device = None

    def __init__(self, executors: Sequence[DeviceExecutor]) -> None:
        self._executors = executors
        self._splits: WeakKeyDictionary[Segment, _Split] = WeakKeyDictionary()
        self._lock = threading.Lock()

    def prepare(self, segment: Segment) -> None:
        """Beside the weights of other segments if it can, and else in turns with them."""
        row = LinearOrder(segment.outputs)
        own = row.constants(row.members)
        left = [self._room(executor, own) for executor in self._executors]
        try:
            self._place(segment, row, own, left)
        except OutOfMemoryError:
            if (whole := [executor.capacity() for executor in self._executors]) == left:
                raise
            self._place(segment, row, own, whole)

    def _place(
        self, segment: Segment, row: LinearOrder, own: dict[Value, int], rooms: Sequence[float]
    ) -> None:
        """By an estimate, and again with less room where the real plan is too large."""
        offers, placer = (
            [*map(_offer, self._executors, rooms)],
            Placer(row) if row.members else None,
        )
        for attempt in range(_ATTEMPTS if placer else len(offers)):
            if placer is None:  # it has only views, which go to the first device with room
                partitions = [Partition(attempt, 0, 0, 0)]
            else:
                placed = (placer.place(offers, share) for share in _SHARES)
                if not (partitions := next(filter(None, placed), [])):
                    break
            split = self._split(segment, row, partitions)
            slack = {x: self._slack(segment, split, x.device, rooms[x.device]) for x in partitions}
            if min(slack.values()) >= 1:
                _require_no_more_than(row, segment.outputs, slack)
                with self._lock:
                    self._splits[segment] = split
                return
            for partition in (x for x in partitions if slack[x] < 1):
                room = min(partition.nbytes - 1, 0.9 * offers[partition.device].room)
                offers[partition.device] = offers[partition.device]._replace(room=room)
        listed = ", ".join(
            f"{executor.info.id} {format_bytes(max(int(room), 0)) if room < math.inf else 'any'}"
            for executor, room in zip(self._executors, rooms, strict=True)
        )
        total, largest = map(format_bytes, (sum(own.values()), max(own.values(), default=0)))
        working = format_bytes(int(row.working.max(initial=0)))
        raise OutOfMemoryError(
            f"the model needs {total} for weights, {largest} of it in one tensor, and up to "
            f"{working} to work in for this shape. No split fits "
            f"what the devices may use: {listed}. What would help: smaller inputs, "
            'precision="half", more memory, or one more device, such as "cpu"'
        )

    def _room(self, executor: DeviceExecutor, own: Iterable[Value]) -> float:
        """What the weights of other segments leave."""
        with self._lock:
            held = {
                x: n
                for split in self._splits.values()
                for x, n in split.constants.get(executor, {}).items()
            }
        for constant in own:
            held.pop(constant, None)
        return executor.capacity() - sum(held.values())

    def _slack(self, segment: Segment, split: _Split, device: int, room: float) -> float:
        """How many times over the device has room for its working memory."""
        executor, whole = self._executors[device], BoundSegment(segment, segment.bindings)
        try:
            needs = [
                executor.need(x.at(whole), x.staying)
                for x in split.stages
                if x.executor is executor
            ]
        except TooLargeError:
            return 0
        return (room - sum(x.weights for x in needs)) / max(1, *(x.working for x in needs))

    def _split(self, segment: Segment, row: LinearOrder, partitions: Sequence[Partition]) -> _Split:
        groups = [(self._executors[x.device], part) for x in partitions for part in _parts(row, x)]
        homes = {member: n for n, (_, members) in enumerate(groups) for member in members}
        first = max(segment.inputs, default=-1) + 1
        results: list[dict[int, Value]] = [{} for _ in groups]
        for slot, output in enumerate(segment.outputs, first):
            results[homes.get(row.source(output), -1)][slot] = output

        handed: dict[Value, Value] = {}
        reads: list[dict[Value, int]] = [{} for _ in groups]
        slots: dict[Value, int] = {}
        for n, (_, members) in enumerate(groups):
            for x in (x for member in members for x in row.operands(member) if homes[x] != n):
                if x not in handed:
                    # A 16-bit float crosses as it is within a kernel, and is not rounded.
                    slot, wide = first + len(segment.outputs) + len(handed), dtypes.working(x.dtype)
                    with originating(x.origin):
                        results[homes[x]][slot], slots[x] = ops.convert(x, wide), slot
                        handed[x] = ops.convert(apply(p.Input(slot, x.shape, wide)), x.dtype)
                reads[n][x] = slots[x]

        stages: list[_Stage] = []
        for n, (executor, _) in enumerate(groups):
            outputs = substitute([*results[n].values()], {x: handed[x] for x in reads[n]})
            sources = ((x.primitive, x) for x in nodes(outputs))
            inputs = {source.position: x for source, x in sources if isinstance(source, p.Input)}
            wave = max((stages[homes[x]].wave + 1 for x in reads[n]), default=0)
            away = {
                s
                for (other, _), read in zip(groups, reads, strict=True)
                if other is not executor
                for s in read.values()
            }
            staying = (
                i
                for i, slot in enumerate(results[n])
                if slot in slots.values() and slot not in away
            )
            own = Segment(inputs, outputs, segment.bindings)
            stages.append(_Stage(executor, own, [*results[n]], wave, frozenset(staying)))
            executor.prepare(own)
        constants = {
            self._executors[x.device]: row.constants(row.members[x.start : x.stop])
            for x in partitions
        }
        return _Split(stages, first, constants)

    def run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
    ) -> list[Data]:
        split = self._splits[bound.segment]
        known: Any = dict(enumerate(data[: split.first]))

        def run_stage(stage: _Stage) -> None:
            wanted = (
                i for i, slot in enumerate(stage.slots) if slot - split.first in device_outputs
            )
            results = stage.executor.run(stage.at(bound), known, stage.staying.union(wanted))
            known.update(zip(stage.slots, results, strict=True))

        for wave in range(1 + max(stage.wave for stage in split.stages)):
            own, *others = (stage for stage in split.stages if stage.wave == wave)
            if not others:
                run_stage(own)
                continue
            with ThreadPoolExecutor(len(others), "pumice-stage") as pool:
                pending = [workers.start(pool, partial(run_stage, stage)) for stage in others]
                run_stage(own)
            for stage in wait(pending).done:
                stage.result()
        return [known[split.first + i] for i in range(len(bound.segment.outputs))]

    def report(self, bound: BoundSegment) -> Report:
        split, stages = self._splits[bound.segment], []
        for stage in split.stages:
            report = stage.executor.report(stage.at(bound))
            handed = (x for slot, x in stage.segment.inputs.items() if slot >= split.first)
            taken = sum(math.prod(bound.shape(x)) * x.dtype.itemsize for x in handed)
            outputs = tuple(stage.slots[i] - split.first for i in report.host_outputs)
            stages.append(
                Stage(
                    stage.executor.info.id, stage.wave, taken, replace(report, host_outputs=outputs)
                )
            )
        return of_stages(stages)

    def close(self) -> None:
        for executor in self._executors:
            executor.close()


def _offer(executor: DeviceExecutor, room: float) -> Offer:
    return Offer(rate(executor.device.features if executor.device else None), room)


def _parts(row: LinearOrder, partition: Partition) -> list[list[Value]]:
    """First, if it is worth a stage, what needs nothing from the devices before."""
    places = range(partition.start, partition.stop)
    ahead = {i for i in places if row.earliest[i] >= partition.start}
    if len(ahead) == len(places) or row.work[[*ahead]].sum() < _LEAST_AHEAD * row.work.sum():
        return [row.members[partition.start : partition.stop]]
    return [
        [row.members[i] for i in places if (i in ahead) == is_first] for is_first in (True, False)
    ]


def _require_no_more_than(
    row: LinearOrder, outputs: Sequence[Value], slack: dict[Partition, float]
) -> None:
    """So that a shape that would not fit is traced and placed anew."""
    for partition, times in slack.items():
        if times == math.inf:
            continue
        members = row.members[partition.start : partition.stop]
        tensors = [*outputs, *(x for member in members for x in (member, *member.inputs))]
        counts = {sizes.term(n): n for n in (sizes.product(x.shape) for x in tensors)}
        for count in counts.values():
            sizes.require_at_most(count, int(times * sizes.current(count)))
