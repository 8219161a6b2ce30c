"""What Python code has read from outside itself, and whether that still holds."""

import functools
import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, is_dataclass
from types import BuiltinMethodType, MappingProxyType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.lazy.floats import is_traceable

MISSING: Any = object()
_SCALARS = tuple(x for x in np.generic.__subclasses__() if x is not np.flexible)
"""Not `np.void`, which is a view of an array's record."""
ATOMS: tuple[type, ...] = (type(None), int, float, complex, str, bytes, range, np.dtype, *_SCALARS)
CONTAINERS = (list, tuple, dict, set, frozenset, deque)
CACHE = type(functools.cache(len))
LENGTH = "length"

Getter = Callable[[Any, Any, Any], Any]
"""It takes an owner, a key and a default, as `getattr` does."""


def item(owner: Any, key: Any, default: Any) -> Any:
    try:
        return owner[key]
    except IndexError:
        return default


def referents(x: Any) -> list[Any]:
    """What an object of a C type holds."""
    if isinstance(x, weakref.ref):
        return [x()]
    own = [x.get(None)] if isinstance(x, ContextVar) else []
    return own + [y for y in gc.get_referents(x) if not isinstance(y, type)]


def outline(owner: Any, key: str | None, _default: Any) -> Any:
    """What an object's items and attributes do not tell: its keys, its length or its bytes."""
    if key is LENGTH or isinstance(owner, list | tuple | deque):
        return len(owner)
    if isinstance(owner, dict | set | frozenset | MappingProxyType):
        return tuple(owner)
    if isinstance(owner, np.ndarray | np.void):
        return owner.shape, owner.dtype, owner.tobytes()
    held = [(type(x), x) if isinstance(x, ATOMS) else id(x) for x in referents(owner)]
    if type(owner) is CACHE:
        return frozenset(held)  # a hit reorders them
    try:
        return held, bytes(memoryview(owner))
    except (TypeError, ValueError):
        return held


def content(cell: Any, _key: None, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


@dataclass(eq=False, slots=True)
class PythonRead:
    get: Getter
    owner: Any
    key: Any
    value: Any
    label: str
    is_used: bool = False
    """Whether it served for more than counting, collecting or printing."""
    is_concrete: bool = False
    """Whether the code has seen the value itself, and not only a tracer."""

    def current(self) -> Any:
        return self.get(self.owner, self.key, MISSING)

    def is_changed(self) -> bool:
        return not self.is_same(self.current())

    def is_same(self, new: Any) -> bool:
        old = self.value
        if new is old or type(new) is not type(old):
            return new is old
        if isinstance(old, float | complex | np.inexact):
            return repr(new) == repr(old)  # NaN is itself, and -0.0 is not 0.0
        is_plain = self.get is outline or isinstance(old, (*ATOMS, MethodType, BuiltinMethodType))
        return is_plain and bool(new == old)


class Changes(NamedTuple):
    floats: Sequence[Any]
    objects: Mapping[int, Any]
    """What has taken the place of an array or a container, by the id of that."""


def _is_record(x: Any) -> bool:
    return isinstance(x, (*CONTAINERS, SimpleNamespace)) or is_dataclass(type(x))


def _signature(x: Array) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.device, x._is_scalar


class PythonGuard:
    def __init__(
        self,
        reads: Sequence[PythonRead],
        floats: Sequence[PythonRead] = (),
        arrays: Iterable[int] = (),
    ) -> None:
        """The `floats` may change, and others may replace the arrays with the ids `arrays`."""
        self._reads, self._floats, self._arrays = reads, floats, frozenset(arrays)
        mutable = [x for x in reads if not isinstance(x.owner, tuple)]
        self._plain = [(x.get, x.owner, x.key, x.value) for x in mutable if x.get is not outline]
        self._outlines = [x for x in mutable if x.get is outline]
        self.unchanged = Changes([x.value for x in floats], {})
        self.culprit = ""
        """The read that failed last."""

    def changes(self, replaced: Mapping[int, Any] | None = None) -> Changes | None:
        """None if the code must run again. `replaced` has the arguments that are other objects."""
        if not replaced:
            for get, owner, key, value in self._plain:
                new = get(owner, key, MISSING)
                if new is not value and (type(new) is not MethodType or new != value):
                    break
            else:
                if not self._outlines or not any(map(PythonRead.is_changed, self._outlines)):
                    return self.unchanged
        return self._follow(dict(replaced or {}))

    def holds(self) -> bool:
        return self.changes() is not None

    def _follow(self, now: dict[int, Any]) -> Changes | None:
        """Reads again, in order, so that a container is found before its items."""
        floats = {}
        for read in self._reads:
            old = read.value
            new = read.get(now.get(id(read.owner), read.owner), read.key, MISSING)
            if not read.is_concrete and type(new) is type(old) and is_traceable(new):
                floats[read], fits = new, True
            elif read.get is not outline and (type(old) is Array or _is_record(old)):
                fits = now.setdefault(id(old), new) is new and self._may_replace(old, new)
            else:
                fits = read.is_same(new)
            if not fits:
                self.culprit = read.label
                return None
        objects = {old: new for old, new in now.items() if id(new) != old}
        return Changes([floats.get(x, x.value) for x in self._floats], objects)

    def _may_replace(self, old: Any, new: Any) -> bool:
        if new is old or type(new) is not type(old):
            return new is old
        if type(old) is not Array:
            return True
        return id(old) in self._arrays and _signature(old) == _signature(new)
