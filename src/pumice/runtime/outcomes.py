"""Errors that kernels find after their call has returned. None of them is lost.

A read raises the error of what it depends on. The next step, wait or save raises all the others.
"""

from __future__ import annotations

import atexit
import copy
import functools
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from pumice.core.errors import Error
from pumice.core.interrupts import deferred
from pumice.runtime import timeline
from pumice.runtime.timeline import Timeline

_MOST_UNREPORTED = 1024
_lock = threading.RLock()
_unreported: list[Fault] = []


@dataclass(eq=False)
class Fault:
    error: Error
    thread: threading.Thread = field(default_factory=threading.current_thread)
    """The one that queued the work."""
    is_reported: bool = False
    reports: ClassVar[int] = 0

    def report(self) -> Error:
        with _lock:
            self.is_reported = True
            Fault.reports += 1
            _unreported[:] = [x for x in _unreported if x is not self]
        return copy.copy(self.error)  # a traceback must not keep arrays alive for ever


class Spoiled(NamedTuple):
    """What a fault has done to a result."""

    fault: Fault
    is_valid: bool = False
    """Whether it only lacks a step. Then the fault is raised once, and the result can be read."""


class Outcome:
    """What the checks of one run find, and those of the runs that gave it its inputs."""

    def __init__(
        self,
        line: Timeline,
        ticket: int,
        find: Callable[[], Mapping[int, Spoiled]],
        *,
        is_step: bool,
    ) -> None:
        """`find` gives the spoiled outputs by position, once the run has ended."""
        self._timeline, self._ticket, self.is_step = line, ticket, is_step
        self._find: Callable[[], Mapping[int, Spoiled]] | None = find
        self._spoiled: Mapping[int, Spoiled] = {}
        self.is_clean = False
        """Whether it has ended, and spoiled nothing."""
        self.thread = threading.current_thread()
        _report_at_exit()
        line.after(self.wait)

    @property
    def is_pending(self) -> bool:
        return self._find is not None

    def wait(self) -> None:
        if self._find is None:
            return
        if not self._timeline.has_passed(self._ticket):
            self._timeline.wait(self._ticket)
        with deferred(), _lock:
            if (find := self._find) is not None:
                self._spoiled, self._find = find(), None
                self.is_clean = not self._spoiled

    def spoiled(self, position: int) -> Spoiled | None:
        """It waits for the run."""
        self.wait()
        found = self._spoiled.get(position)
        return None if found is None or (found.is_valid and found.fault.is_reported) else found

    def require(self, position: int) -> None:
        if found := self.spoiled(position):
            self._timeline.wait()  # for the steps behind it, which do nothing
            if found.is_valid:
                raise_unreported(found.fault.thread)
            raise found.fault.report()


def add(fault: Fault) -> Fault:
    with _lock:
        if len(_unreported) < _MOST_UNREPORTED:
            _unreported.append(fault)
    return fault


def raise_unreported(thread: threading.Thread | None = None) -> None:
    """The first error of this thread, or of one that has ended. It names how many followed."""
    if not _unreported:
        return
    own = thread or threading.current_thread()
    if not any(x.thread is own or not x.thread.is_alive() for x in _unreported[:]):
        return
    timeline.wait_for_all()
    faults = [x for x in _unreported[:] if x.thread is own or not x.thread.is_alive()]
    if errors := [fault.report() for fault in faults]:
        for message in list(dict.fromkeys(map(str, errors)))[1:10]:
            errors[0].add_note(f"Later work failed too: {message}")
        raise errors[0]


def synchronize() -> None:
    """Wait for all work that is queued on any device, and raise an error that it has found."""
    timeline.wait_for_all()
    raise_unreported()


@functools.cache
def _report_at_exit() -> None:
    """This is registered after the devices' own handlers, and so runs before them."""

    @atexit.register
    def report() -> None:
        with suppress(Error):
            timeline.wait_for_all()
        for message in dict.fromkeys(str(fault.error) for fault in _unreported):
            print(
                f"pumice: work whose result was never read has failed: {message}", file=sys.stderr
            )
