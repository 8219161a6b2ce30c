"""What runs a segment for one shape, and how `cpu` does it, in NumPy."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeAlias
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.execution.executor.estimates import Row
from pumice.execution.executor.report import Report, report_cpu
from pumice.execution.executor.segments import Segment, Shaped
from pumice.graph.evaluation import evaluate_each
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.runtime.arrays import Data, DeviceArray
from pumice.runtime.budgets import Need
from pumice.runtime.device import Device, DeviceInfo
from pumice.runtime.discovery import CPU

Targets: TypeAlias = Mapping[int, DeviceArray]
"""By their positions, earlier outputs that nothing else holds. They are written over."""

NO_TARGETS: Targets = {}


class Runner(Protocol):
    """Functions that share a runner share their weights and their working memory."""

    @property
    def device(self) -> Device | None:
        """Where data is kept between segments. None for the host."""

    def prepare(self, segment: Segment) -> None:
        """Do all that may still ask about sizes."""

    def run(
        self, shaped: Shaped, data: Sequence[Data], resident: frozenset[int], targets: Targets = ...
    ) -> list[Data]:
        """The outputs whose positions are in `resident` may stay on the device."""

    def gives_own_memory(self, shaped: Shaped) -> bool:
        """Whether each output has device memory to itself. Only then may a run have targets."""

    def report(self, shaped: Shaped) -> Report: ...

    def close(self) -> None:
        """Give all memory back, once the runs that are under way have ended."""


class DeviceRunner(Runner, Protocol):
    """One that has a single device."""

    @property
    def info(self) -> DeviceInfo: ...

    def capacity(self) -> float:
        """The bytes that it may hold."""

    def need(self, shaped: Shaped, resident: frozenset[int]) -> Need: ...


class CpuRunner:
    device, info = None, CPU

    def __init__(self, limit: int | None = None) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._constants: WeakValueDictionary[Value, NDArray] = WeakValueDictionary()
        self._prepared: WeakKeyDictionary[Segment, dict[Value, NDArray]] = WeakKeyDictionary()
        self._admitted: WeakSet[Shaped] = WeakSet()

    def prepare(self, segment: Segment) -> None:
        pass

    def gives_own_memory(self, shaped: Shaped) -> bool:
        return False

    def capacity(self) -> float:
        return math.inf if self._limit is None else self._limit

    def need(self, shaped: Shaped, resident: frozenset[int] = frozenset()) -> Need:
        """NumPy's own temporaries are not in it."""
        row = Row(shaped.segment.outputs, shaped.resolve)
        return Need(sum(_weight_bytes(shaped).values()), int(row.working.max(initial=0)))

    def run(
        self,
        shaped: Shaped,
        data: Sequence[Data],
        resident: frozenset[int],
        targets: Targets = NO_TARGETS,
    ) -> list[Data]:
        if self._limit is not None and shaped not in self._admitted:
            with self._lock:
                held = {id(x): array.nbytes for x, array in self._constants.items()}
            weights = sum((held | _weight_bytes(shaped)).values())  # other segments' too
            if sum(need := self.need(shaped)._replace(weights=weights)) > self._limit:
                raise need.refusal("cpu", self._limit, "memory_limit")
            self._admitted.add(shaped)
        with _host_memory():
            known = self._folded(shaped.segment) | shaped.feeds(data)
            return [*shaped.on_host(shaped.segment.outputs, known)]

    def _folded(self, segment: Segment) -> dict[Value, NDArray]:
        if (arrays := self._prepared.get(segment)) is None:
            with self._lock:
                folded = [value for value in nodes(segment.outputs) if value.folds]
                arrays = {x: own for x in folded if (own := self._constants.get(x)) is not None}
                for value, array in evaluate_each([x for x in folded if x not in arrays], {}):
                    own = np.asarray(array, dtypes.working(value.dtype), "C")
                    arrays[value] = self._constants[value] = own
                self._prepared[segment] = arrays
        return arrays

    def report(self, shaped: Shaped) -> Report:
        return report_cpu(shaped.segment.outputs, shaped.shape, _weight_bytes(shaped))

    def close(self) -> None:
        self._prepared = WeakKeyDictionary()


def _weight_bytes(shaped: Shaped) -> dict[int, int]:
    folded = (value for value in nodes(shaped.segment.outputs) if value.folds)
    return {id(x): math.prod(shaped.shape(x)) * dtypes.working(x.dtype).itemsize for x in folded}


@contextmanager
def _host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"cpu: {error}") from None
