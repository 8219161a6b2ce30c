"""Makes Ctrl-C safe, and any other signal whose handler raises, as that of a timeout does.

Python runs a handler between any two instructions, also within a finaliser. Work that must not be
torn is `deferred`, and resources are given back through `when_dead`.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes enums, at five times the cost
import _thread
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

_SIGNALS = range(1, min(_signal.NSIG, 32))  # the real-time ones would add a third to a block's cost

_deferring: int | None = None
"""The main thread, while it is in a block. The child of another thread's fork has a new one."""
_handled: tuple[list[Any], list[int]] = [], []
"""The handlers of `_SIGNALS` as they were last seen, and the signals that Python handles."""
_arrived: dict[int, Callable[[], object]] = {}


class deferred:
    """A block within which Python's signal handlers wait. They run when the outermost ends."""

    __slots__ = ("_handlers",)

    def __enter__(self) -> None:
        global _deferring, _handled
        self._handlers: dict[int, Any] = {}
        thread = threading.get_ident()
        if thread == _deferring or thread != threading.main_thread().ident:
            return
        if (seen := [*map(_signal.getsignal, _SIGNALS)]) != _handled[0]:
            _handled = seen, [number for number in _SIGNALS if callable(seen[number - 1])]
        try:
            for number in _handled[1]:
                self._handlers[number] = seen[number - 1]
                _signal.signal(number, self._note)
        except BaseException:  # from a handler that was still in its place
            self._restore()
            raise
        if self._handlers:
            _deferring = thread

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Outside a block it passes the signal on, so it does no harm if it is left in place."""
        handle = partial(self._handlers[number], number, frame)
        if _deferring == threading.get_ident():
            _arrived[number] = handle
        else:
            handle()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)

    def __exit__(self, *_: object) -> None:
        global _deferring
        if not self._handlers:
            return
        _deferring = None
        try:
            self._restore()
        except BaseException:  # from a handler that is back in its place
            self._restore()
            raise
        finally:
            if _arrived:
                _handle_arrived()


def _handle_arrived() -> None:
    try:
        _arrived.pop(min(_arrived))()
    finally:
        if _arrived:
            _handle_arrived()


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
