"""Whether this process can still use a device. Every back end keeps that here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pumice.core.errors import DeviceError, DeviceLostError

LOST = "the GPU was reset or removed, and all on it is gone; a new session opens it again"
_FORKED = (
    "a GPU cannot be used in a process that was forked after Pumice first looked for one; "
    'start workers with multiprocessing\'s "spawn" method'
)

_forks: list[None] = []
"""An item for each fork that led to this process. Asking for its id would take a system call."""
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Health:
    def __init__(self, when_lost: str = LOST) -> None:
        self._forks, self._when_lost = len(_forks), when_lost
        self.is_lost = False
        """Whether it was reset or removed. Opening it again then gives another."""
        self.is_closed = False
        """Whether Python is shutting down."""

    @property
    def may_call_driver(self) -> bool:
        """A lost device still takes the calls that destroy its objects."""
        return not self.is_closed and self._forks == len(_forks)

    def require(self) -> None:
        if self.is_closed or self._forks != len(_forks):
            raise DeviceError("Python is shutting down" if self.is_closed else _FORKED)
        if self.is_lost:
            raise DeviceLostError(self._when_lost)

    def note(self, error: BaseException | None) -> None:
        self.is_lost |= isinstance(error, DeviceLostError)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For calls into the driver: it refuses them after a loss, and remembers one."""
        self.require()
        try:
            yield
        except DeviceLostError as error:
            self.note(error)
            raise
