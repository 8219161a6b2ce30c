"""The `Device` interface on CUDA."""

import functools
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
from cuda.bindings import driver

from pumice.codegen import cuda
from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.features import Features
from pumice.core.interrupts import deferred
from pumice.ir.kernel import Kernel, Signature
from pumice.runtime import workers
from pumice.runtime.cuda import memory, nvrtc
from pumice.runtime.cuda.card import Card
from pumice.runtime.cuda.context import CudaContext, call
from pumice.runtime.cuda.recording import (
    CudaFunction,
    CudaGraph,
    CudaLaunches,
    CudaOpenRecording,
    CudaStopwatch,
)
from pumice.runtime.device import (
    Buffer,
    Copy,
    Dispatch,
    Level,
    OpenLevels,
    OpenRecording,
    Place,
    Program,
    Recording,
    Stopwatch,
    require_room,
)
from pumice.runtime.health import Health
from pumice.runtime.submits import STAGING_BYTES, in_turn, short_parts, stream, upload_staged

_MOST_STAGED = 256 << 20


class CudaDevice:
    target = "CUDA"

    def __init__(self, card: Card) -> None:
        self._card, self.info, self.features = card, card.info, card.features
        self.context = CudaContext(card.handle)
        self.timeline = self.context.timeline
        self._pools = {place: memory.pool(self.context, place, card.info.id) for place in Place}
        self._functions = workers.Compilations[CudaFunction]()

    @property
    def health(self) -> Health:
        return self.context.health

    def room(self) -> float:
        with deferred(), self.context:
            free: int = call(driver.cuMemGetInfo)
        return free + self._pools[Place.DEVICE].unused_bytes()

    def allocate(self, size: int, place: Place) -> Buffer:
        self.health.require()
        require_room(self, size)
        return self._pools[place].allocate(size)

    def share(self, size: int) -> Buffer | None:
        self.health.require()
        with deferred():
            return memory.share(self.context, size) if self._card.takes_pages else None

    def pin(self, array: NDArray) -> Buffer | None:
        """The driver stages on one thread. Our own staging is quicker, but pins a whole copy."""
        return self.upload(array) if array.nbytes > _MOST_STAGED else None

    def upload(self, array: NDArray) -> Buffer:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        buffer = self.allocate(data.nbytes, Place.DEVICE)
        if data.size <= STAGING_BYTES and not self.timeline.poll():  # so as not to wait
            upload_staged(self, data, buffer)
        else:
            self._copy(buffer.handle.address, data.ctypes.data, data.size)
        count(bytes_uploaded=data.nbytes)
        return buffer

    def download(self, buffer: Buffer) -> NDArray:
        data = np.empty(buffer.size, np.uint8)
        self._copy(data.ctypes.data, buffer.handle.address, data.size)
        count(bytes_downloaded=data.size)
        return data

    def _copy(self, target: int, source: int, size: int) -> None:
        """The driver stages ordinary memory by itself."""
        self.timeline.wait()
        with deferred():
            copy = partial(call, driver.cuMemcpyAsync, target, source, size)
            self.timeline.wait(self.context.submit(copy))

    def compile(self, kernel: Kernel, features: Features) -> Program:
        return self.load(kernel.signature, cuda.emit(kernel, features), features)

    def load(self, kernel: Signature, code: bytes, features: Features) -> Program:
        def build(source: bytes) -> CudaFunction:
            image = nvrtc.image(kernel.name, source, self._card.target)
            return CudaFunction(self.context, kernel, image)

        def start(source: bytes) -> workers.Compilation[CudaFunction]:
            return self._functions.get(source, partial(build, source))

        self.health.require()
        indirect = functools.cache(lambda: start(cuda.indirect(kernel, code)))
        return Program(kernel, code, start(code), indirect)

    def record(self, levels: Sequence[Level]) -> Recording:
        parts = short_parts(levels, self.features.performance)
        return in_turn(self.timeline, [CudaGraph(self.context, part) for part in parts])

    def record_open(self, levels: OpenLevels, capacities: Sequence[int]) -> OpenRecording:
        return CudaOpenRecording(self.context, self.allocate, levels, capacities)

    def submit(self, levels: Iterable[Level]) -> int:
        return stream(self, levels, partial(CudaLaunches, self.context))

    def stopwatch(self, commands: Sequence[Dispatch | Copy]) -> Stopwatch:
        return CudaStopwatch(self.context, commands, self.features.performance)
