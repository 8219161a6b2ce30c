"""The threads that compile pipelines and share out large copies."""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.interrupts import deferred
from pumice.core.pacing import in_background

T = TypeVar("T")

_THREADS = min(8, os.cpu_count() or 1)
_PATIENCE = 0.05  # seconds
_MOST_UNUSED = 4096
_SHARE_BYTES = 2 << 20  # less is copied sooner than a thread wakes

compilers = ThreadPoolExecutor(_THREADS, "pumice-compile")
_copiers = ThreadPoolExecutor(_THREADS, "pumice-copy")


def start(pool: ThreadPoolExecutor, task: Callable[[], T]) -> Future[T]:
    try:
        with deferred():
            return pool.submit(task)
    except RuntimeError:  # pools refuse work once the main thread has ended, but others go on
        future: Future[T] = Future()
        future.set_result(task())
        return future


def finish(future: Future[T]) -> None:
    """Wait for it. Ctrl-C within a future's own code may leave its lock held."""
    while True:
        with deferred():
            if wait([future], _PATIENCE).done:
                return


class Compilation(Generic[T]):
    """Starts at once, on another thread. If that fails, whoever needs it tries again."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build, self._future = build, start(compilers, build)
        self._result: T | None = None

    def result(self) -> T:
        if self._result is None:
            finish(self._future)
            with deferred():
                self._result = None if self._future.exception() else self._future.result()
            self._result = self._result or self._build()
        return self._result


class Finished(Compilation[T]):
    """One that needed no other thread."""

    def __init__(self, result: T) -> None:
        self._result = result


class Compilations(Generic[T]):
    """Each is made once. Those that nothing uses are forgotten, but for the most recent."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Compilation[T]] = WeakValueDictionary()
        self._recent: deque[Compilation[T]] = deque(maxlen=_MOST_UNUSED)
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[], T]) -> Compilation[T]:
        with self._lock:
            if (known := self._known.get(key)) is None:
                known = self._known[key] = Compilation(build)
                self._recent.append(known)
                count(**{"kernels_compiled_ahead" if in_background() else "kernels_compiled": 1})
            return known


def copy(target: NDArray, source: NDArray) -> None:
    """Copy into a contiguous `target`. One core moves a fraction of what the bus carries."""
    if (shares := target.nbytes // _SHARE_BYTES) < 2 or not source.flags.c_contiguous:
        np.copyto(target, source)
        return
    parts = (np.array_split(array.reshape(-1), min(_THREADS, shares)) for array in (target, source))
    pairs = zip(*parts, strict=True)
    own, *others = (partial(np.copyto, *pair) for pair in pairs)
    with deferred():
        pending = [start(_copiers, other) for other in others]
        try:
            own()
        finally:
            for share in pending:
                share.result()
