"""Which schedule serves a shape, and how its commands reach the device.

A shape that keeps coming, with its data in the same places, gets a recording with all of that built
in. Once sizes or places are seen to vary, one open recording serves all that fit a schedule.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import cast

from pumice.compiler.plan.arena import Block
from pumice.compiler.plan.choosing import Choices
from pumice.compiler.plan.levels import Task, Transfer
from pumice.compiler.plan.plan import Plan
from pumice.compiler.plan.schedule import Residence, Schedule
from pumice.core.errors import OutOfMemoryError
from pumice.core.sizes import Bindings
from pumice.execution.executor.layouts import Layout, Placement
from pumice.execution.executor.segments import BoundSegment
from pumice.runtime import indirection, submits
from pumice.runtime.device import Buffer, Copy, Dispatch, OpenRecording, Place, Recording
from pumice.runtime.parameters import Number, placeholder

_MOST_SHAPES = 512
_MOST_SCHEDULES = 128  # each keeps its plan alive, with the constants of that
_MOST_LEVELS = 100_000  # of all schedules and recordings, at a few kilobytes each
_MOST_BUCKETS = 4096
_MOST_PLACEMENTS = 8
_PATIENCE = 3  # the recordings of one shape that show that its data keeps moving
_REPEATS = 24  # the calls after which a recording with its sizes built in repays itself

_handle = attrgetter("handle")
Buffers = Mapping[Block | int, Buffer]


@dataclass(eq=False)
class Bucket:
    """A schedule, and its open recording."""

    schedule: Schedule
    residence: Residence
    releases: bool
    """Whether a call gives its device blocks back."""
    recording: OpenRecording | None = None
    before: Sequence[Transfer] = ()
    after: Sequence[Transfer] = ()
    """The copies around that."""

    def __post_init__(self) -> None:
        tasks = (x for level in self.schedule.levels for x in level if isinstance(x, Task))
        self.placement = Placement(self.schedule, self.releases)
        self.programs = {task.call.program for task in tasks}
        self.keys: list[Block | int] = [*self.schedule.arena.blocks, *self.schedule.external]
        """Those of the buffers that each call supplies."""
        replaced = self.schedule.plan.replaced.items()
        self.replaced = {new: old for new, old in replaced if old in self.residence.donated}

    def opens(self) -> bool:
        """Whether it has an open recording. No call waits for the pipelines of one."""
        features = self.schedule.plan.device.features
        if self.recording is None and indirection.are_ready(self.programs, features):
            with suppress(OutOfMemoryError):  # for its block; a fixed recording needs none
                self._open()
        return self.recording is not None

    def warm(self, bindings: Bindings) -> None:
        """Compile what evaluates a call's sizes, and open it."""
        self.schedule.measure(bindings)
        self.schedule.capacities.compiled(bindings)
        self.opens()

    def _open(self) -> None:
        schedule = self.schedule
        places = (key[0] if isinstance(key, tuple) else Place.DEVICE for key in self.keys)
        buffers = dict(zip(self.keys, map(placeholder, range(len(self.keys)), places), strict=True))
        numbers = [*map(Number, range(len(schedule.capacities.most)))]
        commands = schedule.commands(buffers, numbers)
        levels = [[x for x in level if isinstance(x, Dispatch)] for level in commands]
        copies = [x for level in schedule.levels for x in level if isinstance(x, Transfer)]
        stagings = set(schedule.results.values())
        self.before = [x for x in copies if x.target not in stagings]
        self.after = [x for x in copies if x.target in stagings]
        most = [0 if x == math.inf else int(x) for x in schedule.capacities.most]
        self.recording = schedule.plan.device.record_open([*filter(None, levels)], most)


@dataclass(eq=False)
class Replay:
    """One shape's use of a bucket."""

    bucket: Bucket
    bindings: Bindings
    numbers: Sequence[int]
    may_be_open: bool
    recordings: dict[Hashable, Recording] = field(default_factory=dict)
    """By where its buffers lie."""
    calls: dict[Hashable, int] = field(default_factory=dict)
    """How often the other placements have come."""
    seconds: float = 0
    """What the last wait for it took."""

    def __post_init__(self) -> None:
        self.layout = Layout(self.bucket.schedule, self.bindings)


@dataclass
class _History:
    """Of one plan."""

    buckets: dict[Hashable, tuple[Bucket, bool]] = field(default_factory=dict)
    """By residence and rounded sizes, each with whether its work is short."""
    recorded: int = 0


class Replays:
    def __init__(self) -> None:
        self._shapes: OrderedDict[tuple[BoundSegment, Residence], Replay] = OrderedDict()
        self._buckets: OrderedDict[Bucket, None] = OrderedDict()
        self._histories: dict[Plan, _History] = {}
        self._last: tuple[Hashable, Replay] | None = None
        self._levels, self._lock = 0, threading.RLock()

    def find(self, plan: Plan, bound: BoundSegment, residence: Residence) -> Replay | None:
        """Without choosing kernels."""
        last, key = self._last, (bound, residence)
        if last and last[0] == key:
            return last[1]
        with self._lock:
            if replay := self._shapes.get(key):
                if replay.bucket in self._buckets and not replay.bucket.schedule.is_outdated:
                    self._shapes.move_to_end(key)
                    self._buckets.move_to_end(replay.bucket)
                    self._last = None if replay.bucket.schedule.awaited else (key, replay)
                    return replay
                self._forget(key)
            history = self._histories.get(plan)
            known = history and history.buckets.get(
                (residence, plan.chooser.bucket(bound.bindings))
            )
            if not known or known[0] not in self._buckets:
                return None
            capacities = known[0].schedule.capacities
            numbers = capacities.evaluate(bound.bindings)
            if numbers is None or not capacities.are_within_limits(numbers):
                return None
            return self._add(bound, Replay(known[0], bound.bindings, numbers, known[1]))

    def _alike(self, plan: Plan, residence: Residence) -> list[Bucket]:
        """The most recent first."""
        with self._lock:
            found = reversed(self._buckets)
            return [x for x in found if x.schedule.plan is plan and x.residence == residence]

    def fitting(
        self, plan: Plan, bindings: Bindings, residence: Residence, choices: Choices
    ) -> Bucket | None:
        alike = (x for x in self._alike(plan, residence) if x.schedule.choices == choices)
        fits = (x for x in alike if x.schedule.capacities.evaluate(bindings) is not None)
        return next(fits, None)

    def lacks(self, plan: Plan, bindings: Bindings, residence: Residence) -> bool:
        """Whether it has no schedule for this bucket, and much room for one."""
        history = self._histories.get(plan)
        has_room = 2 * len(self._buckets) < _MOST_SCHEDULES and 2 * self._levels < _MOST_LEVELS
        key = residence, plan.chooser.bucket(bindings)
        return history is not None and has_room and key not in history.buckets

    def add(self, bound: BoundSegment, bucket: Bucket) -> Replay:
        with self._lock:
            return self._add(
                bound, Replay(bucket, bound.bindings, *self.admit(bucket, bound.bindings))
            )

    def admit(self, bucket: Bucket, bindings: Bindings) -> tuple[Sequence[int], bool]:
        """Let it serve sizes like these. Returns their numbers, and whether it may be open."""
        schedule, plan = bucket.schedule, bucket.schedule.plan
        numbers = schedule.capacities.evaluate(bindings)
        assert numbers is not None
        is_short = submits.is_short(schedule.seconds(plan.chooser.ceiling(bindings)))
        may_be_open = is_short and bool(bucket.programs) and not plan.bodies
        with self._lock:
            if bucket not in self._buckets:
                self._buckets[bucket] = None
                self._buckets.move_to_end(bucket, last=False)  # the first to go, until it is used
                self._levels += len(schedule.levels)
            history = self._histories.setdefault(plan, _History())
            if len(history.buckets) == _MOST_BUCKETS:
                history.buckets.clear()
            # A substitute gives the same bits only for the sizes that it was picked for.
            if schedule.capacities.are_within_limits(numbers) and not schedule.awaited:
                key = (bucket.residence, plan.chooser.bucket(bindings))
                history.buckets[key] = bucket, may_be_open
        return numbers, may_be_open

    def _add(self, bound: BoundSegment, replay: Replay) -> Replay:
        self._shapes[bound, replay.bucket.residence], self._last = replay, None
        self._buckets.move_to_end(replay.bucket)
        if len(self._shapes) > _MOST_SHAPES:
            self._forget(next(iter(self._shapes)))
        while len(self._buckets) > 1 and (
            len(self._buckets) > _MOST_SCHEDULES or self._levels > _MOST_LEVELS
        ):
            self._drop(next(iter(self._buckets)))
        return replay

    def _forget(self, key: tuple[BoundSegment, Residence]) -> None:
        replay = self._shapes.pop(key)
        self._levels -= len(replay.recordings) * len(replay.bucket.schedule.levels)

    def _drop(self, bucket: Bucket) -> None:
        del self._buckets[bucket]
        plan = bucket.schedule.plan
        self._levels -= len(bucket.schedule.levels)
        for key in [key for key, replay in self._shapes.items() if replay.bucket is bucket]:
            self._forget(key)
        known = self._histories[plan].buckets
        for sizes in [sizes for sizes, (other, _) in known.items() if other is bucket]:
            del known[sizes]
        if not any(x.schedule.plan is plan for x in self._buckets):
            del self._histories[plan]

    def submit(self, replay: Replay, buffers: Buffers) -> int:
        """Work in place is all recorded before any of it is queued."""
        places = tuple(map(_handle, buffers.values()))
        if recording := replay.recordings.get(places):
            return recording.submit()
        bucket, schedule = replay.bucket, replay.bucket.schedule
        with self._lock:
            if len(replay.calls) == _MOST_PLACEMENTS * _REPEATS:
                replay.calls.clear()
            calls = replay.calls[places] = replay.calls.get(places, 0) + 1
            history = self._histories.get(schedule.plan) or _History()
            varies = history.recorded >= _PATIENCE or schedule.plan.chooser.has_varied
            is_open = varies and calls < _REPEATS and replay.may_be_open and bucket.opens()
            history.recorded += not is_open
        if is_open:
            return _submit_open(bucket, replay.numbers, buffers)
        borrowed = {key: buffer.borrowed() for key, buffer in buffers.items()}
        commands = schedule.commands(borrowed, replay.numbers, replay.bindings)
        if varies and calls == 1 and not bucket.residence.donated:  # it may never come again
            return schedule.plan.device.submit(commands)
        recording = schedule.plan.device.record(list(commands))
        with self._lock:
            if len(replay.recordings) == _MOST_PLACEMENTS:
                replay.calls.pop(oldest := next(iter(replay.recordings)), None)
                del replay.recordings[oldest]
            else:
                self._levels += len(schedule.levels)
            replay.recordings[places] = recording
        return recording.submit()


def _submit_open(bucket: Bucket, numbers: Sequence[int], buffers: Buffers) -> int:
    schedule = bucket.schedule
    region = partial(schedule.region, buffers, schedule.capacities.reader(numbers))
    before, after = (
        [Copy(region(x.source), region(x.target)) for x in copies]
        for copies in (bucket.before, bucket.after)
    )
    recording = cast(OpenRecording, bucket.recording)
    return recording.submit(numbers, [buffers[key] for key in bucket.keys], before, after)
