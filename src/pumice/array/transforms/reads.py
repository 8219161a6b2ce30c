"""Follows access paths through Python's objects, and notes what they read from outside."""

import argparse
import inspect
import io
import pickle
import random
import sys
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.transforms.accesses import Access, Name, PathStep, Use, accesses
from pumice.array.transforms.guards import (
    ATOMS,
    CONTAINERS,
    MISSING,
    Getter,
    PythonGuard,
    PythonRead,
)
from pumice.array.transforms.guards import content as cell_content
from pumice.array.transforms.guards import item as sequence_item
from pumice.array.transforms.guards import outline as container_outline
from pumice.array.transforms.parameters import Holder

Place = tuple[Getter, Any, Any]
"""How to read it, its owner and its key."""

_LIBRARIES = {"pumice", "numpy", "ml_dtypes"}
_STANDARD = inspect.__file__.removesuffix("inspect.py")
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_SEQUENCES = (list, tuple, deque)
_DEEPEST = 32


def is_library(names: dict[str, Any]) -> bool:
    """Whether a module's globals are those of Pumice, NumPy or Python, whose state is their own."""
    package, file = str(names.get("__name__")).partition(".")[0], names.get("__file__")
    is_standard = package in sys.stdlib_module_names and (not file or file.startswith(_STANDARD))
    return is_standard or package in _LIBRARIES


def is_users(function: Any) -> bool:
    function = function.__func__ if type(function) is MethodType else function
    return type(function) is FunctionType and not is_library(function.__globals__)


def nested(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if isinstance(x, CodeType)]


def _attributes(x: Any) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(x, "__dict__"))
    except AttributeError:
        slots = (vars(kind).items() for kind in type(x).__mro__ if "__slots__" in vars(kind))
        names = [name for own in slots for name, y in own if type(y) is MemberDescriptorType]
        return {name: getattr(x, name, None) for name in names}


def _is_of_library(x: Any) -> bool:
    kind = x if isinstance(x, type) else type(x)
    module = x if isinstance(x, ModuleType) else sys.modules.get(kind.__module__)
    return module is not None and is_library(vars(module))


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.SystemRandom):
        return generator.randbytes(16)
    return pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator)


def place_of(owner: Any, step: PathStep) -> Place | None:
    """None unless it can be read without running anyone's code."""
    kind, key = type(owner), step.key
    if not step.is_attribute:
        read = getattr(kind, "__getitem__", None)
        if read is dict.__getitem__ and isinstance(key, ATOMS):
            return dict.get, owner, key
        if kind is MappingProxyType and isinstance(key, ATOMS):
            return MappingProxyType.get, owner, key
        if kind is np.ndarray:
            index = key if type(key) is tuple else (key,)
            is_plain = len(index) == owner.ndim and all(type(x) is int for x in index)
        else:
            is_plain = type(key) is int and any(read is x.__getitem__ for x in _SEQUENCES)
        return (sequence_item, owner, key) if is_plain else None
    if kind is ModuleType:
        return dict.get, vars(owner), key
    if issubclass(kind, tuple) and key in getattr(kind, "_fields", ()):
        return sequence_item, owner, owner._fields.index(key)
    if issubclass(kind, (*ATOMS, Array, np.ndarray)) or kind in CONTAINERS:
        return None
    found = inspect.getattr_static(owner, key, MISSING)
    if found is MISSING:
        return None if hasattr(kind, "__getattr__") else (getattr, owner, key)
    is_plain = type(found) in (FunctionType, MemberDescriptorType, staticmethod, classmethod)
    return (getattr, owner, key) if is_plain or not hasattr(type(found), "__get__") else None


def _identity(place: Place) -> tuple[Any, ...]:
    return place[0], id(place[1]), place[2]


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
        self._written: set[tuple[Any, ...]] = set()
        self._opened: set[tuple[int, bool]] = set()
        self._generators: dict[int, tuple[Any, bytes]] = {}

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
        if isinstance(x, _GENERATORS):
            self._generators.setdefault(id(x), (x, _state(x)))
        elif type(x) is Array:
            return [x._view.base] if x._view else []
        elif type(x) is FunctionType:
            cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
            if not is_users(x):
                return [cell_content(cell, None, None) for cell in cells.values()]
            self._enclose(x.__code__, cells)
            self.note((getattr, x, "__code__"), x.__name__)
            return [*(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
        elif type(x) is partial:
            for part in (x.args, x.keywords):
                self.admit(part)
                self.open(part, "an argument of `partial`")
            return [x.func]
        elif isinstance(x, CONTAINERS):
            return [*(x.values() if isinstance(x, dict) else x)] if is_hidden else []
        elif isinstance(x, Holder):
            return [*vars(x).values()]
        elif inspect.isroutine(x) and not isinstance(y := getattr(x, "__self__", None), ModuleType):
            self.admit(y)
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
        self, place: Place, label: str, *, is_used: bool = True, is_pinned: bool = True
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
            if place[0] is not container_outline:
                self.admit(read.value)
        read.is_used |= is_used
        read.is_pinned |= is_pinned
        return read

    def follow(
        self, access: Access, root: Place, index: Callable[[Name], Any], *, is_outside: bool
    ) -> tuple[list[Place], Any, str]:
        """The places along it, as far as they are plain, with the last one's value and label.

        All but the last are noted.
        """
        trail, label = [root], access.root.name if access.root else ""
        value = root[0](root[1], root[2], MISSING)
        for step in access.steps:
            key = index(step.key) if type(step.key) is Name else step.key
            place = None if value is MISSING else place_of(value, PathStep(step.is_attribute, key))
            if place is None:
                break
            if is_outside:
                self.note(trail[-1], label, is_used=not access.is_idle)
            is_outside = id(value) in self.outside
            if type(value) is ModuleType and not is_library(vars(value)):
                self.outside[id(place[1])], is_outside = place[1], True
            elif type(value) is ModuleType:
                is_outside = False
            elif key == "seed":  # what it then draws is the same in plain code too
                self._generators.pop(id(value), None)
            trail.append(place)
            label += f".{key}" if step.is_attribute else f"[{key!r}]"
            value = place[0](place[1], place[2], MISSING)
        if isinstance(generator := inspect.isroutine(value) and _receiver(value), _GENERATORS):
            self.admit(value)
            if value.__name__ == "seed":
                self._generators.pop(id(generator), None)
        return trail, value, label

    def open(
        self, x: Any, label: str, *, is_used: bool = True, objects: bool = False, depth: int = 0
    ) -> None:
        """`x` goes where its use cannot be seen, so all of it counts as read.

        The attributes of other objects than records count only with `objects`.
        """
        if isinstance(x, ATOMS) or type(x) is Array or depth > _DEEPEST:
            return
        if (isinstance(x, np.memmap) and x.mode == "r") or (depth and type(x) is ModuleType):
            return  # too large to read again at each call
        is_outside = id(x) in self.outside
        if is_outside and (id(x), is_used) in self._opened:
            return
        places = _parts(x, objects)
        if is_outside and isinstance(x, (*CONTAINERS, np.ndarray, bytearray)):
            self.note((container_outline, x, None), label, is_used=is_used)
            if is_used:
                self.compared.add(id(x))
        elif is_outside and is_used and isinstance(x, Iterator) and not isinstance(x, io.IOBase):
            self.iterators.append(label)
        is_listed = objects and (bool(places) or not _is_of_library(x))
        own = inspect.getattr_static(x, "__dict__", None) and vars(x) if is_listed else None
        if is_outside and type(own) is dict:  # `hasattr` reads what is not there
            self.note((container_outline, own, None), label, is_used=is_used)
        if not is_used and isinstance(x, CONTAINERS):
            return
        if is_outside and places:
            self._opened.add((id(x), is_used))
        for place in places:
            if is_outside:
                self.note(place, label, is_used=is_used)
            part = place[0](place[1], place[2], None)
            self.open(part, label, is_used=is_used, objects=objects, depth=depth + 1)

    def has_drawn(self) -> bool:
        return any(_state(x) != state for x, state in self._generators.values())

    def advanced(self) -> list[PythonRead]:
        """What the code has both used and changed."""
        return [x for x in self.found.values() if x.is_used and x.is_changed()]

    def lasting(self) -> list[PythonRead]:
        """All but the counters and logs that the code keeps."""
        return [x for x in self.found.values() if x.is_used or not self._is_tally(x)]

    def _is_tally(self, read: PythonRead) -> bool:
        is_written = _identity((read.get, read.owner, read.key)) in self._written
        is_written = is_written and isinstance(read.value, ATOMS)
        return is_written or read.get is container_outline or read.is_changed()


def _receiver(routine: Any) -> Any:
    return getattr(routine, "__self__", None)


def _parts(x: Any, objects: bool) -> list[Place]:
    if isinstance(x, dict):
        return [(dict.get, x, key) for key in x]
    if type(x) is MappingProxyType:
        return [(MappingProxyType.get, x, key) for key in x]
    if isinstance(x, _SEQUENCES):
        return [(sequence_item, x, position) for position in range(len(x))]
    if inspect.isroutine(x):
        return []
    is_record = isinstance(x, SimpleNamespace | argparse.Namespace | UserDict | UserList | ChainMap)
    if is_record or ((objects or is_dataclass(type(x))) and not _is_of_library(x)):
        names = _attributes(x)
        for kind in x.__mro__ if isinstance(x, type) else type(x).__mro__:
            if not _is_of_library(kind):
                names |= {name: y for name, y in vars(kind).items() if not inspect.isroutine(y)}
        steps = (PathStep(True, name) for name in names if not name.startswith("__"))
        return [place for step in steps if (place := place_of(x, step))]
    return []


def reachable(*roots: Any) -> tuple[PythonGuard, bool]:
    """A guard on all that `roots` and the functions they name could read, without running them.

    With whether some of that lies in a module, a class or the globals of a plain function, which a
    deep copy would share.
    """
    reads, scanned, is_shared = Reads(), set[int](), False
    for root in roots:
        reads.admit(root)
        reads.open(root, "a constant", objects=True)
    while fresh := [x for key, x in reads.outside.items() if key not in scanned]:
        inlined = {id(_attributes(x).get("__wrapped__")) for x in reads.outside.values()}
        for x in fresh:
            scanned.add(id(x))
            if type(x) is FunctionType and is_users(x):
                cells = dict(zip(x.__code__.co_freevars, x.__closure__ or (), strict=True))
                is_shared |= _scan(reads, x.__code__, x.__globals__, cells) and id(x) not in inlined
            elif isinstance(x, type | ModuleType):
                is_shared |= not _is_of_library(x)
            elif not _is_of_library(x):
                for kind in type(x).__mro__:
                    for y in () if _is_of_library(kind) else vars(kind).values():
                        if is_users(method := y.fget if type(y) is property else y):
                            reads.admit(method)
    values = (x for x in reads.found.values() if x.get is getattr and not callable(x.value))
    is_shared |= any(x.key not in ("__code__", *_attributes(x.owner)) for x in values)
    return PythonGuard(reads.lasting()), is_shared


def _scan(reads: Reads, code: CodeType, names: dict[str, Any], cells: dict[str, CellType]) -> bool:
    """Whether it names any data outside."""
    has_data = False
    for access in (x for alike in accesses(code).values() for x in alike):
        if access.root is None or access.use is Use.STORE:
            continue
        scope, name = access.root
        with suppress(KeyError):  # a local variable
            root: Place = (
                (dict.get, names, name) if scope == "global" else (cell_content, cells[name], None)
            )
            trail, value, label = reads.follow(access, root, lambda _: MISSING, is_outside=True)
            if len(trail) == 1 or id(trail[-1][1]) in reads.outside:
                has_data |= value is not MISSING and not callable(value)
                reads.note(trail[-1], label)
                reads.open(_receiver(value) if is_users(value) else value, label, objects=True)
    for inner in nested(code):
        own = {x: cells[x] for x in inner.co_freevars if x in cells}
        has_data |= _scan(reads, inner, names, own)
    return has_data
