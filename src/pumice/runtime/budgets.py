"""Keeps what one session allocates on a device within a limit."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from pumice.core.dtypes import NDArray
from pumice.core.errors import OutOfMemoryError
from pumice.core.interrupts import deferred, when_dead
from pumice.core.text import format_bytes
from pumice.runtime.device import Buffer, Device, Place


class Need(NamedTuple):
    """In bytes."""

    weights: int
    working: int

    def refusal(self, name: str, allowed: int, why: str) -> OutOfMemoryError:
        halving = ', precision="half"' * (name != "cpu")
        remedy = f"a quantised model{halving}" if self.weights > allowed else "smaller inputs"
        example = f', as in device=["{name}", "cpu"]' * (name != "cpu")
        return OutOfMemoryError(
            f"{name} needs {format_bytes(sum(self))} for this shape, {format_bytes(self.weights)} "
            f"of it for weights, and may use {format_bytes(max(allowed, 0))} ({why}). What would "
            f"help: {remedy}, more memory, or more devices{example}"
        )


class Budget:
    """A `Device` that counts the buffers that it gives out, for as long as they live."""

    def __init__(self, device: Device, limit: int) -> None:
        self._device, self.limit, self.used = device, limit, 0
        self._lock = threading.RLock()  # re-entrant: a finaliser may run while it is held

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def allocate(self, size: int, place: Place) -> Buffer:
        return self._counted(size, lambda: self._device.allocate(size, place))

    def upload(self, array: NDArray) -> Buffer:
        return self._counted(array.nbytes, lambda: self._device.upload(array))

    def share(self, size: int) -> None:
        """None: like `pin`, it spends memory for speed."""

    def pin(self, array: NDArray) -> None:
        return None

    def _counted(self, size: int, make: Callable[[], Buffer]) -> Buffer:
        with deferred():
            try:
                if self._add(size) > self.limit:
                    raise OutOfMemoryError(
                        f"{self._device.info.id} has no room for another {format_bytes(size)} "
                        f"within {format_bytes(self.limit)} (memory_limit)"
                    )
                buffer = make()
            except BaseException:
                self._add(-size)
                raise
            when_dead(buffer, self._add, -size)
        return buffer

    def _add(self, size: int) -> int:
        with self._lock:
            self.used += size
            return self.used


def limited(device: Device, limit: int | None) -> Device:
    return device if limit is None else cast(Device, Budget(device, limit))
