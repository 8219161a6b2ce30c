"""Errors that kernels find after their call has returned. None of them is lost.

A read raises the error of what it depends on. The next step, wait or save raises all the others.
"""

from __future__ import annotations

import atexit
import copy
import functools
import os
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

_MOST_UNREPORTED, _MOST_NOTES = 1024, 10
_lock = threading.RLock()
_unreported: list[Fault] = []


@dataclass(eq=False)
class Fault:
    error: Error
    thread: threading.Thread = field(default_factory=threading.current_thread)
    """The one that queued the work."""
    is_reported: bool = False
    reports: ClassVar[int] = 0
    """How often any has been raised. Steps that follow a report must run again."""

    def report(self) -> Error:
        with _lock:
            self.is_reported = True
            Fault.reports += 1
            _unreported[:] = [x for x in _unreported if x is not self]
        return copy.copy(self.error)  # a traceback must not keep arrays alive for ever


class Spoiled(NamedTuple):
    """What a fault has done to a result."""

    fault: Fault
    lacks_step: bool = False
    """Whether it is just as before a step. The fault is then raised once, and it stays valid."""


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
        return None if found is None or (found.lacks_step and found.fault.is_reported) else found

    def require(self, position: int) -> None:
        if found := self.spoiled(position):
            self._timeline.wait()  # for the steps behind it, which do nothing
            if found.lacks_step:
                raise_unreported(found.fault.thread)
            raise found.fault.report()


def add(fault: Fault) -> Fault:
    with _lock:
        if len(_unreported) < _MOST_UNREPORTED:
            _unreported.append(fault)
    return fault


def raise_unreported(thread: threading.Thread | None) -> None:
    """The first error of that thread or of one that has ended. For None, of any thread."""

    def own() -> list[Fault]:
        return [x for x in _unreported[:] if thread in (None, x.thread) or not x.thread.is_alive()]

    if not _unreported or not own():
        return
    timeline.wait_for_all()
    if errors := [fault.report() for fault in own()]:
        for message in list(dict.fromkeys(map(str, errors)))[1:_MOST_NOTES]:
            errors[0].add_note(f"Later work failed too: {message}")
        raise errors[0]


def synchronize() -> None:
    """Wait for all work that is queued on any device, and raise an error that it has found."""
    timeline.wait_for_all()
    raise_unreported(None)


def _forget_parents() -> None:
    global _lock
    _lock = threading.RLock()
    _unreported.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parents)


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
