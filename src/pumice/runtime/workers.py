"""The threads that compile pipelines and share out large copies."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np

from pumice.core.dtypes import NDArray

T = TypeVar("T")

_THREADS = min(8, os.cpu_count() or 1)
_SHARE_BYTES = 1 << 20
_LEAST_SHARES = 4  # less is copied sooner than threads wake

compilers = ThreadPoolExecutor(_THREADS, "pumice-compile")
_copiers = ThreadPoolExecutor(_THREADS, "pumice-copy")


def start(pool: ThreadPoolExecutor, task: Callable[[], T]) -> Future[T]:
    try:
        return pool.submit(task)
    except RuntimeError:  # pools refuse work once the main thread has ended, but others go on
        done: Future[T] = Future()
        done.set_result(task())
        return done


def copy(target: NDArray, source: NDArray) -> None:
    """Copy into a contiguous `target`. One core moves a fraction of what the bus carries."""
    if (shares := target.nbytes // _SHARE_BYTES) < _LEAST_SHARES or not source.flags.c_contiguous:
        np.copyto(target, source)
        return
    parts = (np.array_split(array.reshape(-1), min(_THREADS, shares)) for array in (target, source))
    pairs = zip(*parts, strict=True)
    own, *others = (partial(np.copyto, *pair) for pair in pairs)
    pending = [start(_copiers, other) for other in others]
    try:
        own()
    finally:
        for share in pending:
            share.result()
