"""The one thread that does what no call waits for: compiling kernels that may be needed later."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pumice.core import pacing

_thread = ThreadPoolExecutor(1, "pumice-background", pacing.enter_background)
_jobs: deque[Callable[[], None]] = deque()
_idle = threading.Condition()


def add(job: Callable[[], None], *, urgent: bool = False) -> None:
    with _idle:
        # The first is the one that runs.
        _jobs.insert(1 if urgent else len(_jobs), job)
        if len(_jobs) == 1:
            _go_on()


def settle() -> None:
    """Wait until every job is done. Benchmarks and tests do so before they measure."""
    with _idle:
        _idle.wait_for(lambda: not _jobs)


def _go_on() -> None:
    """One at a time, so that at exit, when the pool refuses work, Python waits for no more."""
    with suppress(RuntimeError):
        if _jobs:
            _thread.submit(_run, _jobs[0])
            return
    _jobs.clear()
    _idle.notify_all()


def _run(job: Callable[[], None]) -> None:
    try:
        job()
    finally:
        with _idle:
            _jobs.popleft()
            _go_on()
