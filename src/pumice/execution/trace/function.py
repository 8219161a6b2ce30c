"""A function of tensors that is traced when first called, and replayed afterwards."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import cast

from pumice.compiler.options import Options
from pumice.core.caching import cached_property
from pumice.core.dtypes import DType
from pumice.core.sizes import Bindings
from pumice.execution.executor.calls import Donation
from pumice.execution.executor.cpu import CpuExecutor
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.interface import Executor
from pumice.execution.executor.report import Report, joined
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.trace.growth import GrowingArray, in_stored_order
from pumice.execution.trace.progress import Progress, name_seen
from pumice.execution.trace.store import Segments, TraceStore
from pumice.execution.trace.tracing import Parameter, SizeNamer, Trace
from pumice.graph.value import Value, permute
from pumice.runtime.arrays import Data, DeviceArray, held
from pumice.runtime.device import Device

_MOST_TRACES = 32
_MOST_SHAPES = 2048


class CompiledFunction:
    """`build` takes a selection of outputs, and a value for each parameter, and returns those.

    Arrays must match their parameters, in native byte order. The traces form a tree: those that
    part at something that depends on data share the segments before it.
    """

    def __init__(
        self,
        build: Callable[[tuple[str, ...], list[Value]], list[Value]],
        parameters: Sequence[Parameter],
        executor: Executor,
        updates: Mapping[int, int] | None = None,
        store: TraceStore | None = None,
    ) -> None:
        """`updates` has the position of the input that each of some outputs replaces."""
        self._updates, self._store = updates or {}, store
        self._build, self._parameters, self.executor = build, parameters, executor
        self._name_sizes = SizeNamer(parameters)
        self._roots: dict[tuple[str, ...], Segments] = {}
        self._branches: deque[tuple[Segments, tuple[Hashable, Segment]]] = deque()
        self._shapes: dict[Hashable, BoundSegment] = {}
        self._lock = threading.Lock()

    def __call__(
        self,
        selection: tuple[str, ...],
        arrays: Sequence[Data],
        device_outputs: frozenset[int] = frozenset(),
    ) -> list[Data]:
        """The outputs whose positions are in `device_outputs` may stay on the device."""
        progress = Progress(self.executor, arrays, device_outputs)
        bound, data = self.last_segment(selection, progress), progress.data
        candidates, axes = bound.segment.growth
        if not axes:
            return self.executor.run(bound, data, device_outputs)
        transpose, device = self._transposer, cast(Device, self.executor.device)
        data += [
            in_stored_order(data[candidates[i]], axis, transpose, device)
            for i, axis in axes.items()
        ]
        results = self.executor.run(bound, data, device_outputs)
        for i, axis in axes.items():
            results[i] = GrowingArray(held(results[i], device), axis, transpose)
        return results

    def step(
        self,
        selection: tuple[str, ...],
        arrays: Sequence[Data],
        replaced: Mapping[int, int],
        expected: Mapping[int, tuple[tuple[int, ...], DType]],
    ) -> list[Data]:
        """For a function that is `guarded`, on one GPU. Its outputs all stay there.

        `replaced` has an input that nothing else holds for some outputs, counted without the first.
        It writes over none if an output lacks its `expected` shape and dtype.
        """
        bound = self.last_segment(selection, progress := Progress(self.executor, arrays))
        executor = cast(GpuExecutor, self.executor)
        plan = executor.plan(bound.segment)
        is_guarded = plan.results[0] is not None
        kept = {
            1 + new: old
            for new, old in replaced.items()
            if plan.replaced.get(1 + new) == old and arrays[old].device == executor.info.id
        }
        others = ((plan.outputs[1 + i], kind) for i, kind in expected.items() if 1 + i not in kept)
        if any((bound.shape(x), x.dtype) != kind for x, kind in others):
            kept = {}
        spent = frozenset(kept.values() if is_guarded or not plan.has_checks else ())
        donation = Donation(spent, lambda _: None, (0, *kept) if is_guarded else ())
        return executor.run(bound, progress.data, frozenset(range(len(plan.outputs))), donation)[1:]

    def consume(self, selection: tuple[str, ...], arrays: Sequence[Data]) -> list[Data]:
        """Write over the inputs that `updates` names, even if a check fails. It does not wait."""
        bound = self.last_segment(selection, progress := Progress(self.executor, arrays))
        every = frozenset(range(len(bound.segment.outputs)))
        if not isinstance(self.executor, CpuExecutor | GpuExecutor):
            return self.executor.run(bound, progress.data, every)
        spent = frozenset(self.executor.plan(bound.segment).replaced.values())
        if isinstance(self.executor, CpuExecutor):
            return self.executor.run(bound, progress.data, every, spent)
        return self.executor.run(bound, progress.data, every, Donation(spent, lambda _: None))

    @cached_property
    def _transposer(self) -> "_Transposer":
        return _Transposer(cast(Device, self.executor.device))

    def report(self, selection: tuple[str, ...], arrays: Sequence[Data]) -> Report:
        progress = Progress(self.executor, arrays)
        last = self.last_segment(selection, progress)
        earlier = [bound for bound, _ in progress.done if not bound.segment.is_on_host]
        return joined([self.executor.report(bound) for bound in (*earlier, last)])

    def last_segment(self, selection: tuple[str, ...], progress: Progress) -> BoundSegment:
        """Run all segments before it."""
        may_grow = progress.may_grow
        key: Hashable = (selection, tuple([array.shape for array in progress.data]), may_grow)
        while True:
            bound = self._shapes.get(key)
            if bound is None:
                with self._lock:
                    bound = self._find(selection, progress)
                    if bound is None:
                        return self._trace(selection, progress)
                    if len(self._shapes) >= _MOST_SHAPES:
                        del self._shapes[next(iter(self._shapes))]
                    self._shapes[key] = bound
            if bound.segment.ending is None:
                return bound
            key = (bound, progress.advance(bound, replayed=True), may_grow)

    def _fork(self, selection: tuple[str, ...], progress: Progress) -> Segments:
        if progress.done:
            return progress.done[-1][0].segment.following
        return self._roots.setdefault(selection, [])

    def _find(self, selection: tuple[str, ...], progress: Progress) -> BoundSegment | None:
        pattern: Hashable
        bindings: Bindings
        if progress.done:
            pattern, bindings = name_seen(*progress.done[-1])
        else:
            pattern, bindings = self._name_sizes(tuple([x.shape for x in progress.data]))

        def fits(wanted: Hashable, segment: Segment) -> bool:
            candidates, axes = segment.growth
            grows_alike = axes.keys() == candidates.keys() & progress.may_grow
            return wanted == pattern and grows_alike and segment.admits(bindings)

        fork = self._fork(selection, progress)
        for wanted, segment in fork:
            if fits(wanted, segment):
                return BoundSegment(segment, bindings)
        stored = self._store.traces(*_way(selection, progress, pattern)) if self._store else ()
        for segments in stored:
            self._attach(fork, segments)
            if fits(*segments[0]):
                return BoundSegment(segments[0][1], bindings)
        return None

    def _attach(self, fork: Segments, segments: Segments) -> None:
        for (_, segment), entry in pairwise(segments):
            segment.following.append(entry)
        if len(self._branches) == _MOST_TRACES:
            oldest, entry = self._branches.popleft()
            oldest.remove(entry)
            self._shapes.clear()
        fork.insert(0, segments[0])
        self._branches.append((fork, segments[0]))

    def _trace(self, selection: tuple[str, ...], progress: Progress) -> BoundSegment:
        fork, first = self._fork(selection, progress), len(progress.done)
        before, way = _way(selection, progress, None)
        trace = Trace(progress, partial(CompiledFunction, executor=self.executor))
        last = trace.run(partial(self._build, selection), self._parameters, self._updates)
        if self._store:
            self._store.add(before, (*way[:-1], trace.segments[0][0]), trace.segments)
        self._attach(fork, trace.segments)

        shapes = tuple(array.shape for array in progress.data[: len(self._parameters)])
        keys: list[Hashable] = [
            (*x, progress.may_grow) for x in ((selection, shapes), *progress.done)
        ]
        path = [*(bound for bound, _ in progress.done), last]
        self._shapes.update(zip(keys[first:], path[first:], strict=True))
        return last


def _way(
    selection: tuple[str, ...], progress: Progress, pattern: Hashable
) -> tuple[Segment | None, tuple[Hashable, ...]]:
    """Where a store files the trace that goes on from here."""
    before = progress.done[-1][0].segment if progress.done else None
    return before, (selection, tuple(sorted(progress.may_grow)), pattern)


class _Transposer:
    """For arrays that outlive their session. So it has an executor of its own, with no weights."""

    def __init__(self, device: Device) -> None:
        self._executor = GpuExecutor(device, Options(releases_workspace=True))
        self._functions: dict[Hashable, CompiledFunction] = {}

    def __call__(self, x: DeviceArray, axes: tuple[int, ...]) -> DeviceArray:
        if (function := self._functions.get((x.dtype, axes))) is None:
            function = self._functions[x.dtype, axes] = CompiledFunction(
                lambda _, values: [permute(values[0], axes)],
                [Parameter("x", x.dtype, None)],
                self._executor,
            )
        return held(function((), [x], frozenset([0]))[0], self._executor.device)
