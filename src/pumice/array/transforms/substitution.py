"""Puts a tracer where a function is about to load a float, and takes stray tracers out again.

A tracer stays in a variable for one instruction. CPython switches threads and runs signal handlers
only when a Python function starts, after a call, and at a backward jump. None of those happens
between putting the tracer and taking it back, so no other thread sees it.
"""

import ctypes
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, starmap
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from pumice.array.core.ndarray import Array
from pumice.array.lazy.floats import FloatTape, NumberTracer
from pumice.array.transforms.accesses import PythonInstruction
from pumice.array.transforms.guards import ATOMS, MISSING, content
from pumice.array.transforms.objects import Place, parts

Call = tuple[Any, ...]
"""A function and its arguments."""

_DEEPEST = 32

if sys.version_info < (3, 13):
    _write_back = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )
else:

    def _write_back(_frame: FrameType, _clear: int) -> None:
        pass


def local(frame: FrameType, name: str, default: Any) -> Any:
    names = frame.f_locals
    _write_back(frame, 0)  # at once, or the stale copy would undo another thread's write to a cell
    return names.get(name, default)


def _set_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    _write_back(frame, 0)


def _assignment(place: Place, value: Any) -> Call:
    """It bypasses a subclass's methods."""
    get, owner, key = place
    if get is local:
        return _set_local, owner, key, value
    if get is content:
        return setattr, owner, "cell_contents", value
    if get is getattr:
        return (type if isinstance(owner, type) else object).__setattr__, owner, key, value
    kind = next(x for x in (dict, list, type(owner)) if isinstance(owner, x))
    return getattr(kind, "__setitem__", operator.setitem), owner, key, value


def put(place: Place, value: Any) -> None:
    with suppress(AttributeError, TypeError, ValueError):  # it is read-only
        operator.call(*_assignment(place, value))


class Substitution(NamedTuple):
    offsets: tuple[int, ...]
    """Those of the instruction that loads the value."""
    place: Place
    old: Any
    new: Any
    on_failure: Callable[[], object]

    def undoing(self) -> Call:
        get, owner, key = self.place
        is_inherited = get is getattr and key not in getattr(owner, "__dict__", (key,))
        if is_inherited and getattr(type(owner), key, self.old) is self.old:
            return (type if isinstance(owner, type) else object).__delattr__, owner, key
        return _assignment(self.place, self.old)


def substitution(
    trail: Sequence[Place],
    loads: Sequence[PythonInstruction],
    new: Any,
    on_failure: Callable[[], object],
) -> Substitution | None:
    """Makes the path along `trail` lead to `new`. None if that cannot be done unseen."""
    if not 0 < len(trail) <= len(loads):
        return None
    (get, owner, key), load = (place := trail[-1]), loads[len(trail) - 1]
    if isinstance(owner, tuple):
        items = list(owner)
        items[key] = new
        return substitution(trail[:-1], loads, tuple.__new__(type(owner), items), on_failure)
    if load.op == "CALL":  # `get` ends in a chance to switch threads, so it is given another dict
        is_plain = getattr(type(owner), "get", None) is dict.get
        return substitution(trail[:-1], loads, {key: new}, on_failure) if is_plain else None
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    if not load.offsets or not (has_gil or get is local or threading.active_count() == 1):
        return None
    return Substitution(load.offsets, place, get(owner, key, MISSING), new, on_failure)


class _Undoing(chain[Any]):
    """A trace function that runs its iterables in C, and then calls the one item that they give."""

    __call__ = property(next)


def substituted(changes: Sequence[Substitution], resume: Callable[..., Any]) -> Any:
    """Makes the `changes`. Returns a trace function that undoes them and goes on with `resume`."""
    reads = starmap(operator.call, [(*x.place, MISSING) for x in changes])
    are_same = map(operator.is_, reads, [x.old for x in changes])
    puts = starmap(operator.call, [_assignment(x.place, x.new) for x in changes])
    undos = starmap(operator.call, [x.undoing() for x in changes])
    undoing = _Undoing(filter(None, undos), [resume])
    try:  # `in` runs an iterator, and is not a call
        if False not in are_same and True not in puts:
            return undoing
    except (AttributeError, TypeError, ValueError):  # it is read-only
        pass
    for change in changes:
        change.on_failure()
    return resume


def type_of(x: Any) -> type:
    """Takes the place of `type`, which would tell a tracer from a number."""
    return x.__class__ if isinstance(x, NumberTracer) else type(x)


def length_of(x: Any) -> int:
    """Takes the place of `len`, which gives only ints, and so would fix a traced size."""
    return x.shape[0] if type(x) is Array and x.shape else len(x)


def remove_tracers(tape: FloatTape, places: Iterable[Place], outside: dict[int, Any]) -> None:
    """Replaces the tracers that the function has stored, at any depth, by their values."""
    done: dict[int, tuple[Any, Any]] = {}

    def clean(place: Place, depth: int) -> None:
        old = place[0](place[1], place[2], None)
        if id(old) not in outside and (new := cleaned(old, depth)) is not old:
            put(place, new)

    def cleaned(x: Any, depth: int) -> Any:
        if isinstance(x, NumberTracer):
            return x.traced if x.sums is tape else x
        if isinstance(x, (*ATOMS, ModuleType)) or depth > _DEEPEST:
            return x
        if id(x) in done:
            return done[id(x)][1]
        done[id(x)] = x, x
        if isinstance(x, tuple | frozenset):
            if any(map(operator.is_not, x, items := [cleaned(y, depth + 1) for y in x])):
                base: Any = tuple if isinstance(x, tuple) else frozenset
                done[id(x)] = x, base.__new__(type(x), items)
            return done[id(x)][1]
        if type(x) in (dict, set):
            keys = [cleaned(key, depth + 1) for key in list(x)]
            if any(map(operator.is_not, x, keys)):
                items = [*zip(keys, x.values(), strict=True)] if type(x) is dict else keys
                x.clear()
                x.update(items)
        cells = x.__closure__ or () if type(x) is FunctionType else ()
        for place in [*parts(x, objects=True), *((content, cell, None) for cell in cells)]:
            clean(place, depth + 1)
        return x

    for place in places:
        clean(place, 0)
    for x in list(outside.values()):
        if not tape.has_tracers():
            break
        cleaned(x, 0)
