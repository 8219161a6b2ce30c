"""Keeps traces on disk with their plans, so that a later process neither traces nor plans.

An entry is one trace. It is filed under what leads to it: the function, or the segment before it.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from weakref import WeakKeyDictionary

from pumice.compiler.plan.digests import digest
from pumice.compiler.plan.programs import SOURCE
from pumice.execution.executor.planning import PlanningExecutor
from pumice.execution.executor.segments import Segment
from pumice.execution.trace.serializing import NotPlainError, dump, restore
from pumice.graph.value import Value
from pumice.runtime import cache

_FOLDER = "plans"
_MOST_ALIKE = 8  # the traces in one place that differ only in their guards

Segments = list[tuple[Hashable, Segment]]
"""Those of one trace, each with the pattern that leads to it."""


class TraceStore:
    def __init__(
        self, identity: str, constants: Sequence[Value], executor: PlanningExecutor
    ) -> None:
        """`identity` covers all that the function depends on, and `constants` are its own."""
        options, features = executor.options, executor.target.features
        self._key = str([identity, SOURCE, options, digest(features), executor.target.target])
        self._constants, self._executor = constants, executor
        self._names = WeakKeyDictionary[Segment, str]()
        self._loaded = WeakKeyDictionary[Segment, bytes]()
        """The key of each trace that is in use, by its first segment."""

    def _keys(self, before: Segment | None, way: Hashable) -> Iterator[bytes]:
        if (name := self._key if before is None else self._names.get(before)) is not None:
            yield from (repr((name, way, number)).encode() for number in range(_MOST_ALIKE))

    def _adopt(self, key: bytes, data: bytes, segments: Segments) -> None:
        name = cache.digest(key + data)
        self._names.update((segment, f"{name} {n}") for n, (_, segment) in enumerate(segments))
        self._loaded[segments[0][1]] = key

    def traces(self, before: Segment | None, way: Hashable) -> Iterator[Segments]:
        """Those that follow `before` in this `way`, and are not yet in use."""
        loaded = set(self._loaded.values())
        for key in self._keys(before, way):
            if key not in loaded and (data := cache.read(_FOLDER, key)):
                with suppress(NotPlainError):
                    segments, plans = restore(data, self._constants)
                    for (_, segment), plan in zip(segments, plans, strict=True):
                        if plan is not None:
                            self._executor.adopt(segment, plan)
                    self._adopt(key, data, segments)
                    yield segments

    def add(self, before: Segment | None, way: Hashable, segments: Segments) -> None:
        """A plan needs only the lowered graph, which takes the place of the traced one."""
        loaded = set(self._loaded.values())
        if (key := next((x for x in self._keys(before, way) if x not in loaded), None)) is None:
            return
        plans = [None if x.is_on_host else self._executor.plan(x).lowered for _, x in segments]
        plain = [
            (pattern, replace(x, outputs=plan.outputs if plan else x.outputs, following=[]))
            for (pattern, x), plan in zip(segments, plans, strict=True)
        ]
        with suppress(NotPlainError, RecursionError):
            cache.write(_FOLDER, key, data := dump((plain, plans), self._constants))
            self._adopt(key, data, segments)
