"""Lets another thread stop a run, at the points where the run asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], None] | None] = ContextVar("check", default=None)


@contextmanager
def checking(check: Callable[[], None]) -> Iterator[None]:
    """Within the block, `poll` calls `check`, which raises to stop the work."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def poll() -> None:
    if check := _check.get():
        check()
