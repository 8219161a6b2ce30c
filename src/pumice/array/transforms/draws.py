"""Numbers the draws of a random generator. A loop or a replay gets those that plain code would."""

import threading
from dataclasses import dataclass, field
from typing import Any

from pumice.array.core.conversion import number
from pumice.array.core.ndarray import Array
from pumice.array.lazy import tracing
from pumice.array.lazy.tape import AUTO, Node, serials
from pumice.core.dtypes import UINT32
from pumice.core.errors import UnsupportedError

_WORD = 1 << 32
_lock = threading.Lock()


def _word(value: int) -> Array:
    return Array(number(value, UINT32))


@dataclass
class Draws:
    """Those of one generator within a traced function. The words stand for the first one's."""

    low: Array = field(default_factory=lambda: Array(Node((), UINT32, AUTO)))
    high: Array = field(default_factory=lambda: Array(Node((), UINT32, AUTO)))
    count: int = 0


class Counter:
    def __init__(self, seed: int, used: int = 0, *, outlives: bool = False) -> None:
        """One that is made within a trace starts anew in each call, unless it `outlives` that."""
        self._seed, self._used, self._serial = seed, used, -1 if outlives else next(serials)
        self.key = _word(seed % _WORD), _word(seed // _WORD)
        self._high = _word(used // _WORD)

    def __reduce__(self) -> tuple[Any, ...]:
        return Counter, self.state

    @property
    def state(self) -> tuple[int, int]:
        """Its seed, and the draws that it has made."""
        return self._seed, self._used

    def restore(self, seed: int, used: int) -> None:
        """Traces have the arrays of the key, which therefore change in place."""
        with _lock:
            self._seed, self._used, self._high = seed, used, _word(used // _WORD)
            for word, value in zip(self.key, (seed % _WORD, seed // _WORD), strict=True):
                word._own(number(value, UINT32))

    def take(self, count: int) -> tuple[Array, Array]:
        """The low and the high word of the first of `count` draws. They all have that high one."""
        trace = tracing.repeating()
        if trace and self._serial < trace.start:
            draws = trace.draws.setdefault(self, Draws())
            draws.count += count
            _require_few(draws.count)
            return draws.low + (draws.count - count), draws.high
        _require_few(count)
        with _lock:
            if (low := self._used % _WORD) + count >= _WORD:
                self._used += _WORD - low
                self._high, low = _word(self._used // _WORD), 0
            self._used += count
            return _word(low), self._high


def _require_few(count: int) -> None:
    if count >= _WORD:
        raise UnsupportedError(f"one call cannot draw from a generator {count:,} times")
