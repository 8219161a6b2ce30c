"""The order of a device's work. A submit gets a ticket, and submits end in the order of those.

So the device may reuse memory at once. The host may touch it only after a ticket has passed.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet

from pumice.core.interrupts import deferred
from pumice.runtime.health import Health

DEPTH = 16
"""The most submits in flight."""


class Fence(Protocol):
    """Marks the end of one submit, and keeps alive what that needs."""

    def is_signalled(self) -> bool:
        """It does not block. Where a driver cannot tell, it is false."""

    def wait(self, expected: float) -> None:
        """Until the results are visible to the host. That should take `expected` seconds."""


class Timeline:
    def __init__(self, health: Health, drain: Callable[[], None]) -> None:
        """`drain` waits for the whole queue, and never raises."""
        self.health, self._drain = health, drain
        self.submitted = self._completed = 0
        self._fences: list[Fence | None] = [None] * DEPTH
        self._waiting = [threading.RLock() for _ in range(DEPTH)]  # a signal handler may wait too
        self._submitting = threading.Lock()
        self._chores: deque[tuple[int, Callable[[], object]]] = deque()
        self._tidying = threading.RLock()
        _timelines.add(self)

    def submit(self, start: Callable[[int], Fence]) -> int:
        """`start` submits the work. It is given a slot below `DEPTH`, whose last work has ended."""
        while True:
            with self._submitting:
                self.health.require()
                if (ticket := self.submitted + 1) - DEPTH <= self._completed:
                    try:
                        self._fences[ticket % DEPTH] = start(ticket % DEPTH)
                        self.submitted = ticket
                    except BaseException:  # the driver may have the work, which has no ticket
                        with deferred():
                            self._drain()
                        raise
                    return ticket
            self.wait(ticket - DEPTH)

    def has_passed(self, ticket: int) -> bool:
        """As far as the last `wait` or `poll` has seen."""
        return ticket <= self._completed or self.health.is_lost

    def wait(self, ticket: int | None = None, expected: float = 0) -> None:
        """For that ticket, or for all. Ctrl-C ends the waiting, but not the work."""
        last = self.submitted if ticket is None else ticket
        self.health.require()
        if self._chores:
            self._tidy()  # while the device is busy
        while (ticket := self._completed + 1) <= last:
            with self._waiting[ticket % DEPTH]:
                self._end(ticket, expected if ticket == last else 0)
        if self._chores:
            self._tidy()

    def poll(self) -> bool:
        """Take note of the work that has ended. Returns whether that is all."""
        while (ticket := self._completed + 1) <= self.submitted and self._try_to_end(ticket):
            pass
        if self._chores:
            self._tidy()
        return self._completed == self.submitted

    def _try_to_end(self, ticket: int) -> bool:
        self.health.require()
        with deferred():
            if not (lock := self._waiting[ticket % DEPTH]).acquire(blocking=False):
                return False
            try:
                fence = self._fences[ticket % DEPTH]
                if ticket > self._completed and fence and fence.is_signalled():
                    self._end(ticket, 0)
            finally:
                lock.release()
        return ticket <= self._completed

    def _end(self, ticket: int, expected: float) -> None:
        if ticket <= self._completed:
            return
        if fence := self._fences[ticket % DEPTH]:
            fence.wait(expected)
        if ticket > self._completed:  # unless a signal handler has waited meanwhile
            self._fences[ticket % DEPTH] = None
            self._completed = ticket

    def after(self, action: Callable[[], object]) -> None:
        """Do it once all that is now in flight has ended. It never blocks, as finalisers need."""
        if self.has_passed(self.submitted):
            action()
        else:
            self.later(action)

    def later(self, action: Callable[[], object]) -> None:
        """As `after`, but not before the host next waits for the device."""
        self._chores.append((self.submitted, action))

    @property
    def has_chores(self) -> bool:
        return bool(self._chores)

    def _tidy(self) -> None:
        with deferred(), self._tidying:
            while self._chores and self.has_passed(self._chores[0][0]):
                self._chores.popleft()[1]()


_timelines = WeakSet[Timeline]()


def wait_for_all() -> None:
    for timeline in list(_timelines):
        if timeline.health.may_call_driver and not timeline.health.is_lost:
            timeline.wait()
