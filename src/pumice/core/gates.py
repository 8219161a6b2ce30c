"""Lets many threads in at once, or one alone."""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Gate:
    """Ctrl-C at any point leaves it as it should be. A count of threads would go wrong."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._inside: list[threading.Lock] = []
        self._threads: set[int] = set()

    @property
    def has_this_thread(self) -> bool:
        """As a signal handler may find. `alone` would then wait for ever."""
        return threading.get_ident() in self._threads

    def beside_others(self, action: Callable[[], T]) -> T:
        try:
            self._threads.add(threading.get_ident())
            with (presence := threading.Lock()):
                try:
                    with self._entrance:
                        self._inside.append(presence)
                    return action()
                finally:
                    if presence in self._inside:
                        self._inside.remove(presence)
        finally:
            self._threads.discard(threading.get_ident())

    def alone(self, action: Callable[[], T]) -> T:
        try:
            self._threads.add(threading.get_ident())
            with self._entrance:
                for presence in list(self._inside):
                    with presence:
                        pass
                return action()
        finally:
            self._threads.discard(threading.get_ident())
