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

    def beside_others(self, action: Callable[[], T]) -> T:
        with (presence := threading.Lock()):
            try:
                with self._entrance:
                    self._inside.append(presence)
                return action()
            finally:
                if presence in self._inside:
                    self._inside.remove(presence)

    def alone(self, action: Callable[[], T]) -> T:
        with self._entrance:
            for presence in list(self._inside):
                with presence:
                    pass
            return action()
