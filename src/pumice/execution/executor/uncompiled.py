"""Runs a segment on `cpu`, in NumPy."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.execution.executor.estimates import LinearOrder
from pumice.execution.executor.report import Report, report_numpy
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.graph.evaluation import evaluate_each
from pumice.graph.overwriting import Overwriting
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.runtime.arrays import Data
from pumice.runtime.budgets import Need
from pumice.runtime.discovery import CPU


class NumpyExecutor:
    device, info = None, CPU

    def __init__(self, limit: int | None = None) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._constants: WeakValueDictionary[Value, NDArray] = WeakValueDictionary()
        self._prepared: WeakKeyDictionary[Segment, dict[Value, NDArray]] = WeakKeyDictionary()
        self._admitted: WeakSet[BoundSegment] = WeakSet()

    def prepare(self, segment: Segment) -> None:
        pass

    def capacity(self) -> float:
        return math.inf if self._limit is None else self._limit

    def need(self, bound: BoundSegment, device_outputs: frozenset[int] = frozenset()) -> Need:
        """NumPy's own temporaries are not in it."""
        row = LinearOrder(bound.segment.outputs, bound.resolve)
        return Need(sum(_weight_bytes(bound).values()), int(row.working.max(initial=0)))

    def run(
        self,
        bound: BoundSegment,
        data: Sequence[Data],
        device_outputs: frozenset[int],
        overwriting: Overwriting | None = None,
    ) -> list[Data]:
        if self._limit is not None and bound not in self._admitted:
            with self._lock:
                held = {id(x): array.nbytes for x, array in self._constants.items()}
            weights = sum((held | _weight_bytes(bound)).values())  # other segments' too
            if sum(need := self.need(bound)._replace(weights=weights)) > self._limit:
                raise need.refusal("cpu", self._limit, "memory_limit")
            self._admitted.add(bound)
        with host_memory():
            known = self._folded(bound.segment) | bound.feeds(data)
            return [*bound.on_host(bound.segment.outputs, known, overwriting)]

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

    def report(self, bound: BoundSegment) -> Report:
        return report_numpy(bound.segment.outputs, bound.shape, _weight_bytes(bound))

    def close(self) -> None:
        self._prepared = WeakKeyDictionary()


def _weight_bytes(bound: BoundSegment) -> dict[int, int]:
    folded = (value for value in nodes(bound.segment.outputs) if value.folds)
    return {id(x): math.prod(bound.shape(x)) * dtypes.working(x.dtype).itemsize for x in folded}


@contextmanager
def host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"cpu: {error}") from None
