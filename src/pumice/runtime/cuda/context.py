"""Calls into the driver: their errors, a card's context, and its one stream."""

import atexit
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cuda.bindings import driver

from pumice.core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from pumice.core.interrupts import deferred, when_dead
from pumice.runtime.health import Health
from pumice.runtime.timeline import DEPTH, Timeline

_LOST = "the GPU was reset, or a kernel has failed; CUDA works again only in a new process"
_SPIN_SECONDS = 0.01  # the driver waits by spinning, which is prompt but takes a core
_FATAL = {
    *("ASSERT", "CONTEXT_IS_DESTROYED", "ECC_UNCORRECTABLE", "HARDWARE_STACK_ERROR"),
    *("ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC"),
    *("LAUNCH_FAILED", "LAUNCH_TIMEOUT", "MISALIGNED_ADDRESS"),
}


def check(status: Any, action: str) -> None:
    if not status:
        return
    name, message = status.name.removeprefix("CUDA_ERROR_"), f"{action} gave {status.name}"
    if name in _FATAL:
        raise DeviceLostError(f"{message}: {_LOST}")
    raise (OutOfMemoryError if name == "OUT_OF_MEMORY" else DeviceError)(message)


def call(function: Any, *arguments: Any) -> Any:
    """Its first result, if it has any."""
    status, *results = function(*arguments)
    check(status, function.__name__)
    return results[0] if results else None


class CudaContext:
    """A card's primary context, which PyTorch and CuPy use too.

    It is current only within `with`, since those expect to find the one that they left.
    """

    def __init__(self, card: Any) -> None:
        self.handle = call(driver.cuDevicePrimaryCtxRetain, card)
        self.health = Health(_LOST)
        self.timeline = Timeline(self.health, self._drain)
        with deferred(), self:
            # Such a stream waits for the default one, where other libraries write shared memory.
            self.stream = call(driver.cuStreamCreate, 0)
            untimed = int(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self._events = [call(driver.cuEventCreate, untimed) for _ in range(DEPTH)]
        atexit.register(self._drain)  # no kernel may still be writing to the process's memory

    def __enter__(self) -> None:
        self.health.require()
        call(driver.cuCtxPushCurrent, self.handle)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.health.note(error)
        driver.cuCtxPopCurrent()

    def destroy(self, function: Any, *arguments: Any) -> None:
        """For finalisers, so it never raises."""
        if self.health.may_call_driver and not driver.cuCtxPushCurrent(self.handle)[0]:
            function(*arguments)
            driver.cuCtxPopCurrent()

    def destroy_with(self, owner: object, function: Any, *arguments: Any) -> None:
        when_dead(owner, self.timeline.after, partial(self.destroy, function, *arguments))

    def _drain(self) -> None:
        self.destroy(driver.cuStreamSynchronize, self.stream)

    def submit(self, enqueue: Callable[[Any], object], kept: object = None) -> int:
        """`enqueue` is given the stream. `kept` lives until the work has ended."""

        def start(slot: int) -> _CudaFence:
            with deferred(), self:
                enqueue(self.stream)
                call(driver.cuEventRecord, self._events[slot], self.stream)
            return _CudaFence(self, self._events[slot], kept)

        return self.timeline.submit(start)


class _CudaFence(NamedTuple):
    context: CudaContext
    event: Any
    kept: object

    def is_signalled(self) -> bool:
        with deferred(), self.context:
            (status,) = driver.cuEventQuery(self.event)
            if status == driver.CUresult.CUDA_ERROR_NOT_READY:
                return False
            check(status, "cuEventQuery")
        return True

    def wait(self, expected: float) -> None:
        start = time.perf_counter()
        while time.perf_counter() - start < expected - _SPIN_SECONDS and not self.is_signalled():
            time.sleep(_SPIN_SECONDS / 4)
        with deferred(), self.context:
            call(driver.cuEventSynchronize, self.event)
