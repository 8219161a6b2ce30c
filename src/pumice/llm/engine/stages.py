"""Runs consecutive layers of a model on one device, and holds their caches there."""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from pumice import ops
from pumice.core.dtypes import FLOAT32, INT32, DType
from pumice.core.errors import OutOfMemoryError
from pumice.core.source import source_digest
from pumice.execution import CompiledFunction, Parameter
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.interface import DeviceExecutor
from pumice.execution.executor.planning import PlanningExecutor
from pumice.execution.trace.store import TraceStore
from pumice.graph.value import Value
from pumice.llm.models.caches import Cache, Places, Pool, pools_of
from pumice.llm.models.decoder import Decoder
from pumice.runtime.arrays import Data, concatenate, on_device

_SOURCE = source_digest("llm", "ops")


def entry_bytes(pools: Sequence[Pool], *, paged: bool) -> int:
    """Those of a page, or of a slot."""
    return sum(math.prod(x.entry) * x.dtype.itemsize for x in pools if x.is_paged == paged)


class Stage:
    def __init__(
        self, decoder: Decoder, layers: range, executor: DeviceExecutor, dtype: DType, identity: str
    ) -> None:
        self._decoder, self._layers, self.executor = decoder, layers, executor
        self._kinds = [pools_of(decoder.config, number, dtype) for number in layers]
        self._pools = [pool for pools in self._kinds for pool in pools]
        self._data: list[Data] = []

        rows = ("sequences", "tokens")
        hidden = Parameter("x", FLOAT32, (*rows, decoder.config.width))
        parameters = [
            hidden if layers.start else Parameter("tokens", INT32, rows),
            Parameter("table", INT32, ("sequences", "columns")),
            *map(_parameter, self._pools),
        ]
        store = None
        if _SOURCE and isinstance(executor, PlanningExecutor):
            key = str([_SOURCE, identity, layers, dtype])
            store = TraceStore(key, list(decoder.weights.constants.values()), executor)
        updates = {1 + i: 2 + i for i in range(len(self._pools))}
        self.function = CompiledFunction(self._build, parameters, executor, updates, store)

    def _build(self, selection: tuple[str, ...], inputs: list[Value]) -> list[Value]:
        (x, table), pools, decoder = inputs[:2], iter(inputs[2:]), self._decoder
        places = Places.of(table, x)
        caches = [Cache(places, [*islice(pools, len(kinds))]) for kinds in self._kinds]
        x = x if self._layers.start else decoder.embed(x)
        last, is_brief = len(decoder.config.layers) - 1, "all" not in selection
        for number, cache in zip(self._layers, caches, strict=True):
            x = decoder.layer(number, x, cache, only_last=is_brief and number == last)
        if last in self._layers:
            x = decoder.logits(ops.squeeze(x, [1]) if is_brief else x)
        return [x, *(pool for cache in caches for pool in cache.pools)]

    def run(self, x: Data, table: Data, *, all_logits: bool = False) -> Data:
        """The next stage's input, or the logits of each sequence's last token. It does not wait."""
        result, *self._data = self.function.consume(("all",) * all_logits, [x, table, *self._data])
        return result

    def clear(self) -> None:
        self._data = []

    def reserve(self, pages: int, slots: int) -> None:
        """The pools grow one by one, so that little memory is held twice."""
        self._data = self._data or [np.zeros((0, *x.entry), x.dtype) for x in self._pools]
        for i, pool in enumerate(self._pools):
            if (more := (pages if pool.is_paged else slots) - self._data[i].shape[0]) > 0:
                try:
                    self._extend(i, more)
                except OutOfMemoryError:
                    if not isinstance(self.executor, GpuExecutor):
                        raise
                    self.executor.release()
                    self._extend(i, more)

    def _extend(self, number: int, more: int) -> None:
        pool, device = self._pools[number], self.executor.device
        parts = [self._data[number], np.zeros((more, *pool.entry), pool.dtype)]
        self._data[number] = on_device(concatenate(parts, device), device)


def _parameter(pool: Pool) -> Parameter:
    return Parameter("pool", pool.dtype, ("pages" if pool.is_paged else "slots", *pool.entry))
