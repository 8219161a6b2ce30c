"""Makes Ctrl-C safe. Python raises it between any two instructions, also within a finaliser.

Work that must not be torn is `deferred`, and resources are given back through `when_dead`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes enums, at five times the cost
import _thread
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from signal import SIGINT
from types import FrameType
from typing import Any


class deferred:
    """A block within which Ctrl-C waits. It takes effect when the block ends."""

    __slots__ = ("_arrived", "_handler")

    def __enter__(self) -> None:
        self._arrived: list[FrameType | None] = []
        is_main = threading.get_ident() == threading.main_thread().ident
        self._handler = _signal.getsignal(SIGINT) if is_main else None
        if callable(self._handler):
            _signal.signal(SIGINT, self._note)

    def _note(self, _: int, frame: FrameType | None) -> None:
        self._arrived.append(frame)

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(SIGINT, self._handler)
            if self._arrived:
                self._handler(SIGINT, self._arrived.pop())


class _Watch(weakref.ref[Any]):
    __slots__ = ("action", "arguments", "prompt")
    action: Callable[..., object]
    arguments: tuple[Any, ...]
    prompt: weakref.ref[Any]


_watches: dict[int, _Watch] = {}
_dead: deque[_Watch] = deque()


def when_dead(owner: object, action: Callable[..., object], *arguments: Any) -> None:
    """As `weakref.finalize`, but never at exit, and Ctrl-C can neither tear nor skip `action`.

    The death is noted by C code. If Ctrl-C then stops the burial, the next one makes up for it.
    """
    prompt = weakref.ref(owner, bury)  # the callback of an older reference comes later
    watch = _Watch(owner, _dead.append)
    watch.action, watch.arguments, watch.prompt = action, arguments, prompt
    _watches[id(watch)] = watch


def bury(_: object = None, *, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """Run the actions of all that has died. Late in Python's exit, this module's names are gone."""
    if is_finalizing() or not _dead:
        return
    with deferred():
        while True:
            try:
                watch = _dead.popleft()
            except IndexError:
                return
            del _watches[id(watch)]
            watch.action(*watch.arguments)


def _raise_again(others: Callable[[Any], object], lost: Any) -> None:
    """Python drops an exception that leaves a finaliser or this hook, so a thread sends it."""
    if isinstance(lost.exc_value, KeyboardInterrupt) and not sys.is_finalizing():
        _thread.start_new_thread(_thread.interrupt_main, ())
    else:
        others(lost)


def rescue_dropped() -> None:
    """From now on, Ctrl-C that falls into anyone's finaliser is raised again."""
    if getattr(sys.unraisablehook, "func", None) is not _raise_again:
        sys.unraisablehook = partial(_raise_again, sys.unraisablehook)
