"""What a back end has found on this machine, and which of those devices are open."""

import functools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from pumice.core import interrupts
from pumice.core.errors import Error
from pumice.runtime.device import Device, DeviceInfo
from pumice.runtime.health import Health

D = TypeVar("D", bound=Device, covariant=True)
S = TypeVar("S")


class Survey(Generic[D]):
    def __init__(self) -> None:
        self.devices: list[DeviceInfo] = []
        self.identities: dict[str, bytes] = {}
        """The UUIDs of those that tell theirs, by id."""
        self.problems: list[str] = []
        self.opened: dict[str, D] = {}
        self._closed: set[str] = set()
        self._openers: dict[str, Callable[[], D]] = {}
        self._health, self._lock = Health(), threading.Lock()

    def add(self, info: DeviceInfo, opener: Callable[[], D], identity: bytes = b"") -> None:
        self.devices.append(info)
        self._openers[info.id] = opener
        if identity:
            self.identities[info.id] = identity

    def works(self, name: str) -> bool:
        """Whether it opens, and was never lost. One that does not open is tried only once."""
        if name not in self.opened and name not in self._closed:
            try:
                self.open(name)
            except Error as error:
                self._closed.add(name)
                self.problems.append(f"{name} could not be opened: {error}")
        return name in self.opened and not self.opened[name].health.is_lost

    def open(self, name: str) -> D:
        """The same one each time, until that is lost."""
        self._health.require()
        interrupts.rescue_dropped()
        with self._lock:
            if name not in self.opened or self.opened[name].health.is_lost:
                self.opened[name] = self._openers[name]()
            return self.opened[name]


def once(take: Callable[[], S]) -> Callable[[], S]:
    """Unlike `functools.cache`, it makes other threads wait for the first."""
    lock, taken = threading.Lock(), list[S]()

    @functools.wraps(take)
    def cached() -> S:
        if not taken:
            with lock:
                if not taken:
                    taken.append(take())
        return taken[0]

    return cached
