"""Keeps a background thread from holding up the others.

A thread that wants Python's lock waits 5 ms for one that is busy, and a call to a GPU gives the
lock up many times. So the long loops of the compiler call `give_way`.
"""

import threading
import time

_TURN = 3e-4  # seconds of work, and then of sleep


class _Thread(threading.local):
    turn_ends: float | None = None


_thread = _Thread()


def enter_background() -> None:
    _thread.turn_ends = time.perf_counter()


def in_background() -> bool:
    return _thread.turn_ends is not None


def give_way() -> None:
    if (end := _thread.turn_ends) is not None and time.perf_counter() > end:
        time.sleep(_TURN)
        _thread.turn_ends = time.perf_counter() + _TURN
