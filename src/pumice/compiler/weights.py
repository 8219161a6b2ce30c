"""The constants that the plans of one runner have on its device. Each is there once."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from pumice.compiler.formulas import Tensor
from pumice.compiler.plan import Plan
from pumice.graph.evaluation import evaluate
from pumice.runtime import workers
from pumice.runtime.device import Buffer, Device

_UPLOADERS = 3


class Weights:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._buffers: WeakValueDictionary[Tensor, Buffer] = WeakValueDictionary()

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
        with ThreadPoolExecutor(_UPLOADERS, "pumice-upload") as pool:
            pending = {x: workers.start(pool, partial(self._upload, x)) for x in plan.weight_bytes}
            try:
                yield
                plan.buffers.update({key: upload.result() for key, upload in pending.items()})
            finally:
                pool.shutdown(cancel_futures=True)
                pending.clear()  # or an error's traceback would keep the others

    def _upload(self, key: Tensor) -> Buffer:
        if (buffer := self._buffers.get(key)) is None:
            with np.errstate(over="ignore"):
                array = evaluate([key.value], {})[0].astype(key.dtype, "C", copy=False)
            buffer = self._buffers[key] = self._device.upload(array)
        return buffer
