"""Calls into the driver: their errors, a card's context, and streams to wait on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

from pumice.core.errors import DeviceError, DeviceLostError, OutOfMemoryError
from pumice.core.interrupts import deferred, when_dead
from pumice.runtime.health import Health

_LOST = "the GPU was reset, or a kernel has failed; CUDA works again only in a new process"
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
        self._idle: list[tuple[Any, Any]] = []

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
        when_dead(owner, self.destroy, function, *arguments)

    @contextmanager
    def stream(self, *, sleeps: bool = False) -> Iterator[Any]:
        """One of the caller's own. Even when interrupted, it ends only once the device is done.

        The driver waits by spinning, which is prompt but takes a core, unless it `sleeps`.
        """
        with deferred(), self:
            stream, alarm = lease = self._lease()
            try:
                yield stream
                if sleeps:
                    call(driver.cuEventRecord, alarm, stream)
                    call(driver.cuEventSynchronize, alarm)
                call(driver.cuStreamSynchronize, stream)
            except BaseException:  # also whatever a signal handler raises
                driver.cuStreamSynchronize(stream)
                raise
            finally:
                self._idle.append(lease)

    def _lease(self) -> tuple[Any, Any]:
        try:
            return self._idle.pop()
        except IndexError:
            flags = driver.CUevent_flags
            how = int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
            # Such a stream waits for the default one, where other libraries write shared memory.
            return call(driver.cuStreamCreate, 0), call(driver.cuEventCreate, how)
