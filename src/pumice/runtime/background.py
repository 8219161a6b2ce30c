"""The one thread that does what no call waits for: compiling kernels that may be needed later."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress

from pumice.core import pacing
from pumice.core.interrupts import deferred

_thread = ThreadPoolExecutor(1, "pumice-background", pacing.enter_background)
_jobs: deque[Callable[[], None]] = deque()
_last: list[Future[None]] = []


def add(job: Callable[[], None], *, urgent: bool = False) -> None:
    (_jobs.appendleft if urgent else _jobs.append)(job)
    with deferred(), suppress(RuntimeError):  # Python is exiting
        _last[:] = [_thread.submit(_run_all)]


def settle() -> None:
    """Wait until every job is done. Benchmarks and tests do so before they measure."""
    wait(_last[:])


def _run_all() -> None:
    while _jobs and not _is_exiting():
        _jobs.popleft()()


def _is_exiting() -> bool:
    """Python then waits for this thread, and its pool refuses work."""
    try:
        _thread.submit(int)
    except RuntimeError:
        return True
    return False


if hasattr(os, "register_at_fork"):  # the child has no such thread, and no use for a GPU
    os.register_at_fork(after_in_child=_last.clear)
