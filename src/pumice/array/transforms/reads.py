"""Follows access paths through Python's objects, and notes what they read from outside."""

import inspect
import io
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter, methodcaller
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.transforms.accesses import Access, Name, PathStep, Use, resolved
from pumice.array.transforms.generators import HostGenerators, is_generator
from pumice.array.transforms.guards import (
    ATOMS,
    CACHE,
    CONTAINERS,
    LENGTH,
    MISSING,
    PythonRead,
    content,
    item,
    outline,
    referents,
)
from pumice.array.transforms.objects import (
    Place,
    is_library,
    is_mixed_in,
    is_of_library,
    is_sealed,
    is_users,
    members_of,
    nested,
    own_names,
    parts,
    place_of,
    receiver_of,
    users_classes,
)
from pumice.array.transforms.parameters import Holder

BY_NAME = (attrgetter, methodcaller)
OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__")


class Followed(NamedTuple):
    trail: list[Place]
    """The places along a path, as far as they are plain."""
    value: Any
    label: str
    is_outside: bool
    """Whether the last place is."""


def _identity(place: Place) -> tuple[Any, ...]:
    get, owner, key = place
    if get is outline and type(owner) is MappingProxyType:  # `vars` makes a new one each time
        return get, id(referents(owner)[0]), key
    if get is outline and type(owner) is np.ndarray:  # equal views are one
        return get, owner.__array_interface__["data"], owner.shape, owner.strides, owner.dtype, key
    return get, id(owner), key


class Reads:
    """An object is outside if a path from a global, a closure or an argument has led to it."""

    def __init__(self) -> None:
        self.found: dict[tuple[Any, ...], PythonRead] = {}
        self.outside: dict[int, Any] = {}
        self.fixed: set[int] = set()
        """The ids of the arrays that code could reach unseen."""
        self.compared: set[int] = set()
        """The ids of the containers and NumPy arrays whose whole contents are read."""
        self.closures: dict[CodeType, list[dict[str, CellType]]] = defaultdict(list)
        self.iterators: list[str] = []
        self.generators = HostGenerators()
        self.cached: set[CodeType] = set()
        """The code of the functions whose results `functools` keeps."""
        self.names: set[str] = set()
        """Attributes that are read by name on unknown objects, as an `attrgetter` does."""
        self._written: set[tuple[Any, ...]] = set()
        self._opened: set[tuple[int, bool, bool]] = set()
        self._collecting: set[int] = set()

    def admit(self, x: Any, *, is_hidden: bool = False) -> None:
        """`x` is outside, and so is what a library reaches through it."""
        pending = [(x, is_hidden)]
        while pending:
            x, is_hidden = pending.pop()
            if isinstance(x, ATOMS) or id(x) in (self.fixed if is_hidden else self.outside):
                continue
            self.outside[id(x)] = x
            if is_hidden:
                self.fixed.add(id(x))
            pending += [(part, True) for part in self._within(x, is_hidden)]

    def _within(self, x: Any, is_hidden: bool) -> list[Any]:
        if is_generator(x):
            self.generators.admit(x)
        elif type(x) in BY_NAME:
            self.names.update(map(str, x.__reduce__()[1]))
        elif type(x) is CACHE and is_users(function := inspect.unwrap(x)):
            self.cached.add(function.__code__)
        elif type(x) is Array:
            return [x._view.base] if x._view else []
        elif type(x) is FunctionType:
            cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
            if not is_users(x):
                return [content(cell, None, None) for cell in cells.values()]
            self._enclose(x.__code__, cells)
            self.note((getattr, x, "__code__"), x.__name__)
            for name in (name for name in OF_FUNCTIONS[1:] if getattr(x, name)):
                self.note((getattr, x, name), label := f"{x.__name__}.{name}")
                for place in [(outline, getattr(x, name), LENGTH), *parts(getattr(x, name))]:
                    self.note(place, label)
            return [*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
        elif type(x) is partial:
            for part in (x.args, x.keywords):
                self.admit(part)
                self.open(part, "an argument of `partial`")
            self.admit(x.func)
            self.open(x.func, "the function of `partial`")
            return [x.func]
        elif isinstance(x, CONTAINERS):
            return [*(x.values() if isinstance(x, dict) else x)] if is_hidden else []
        elif isinstance(x, Holder):
            return [*vars(x).values()]
        elif inspect.isroutine(x):
            self.admit(receiver_of(x))
            return [getattr(x, "__func__", None)]
        return []

    def _enclose(self, code: CodeType, cells: dict[str, CellType]) -> None:
        """A frame does not show its cells, so those of each function are noted for its code."""
        self.closures[code].append(cells)
        for inner in nested(code):
            self._enclose(inner, {x: cells[x] for x in inner.co_freevars if x in cells})

    def store(self, place: Place) -> None:
        self._written.add(_identity(place))

    def note(
        self, place: Place, label: str, *, is_used: bool = True, is_concrete: bool = True
    ) -> PythonRead | None:
        """None where the code reads what it has stored itself."""
        if (key := _identity(place)) in self._written:
            if (earlier := self.found.get(key)) is not None:
                earlier.is_used |= is_used
            return None
        if (read := self.found.get(key)) is None:
            read = self.found[key] = PythonRead(
                *place, place[0](place[1], place[2], MISSING), label
            )
            if place[0] is not outline:
                self.admit(read.value)
        read.is_used |= is_used
        read.is_concrete |= is_concrete
        return read

    def follow(
        self, access: Access, root: Place, index: Callable[[Name], Any], *, is_outside: bool
    ) -> Followed:
        """All places but the last are noted."""
        trail, label = [root], access.root.name if access.root else ""
        value, is_used = root[0](root[1], root[2], MISSING), not access.is_idle
        for step in access.steps:
            if type(value) is Array:  # it has no places, and its index may stay a tracer
                break
            key = resolved(step.key, index)
            place = None if value is MISSING else place_of(value, PathStep(step.is_attribute, key))
            if place is None:
                break
            if is_outside:
                self.note(trail[-1], label, is_used=is_used)
            is_outside = id(value) in self.outside
            label += f".{key}" if step.is_attribute else f"[{key!r}]"
            if type(value) is ModuleType:
                if is_outside := not is_library(vars(value)):
                    self.outside[id(place[1])] = place[1]
            elif place[0] is getattr and not is_outside and not is_of_library(value):
                kind = value if isinstance(value, type) else type(value)
                if key not in own_names(value) and access.use is not Use.STORE:
                    self.note(place_of(kind, step) or place, label, is_used=is_used)
            trail.append(place)
            value = place[0](place[1], place[2], MISSING)
        return Followed(trail, value, label, is_outside)

    def open(self, whole: Any, label: str, *, is_used: bool = True, objects: bool = False) -> None:
        """`whole` goes where its use cannot be seen, so all of it counts as read.

        The attributes of a user's objects, other than data classes, count only with `objects`.
        """
        pending, seen = [(whole, objects)], dict[tuple[int, bool], Any]()
        while pending:
            x, objects = pending.pop()
            if isinstance(x, ATOMS) or type(x) is Array or (id(x), objects) in seen:
                continue
            seen[id(x), objects] = x
            is_mapped = isinstance(x, np.memmap) and x.mode == "r"
            if is_mapped or (type(x) is ModuleType and x is not whole):
                continue  # too large to read again at each call
            if type(x) is not CACHE and inspect.isroutine(x):
                self.generators.use(x)
                if not is_users(x):
                    pending.append((getattr(x, "__func__", None), objects))
                    pending.append((receiver_of(x), objects or is_mixed_in(x)))
                continue
            if is_outside := id(x) in self.outside:
                if (id(x), is_used, objects) in self._opened:
                    continue
                self._opened.add((id(x), is_used, objects))
            places = (
                self._note_whole(x, label, is_used, objects) if is_outside else parts(x, objects)
            )
            if is_used or not isinstance(x, CONTAINERS):
                members = members_of(x)
                for member in members if is_outside else ():
                    self.admit(member)
                values = [*(get(owner, key, None) for get, owner, key in places), *members]
                pending += [(value, objects) for value in values]

    def _note_whole(self, x: Any, label: str, is_used: bool, objects: bool) -> list[Place]:
        if isinstance(x, (*CONTAINERS, np.ndarray)) or is_sealed(x):
            self.note((outline, x, None), label, is_used=is_used)
            if is_used:
                self.compared.add(id(x))
        elif is_used and isinstance(x, Iterator) and not isinstance(x, io.IOBase):
            self.iterators.append(label)
        if not is_used:
            self._collecting.add(id(x))
        places = parts(x, objects) if is_used or not isinstance(x, list | tuple) else []
        if objects and (places or not is_of_library(x)):  # `hasattr` reads what is not there
            for names in [own_names(x), *map(vars, users_classes(x))]:
                self.note((outline, names, None), label, is_used=is_used)
        for place in places:
            self.note(place, label, is_used=is_used, is_concrete=is_used)
        return places

    def open_slice(self, x: Any, key: Any, label: str, *, is_used: bool, objects: bool) -> None:
        """Only `x[key]` counts as read, if that is a slice or a view."""
        keys = [y for part in (key if type(key) is tuple else [key]) for y in _bounds(part)]
        is_basic = all(type(y) is int or y is None or y is ... for y in keys)
        if is_basic and id(x) in self.outside:
            with suppress(IndexError, TypeError, ValueError):  # the code is about to raise it
                if type(x) is np.ndarray:
                    self.admit(x := x[key])
                elif type(x) in (list, tuple) and type(key) is slice:
                    self.note((outline, x, LENGTH), label, is_used=is_used)
                    for position in range(len(x))[key]:
                        self.note((item, x, position), label, is_used=is_used)
                    x = x[key]
        self.open(x, label, is_used=is_used, objects=objects)

    def join_aliases(self) -> None:
        """What is changed through one path and used through another counts as used."""
        found = list(self.found.values())
        used = [x for x in found if x.is_used]
        for read in (x for x in found if not x.is_used and x.is_changed()):
            now = read.current()
            read.is_used = any(_is_alias(read, now, other) for other in used)
        arrays = [x for x in found if isinstance(x.owner, np.ndarray)]
        for read in (x for x in arrays if not x.is_concrete):
            others = (x for x in arrays if x.is_concrete)
            read.is_concrete = any(np.may_share_memory(read.owner, x.owner) for x in others)

    def advanced(self, earlier: "Reads | None" = None) -> list[str]:
        """What the code has both used and changed.

        With the `final` reads of its run before, a change that it undoes or repeats is none.
        """
        found = earlier.found if earlier else {}
        used = ((found.get(key, x), x) for key, x in self.found.items() if x.is_used)
        return [*self.iterators, *(x.label for before, x in used if before.is_changed())]

    def final(self) -> "Reads":
        """The same places, with the values that they have now."""
        reads = Reads()
        reads.found = {key: replace(x, value=x.current()) for key, x in self.found.items()}
        return reads

    def overwritten(self) -> list[PythonRead]:
        return [x for key, x in self.found.items() if key in self._written]

    def lasting(self) -> list[PythonRead]:
        """All but the counters and logs that the code keeps, and the arrays that are inputs."""
        kept = (x for x in self.found.values() if x.is_used or not self._is_tally(x))
        return [x for x in kept if x.is_concrete or x.get is not outline]

    def _is_tally(self, read: PythonRead) -> bool:
        is_written = _identity((read.get, read.owner, read.key)) in self._written
        is_written = is_written or id(read.owner) in self._collecting
        is_written = is_written and isinstance(read.value, ATOMS)
        return is_written or read.get is outline or read.is_changed()


def _is_alias(changed: PythonRead, now: Any, used: PythonRead) -> bool:
    a, b = changed.owner, used.owner
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.may_share_memory(a, b)
    if a is b and changed.get is outline:
        return True
    if a is b and changed.get is item:  # an index may count from either end
        return used.value is now
    return isinstance(changed.key, str) and changed.key == used.key and used.value is now


def _bounds(key: Any) -> list[Any]:
    return [key.start, key.stop, key.step] if type(key) is slice else [key]
