"""The constants that the plans of one executor have on its device. Each is there once."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from pumice.compiler.lower.formulas import StoredTensor
from pumice.compiler.plan.plan import Plan
from pumice.core.interrupts import deferred
from pumice.graph.evaluation import evaluate_each, related
from pumice.graph.value import Value
from pumice.runtime import workers
from pumice.runtime.device import Buffer, Device

_UPLOADERS = 3


class Weights:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: WeakValueDictionary[StoredTensor, Buffer] = WeakValueDictionary()

    def missing_bytes(self, plan: Plan) -> int:
        if plan.is_loaded:
            return 0
        return sum(size for key, size in plan.weight_bytes.items() if key not in self._buffers)

    def adopt(self, plan: Plan) -> None:
        """Let `plan` hold those of its weights that are there already."""
        found = ((key, self._buffers.get(key)) for key in plan.weight_bytes)
        plan.buffers.update((key, buffer) for key, buffer in found if buffer)

    def load(self, plan: Plan) -> None:
        with self.loading(plan):
            pass

    @contextmanager
    def loading(self, plan: Plan) -> Iterator[None]:
        """Other threads pack and upload its weights meanwhile."""
        if plan.is_loaded:
            yield
            return
        self.adopt(plan)
        missing: dict[Value, list[StoredTensor]] = {}
        for key in (x for x in plan.weight_bytes if x not in plan.buffers):
            missing.setdefault(key.value, []).append(key)
        pool, pending = (
            ThreadPoolExecutor(_UPLOADERS, "pumice-upload"),
            list[Future[dict[StoredTensor, Buffer]]](),
        )
        try:
            for group in related(list(missing)):
                pending.append(workers.start(pool, partial(self._upload, group, missing)))
            yield
            buffers = dict[StoredTensor, Buffer]()
            for upload in pending:
                workers.finish(upload)
                with deferred():
                    buffers.update(upload.result())
            plan.buffers.update(buffers)
        finally:
            with deferred():
                pool.shutdown(cancel_futures=True)
                pending.clear()  # or an error's traceback would keep the others

    def _upload(
        self, values: Sequence[Value], keys: Mapping[Value, Sequence[StoredTensor]]
    ) -> dict[StoredTensor, Buffer]:
        """What they have in common is computed once."""
        buffers = {}
        for value, array in evaluate_each(values, {}):
            for key in keys[value]:
                with np.errstate(over="ignore"):
                    stored = array.astype(key.dtype, "C", copy=False)
                buffers[key] = self._buffers[key] = self._device.upload(stored)
        return buffers
