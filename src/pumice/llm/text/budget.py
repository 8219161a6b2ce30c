"""Bounds on the time and memory of a chat template, which Jinja's sandbox does not set."""

import re
import time
from collections.abc import ItemsView, KeysView, Mapping, Sequence, Sized, ValuesView
from typing import Any

from pumice.core.errors import InputError

SECONDS = 5.0
"""Of the thread's own processor time, so that a busy machine refuses nothing."""
LARGEST = 1 << 24
"""The characters in one value, the prompt included."""
TOTAL = 1 << 28
"""The characters in all values that a template makes."""

_ITEM = 16  # what an element of a container counts for, beside its contents
_WIDEST_INTEGER = 4096  # bits
_PADDING = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice", "round"}
_INSERTING = {"replace", "translate", "expandtabs", "indent", "wordwrap", "urlize"}
_FORMATTING = {"%", "format", "format_map", "strftime_now", "odd", "even", "divisibleby"}
_QUADRATIC = {"striptags", "wordwrap", "urlize", "pprint"}
_FIELD = re.compile(r"%(?:\([^%]*\))?[-+ #_^]*[\d.*]*|\{[^{}]*\{?")


class Budget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + SECONDS
        self._left = TOTAL
        self._steps = 0

    def step(self, cost: int = 1) -> None:
        self._left -= cost
        self._steps += 1
        require(self._left >= 0)
        # This clock is a system call.
        if (self._steps % 16 == 0 or cost > 1024) and time.thread_time() > self._deadline:
            raise InputError(f"the chat template ran for more than {SECONDS:g} s")

    def charge(self, value: Any) -> Any:
        """Pays for a value that the template has made, and returns it."""
        require(size_of(value) <= LARGEST)
        require(not isinstance(value, int) or value.bit_length() <= _WIDEST_INTEGER)
        self.step(len(value) if isinstance(value, str | bytes) else _ITEM * _length(value))
        return value


def require(fits: bool) -> None:
    if not fits:
        raise InputError("the chat template makes too much text of these messages")


def size_of(value: Any) -> int:
    """About the length of its text, or else something past `LARGEST`."""
    size, pending = 0, [value]
    while pending and size <= LARGEST:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, int):
            size += item.bit_length() // 3
        elif isinstance(item, dict | list | tuple | set | ItemsView | KeysView | ValuesView):
            size += _ITEM * len(item)
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return size


def foresee(name: str, operands: Sequence[Any]) -> None:
    """Refuses an operation that would pass the bounds in one go, before it can be charged."""
    if operands:
        require(_cost(name, operands[0], operands[1:]) <= TOTAL)
        require(name not in _QUADRATIC or size_of(operands[0]) <= 1 << 16)


def _cost(name: str, first: Any, rest: Sequence[Any]) -> int:
    if name == "*":
        count, repeated = (first, rest[0]) if isinstance(first, int) else (rest[0], first)
        is_repeat = isinstance(count, int) and isinstance(repeated, Sized)
        return count * size_of(repeated) if is_repeat else 0
    if name == "**":
        is_exact = isinstance(first, int) and isinstance(rest[0], int)
        return first.bit_length() * rest[0] * (TOTAL // _WIDEST_INTEGER) if is_exact else 0
    if name in _PADDING:
        return _most(rest) * (1 << 16 if name == "round" else _ITEM)
    if name in _INSERTING:
        is_found = name == "replace" and isinstance(first, str) and rest and type(rest[0]) is str
        return (first.count(rest[0]) if is_found else size_of(first)) * _most(rest)
    if name == "join":
        items = max(map(_length, [first, *rest]))
        separators = [size_of(part) for part in (first, *rest) if isinstance(part, str | bytes)]
        return size_of([first, *rest]) + items * max(separators, default=0)
    if name == "sum":
        return size_of(first) * _length(first) if rest else 0
    if name in _FORMATTING and isinstance(first, str | bytes):
        fields = _FIELD.findall(first if isinstance(first, str) else first.decode("latin-1"))
        # A width in an argument, or of seven digits, is of no use in a prompt.
        require(not any(re.search(r"\d{7}|\*|:.*\{", field) for field in fields))
        widths = sum(int(width) for field in fields for width in re.findall(r"\d+", field))
        return widths + len(fields) * size_of(list(rest))
    return 0


def _most(arguments: Sequence[Any]) -> int:
    return max((abs(x) if isinstance(x, int) else size_of(x) for x in arguments), default=8)


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list | tuple | Mapping) else 1
