"""A function of tensors that is traced when first called, and replayed afterwards."""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from pumice.core.sizes import Bindings
from pumice.execution.executor.interface import Executor
from pumice.execution.executor.report import Report, joined
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.execution.trace.progress import Progress, name_seen
from pumice.execution.trace.tracing import Parameter, Trace, name_sizes
from pumice.graph.value import Value
from pumice.runtime.arrays import Data

_MOST_TRACES = 32
_MOST_SHAPES = 2048

_Fork = list[tuple[Hashable, Segment]]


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
    ) -> None:
        self._build, self._parameters, self.executor = build, parameters, executor
        self._roots: dict[tuple[str, ...], _Fork] = {}
        self._branches: deque[tuple[_Fork, tuple[Hashable, Segment]]] = deque()
        self._shapes: dict[Hashable, BoundSegment] = {}
        self._lock = threading.Lock()

    def __call__(
        self,
        selection: tuple[str, ...],
        arrays: Sequence[Data],
        device_outputs: frozenset[int] = frozenset(),
    ) -> list[Data]:
        """The outputs whose positions are in `device_outputs` may stay on the device."""
        progress = Progress(self.executor, arrays)
        return self.executor.run(
            self.last_segment(selection, progress), progress.data, device_outputs
        )

    def report(self, selection: tuple[str, ...], arrays: Sequence[Data]) -> Report:
        progress = Progress(self.executor, arrays)
        last = self.last_segment(selection, progress)
        earlier = [bound for bound, _ in progress.done if not bound.segment.is_on_host]
        return joined([self.executor.report(bound) for bound in (*earlier, last)])

    def last_segment(self, selection: tuple[str, ...], progress: Progress) -> BoundSegment:
        """Run all segments before it."""
        key: Hashable = (selection, tuple([array.shape for array in progress.data]))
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
            key = (bound, progress.advance(bound, replayed=True))

    def _fork(self, selection: tuple[str, ...], progress: Progress) -> _Fork:
        if progress.done:
            return progress.done[-1][0].segment.following
        return self._roots.setdefault(selection, [])

    def _find(self, selection: tuple[str, ...], progress: Progress) -> BoundSegment | None:
        pattern: Hashable
        bindings: Bindings
        if progress.done:
            pattern, bindings = name_seen(*progress.done[-1])
        else:
            pattern, bindings = name_sizes(self._parameters, tuple(x.shape for x in progress.data))
        for wanted, segment in self._fork(selection, progress):
            if wanted == pattern and all(guard.holds(bindings) for guard in segment.guards):
                return BoundSegment(segment, bindings)
        return None

    def _trace(self, selection: tuple[str, ...], progress: Progress) -> BoundSegment:
        fork, first = self._fork(selection, progress), len(progress.done)
        trace = Trace(progress, partial(CompiledFunction, executor=self.executor))
        last = trace.run(partial(self._build, selection), self._parameters)
        for (_, segment), entry in zip(trace.segments, trace.segments[1:], strict=False):
            segment.following.append(entry)
        if len(self._branches) == _MOST_TRACES:
            oldest, entry = self._branches.popleft()
            oldest.remove(entry)
            self._shapes.clear()
        fork.insert(0, trace.segments[0])
        self._branches.append((fork, trace.segments[0]))

        shapes = tuple(array.shape for array in progress.data[: len(self._parameters)])
        keys: list[Hashable] = [(selection, shapes), *progress.done]
        path = [*(bound for bound, _ in progress.done), last]
        self._shapes.update(zip(keys[first:], path[first:], strict=True))
        return last
