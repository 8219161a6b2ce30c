"""Runs a segment on `cpu` with no kernels, in NumPy."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import numpy as np

from pumice.compiler.lower.nodes import source
from pumice.core import dtypes, sizes
from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.execution.executor.estimates import LinearOrder
from pumice.execution.executor.report import Report, report_numpy
from pumice.execution.executor.segments import BoundSegment, Segment
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate_each
from pumice.graph.overwriting import Overwriting
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value
from pumice.runtime.arrays import Data
from pumice.runtime.budgets import Need
from pumice.runtime.discovery import CPU

_MOST_DECODED = 4 << 30  # the bytes of all that it then holds, where there is no limit
_DECODING = p.Unpack | p.OptimizationBarrier
_AFTER_DECODING = p.Elementwise | p.Cast | p.Bitcast | p.View


class NumpyExecutor:
    device, info = None, CPU

    def __init__(self, limit: int | None = None) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._constants: WeakValueDictionary[Value, NDArray] = WeakValueDictionary()
        self._prepared: WeakKeyDictionary[Segment, dict[Value, NDArray]] = WeakKeyDictionary()
        self._admitted: WeakSet[BoundSegment] = WeakSet()
        self._decoding: WeakSet[Segment] = WeakSet()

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
                if sum(need := self._need_in_all(bound)) > self._limit and self._decoding:
                    self.close()  # which frees the decoded weights
                    need = self._need_in_all(bound)
            if sum(need) > self._limit:
                raise need.refusal("cpu", self._limit, "memory_limit")
            self._admitted.add(bound)
        with host_memory():
            known = self._folded(bound) | bound.feeds(data)
            return [*bound.on_host(bound.segment.outputs, known, overwriting)]

    def _need_in_all(self, bound: BoundSegment) -> Need:
        """With the weights of other segments."""
        held = {id(x): array.nbytes for x, array in self._constants.items()}
        return self.need(bound)._replace(weights=sum((held | _weight_bytes(bound)).values()))

    def _folded(self, bound: BoundSegment) -> dict[Value, NDArray]:
        """Its constants, and its quantised weights as floats if there is room for those."""
        if (arrays := self._prepared.get(segment := bound.segment)) is None:
            with self._lock:
                order = nodes(segment.outputs)
                folded, decoded = [value for value in order if value.folds], _decoded(order)
                more = sum(_bytes(x, bound) for x in decoded if x not in self._constants)
                if more + sum(self._need_in_all(bound)) <= (self._limit or _MOST_DECODED):
                    folded += decoded
                    self._decoding.add(segment)
                arrays = {x: own for x in folded if (own := self._constants.get(x)) is not None}
                for value, array in evaluate_each([x for x in folded if x not in arrays], {}):
                    own = np.asarray(array, dtypes.working(value.dtype), "C")
                    arrays[value] = self._constants[value] = own
                self._prepared[segment] = arrays
        return arrays

    def report(self, bound: BoundSegment) -> Report:
        return report_numpy(bound.segment.outputs, bound.shape, _weight_bytes(bound))

    def close(self) -> None:
        self._prepared, self._decoding = WeakKeyDictionary(), WeakSet()


def _bytes(value: Value, bound: BoundSegment) -> int:
    return math.prod(bound.shape(value)) * dtypes.working(value.dtype).itemsize


def _weight_bytes(bound: BoundSegment) -> dict[int, int]:
    return {id(x): _bytes(x, bound) for x in nodes(bound.segment.outputs) if x.folds}


def _decoded(order: Sequence[Value]) -> list[Value]:
    """The last nodes that are made of quantised weights and constants alone."""
    made, used = set[Value](), dict[Value, None]()
    for value in order:
        own, coded = value.primitive, [x for x in value.inputs if x in made]
        is_step = isinstance(own, _DECODING) or (coded and isinstance(own, _AFTER_DECODING))
        is_fixed = sizes.fixed_count((*value.shape, *own.offsets)) is not None
        if is_step and is_fixed and all(x in made or source(x).folds for x in value.inputs):
            made.add(value)
        else:
            used.update(dict.fromkeys(map(source, coded)))
    return [x for x in used if x in made]


@contextmanager
def host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemoryError(f"cpu: {error}") from None
