"""Follows access paths through Python's objects, and notes what they read from outside."""

import inspect
import io
import mmap
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass, replace
from functools import partial
from operator import attrgetter, methodcaller
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.transforms.accesses import Access, Name, PathStep, Use, accesses, resolved
from pumice.array.transforms.generators import HostGenerators, is_generator
from pumice.array.transforms.guards import (
    ATOMS,
    CACHE,
    CONTAINERS,
    LENGTH,
    MISSING,
    Getter,
    PythonGuard,
    PythonRead,
    content,
    item,
    outline,
    referents,
)
from pumice.array.transforms.parameters import Holder
from pumice.core.caching import cached_property

Place = tuple[Getter, Any, Any]
"""How to read it, its owner and its key."""

BY_NAME = (attrgetter, methodcaller)
_LIBRARIES = {"pumice", "numpy", "ml_dtypes"}
_STANDARD = inspect.__file__.removesuffix("inspect.py")
_SEQUENCES = (list, tuple, deque)
_PLAIN = (FunctionType, MemberDescriptorType, staticmethod, classmethod, CACHE)
_CLOSED = (type, ModuleType, CodeType, Iterator, io.IOBase, mmap.mmap, np.ufunc, partial)
_OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__")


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


def _own_names(x: Any) -> dict[str, Any]:
    """An instance's `__dict__`, if it has one."""
    with suppress(AttributeError):
        if type(own := object.__getattribute__(x, "__dict__")) is dict:
            return own
    return {}


def _attributes(x: Any) -> dict[str, Any]:
    slots = (vars(kind).items() for kind in type(x).__mro__ if "__slots__" in vars(kind))
    names = [name for own in slots for name, y in own if type(y) is MemberDescriptorType]
    return {**{name: getattr(x, name, None) for name in names}, **_own_names(x)}


def is_of_library(x: Any) -> bool:
    kind = x if isinstance(x, type) else type(x)
    module = x if isinstance(x, ModuleType) else sys.modules.get(kind.__module__)
    return module is not None and is_library(vars(module))


def users_classes(x: Any) -> list[type]:
    """Those that a class, or the class of an instance, is or derives from."""
    kind = x if issubclass(type(x), type) else type(x)
    return [base for base in kind.__mro__ if not is_of_library(base)]


def is_foreign(x: Any) -> bool:
    """Whether it is an object of Python's or NumPy's library, with state that unseen code reads."""
    kind: Any = type(x)
    if isinstance(x, (*CONTAINERS, *_CLOSED, np.ndarray, MappingProxyType)) or is_generator(x):
        return False
    if kind is CACHE:
        return is_users(inspect.unwrap(x))
    is_value = kind.__hash__ is not None and kind.__eq__ is not object.__eq__
    if (is_value and not isinstance(x, weakref.ref | np.void)) or inspect.isroutine(x):
        return False
    return is_of_library(x) and not kind.__module__.startswith(("pumice.", "logging"))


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
            is_plain = is_plain and not owner.dtype.names  # a record is a view
        else:
            is_plain = type(key) is int and any(read is x.__getitem__ for x in _SEQUENCES)
        return (item, owner, key) if is_plain else None
    if kind is ModuleType:
        return dict.get, vars(owner), key
    if issubclass(kind, tuple) and key in getattr(kind, "_fields", ()):
        return item, owner, owner._fields.index(key)
    if issubclass(kind, (*ATOMS, Array, np.ndarray)) or kind in CONTAINERS:
        return None
    found = inspect.getattr_static(owner, key, MISSING)
    if found is MISSING:
        return None if hasattr(kind, "__getattr__") else (getattr, owner, key)
    if type(found) is cached_property and not isinstance(owner, type):
        return dict.get, vars(owner), key
    is_plain = type(found) in _PLAIN or (
        type(found) is property and found is _inherited(owner, key)
    )
    return (getattr, owner, key) if is_plain or not hasattr(type(found), "__get__") else None


def _inherited(kind: Any, name: str) -> Any:
    """What a class defines or inherits, as opposed to what its metaclass does."""
    bases = kind.__mro__ if isinstance(kind, type) else ()
    return next((vars(x)[name] for x in bases if name in vars(x)), MISSING)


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
            for name in (name for name in _OF_FUNCTIONS[1:] if getattr(x, name)):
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
            self.admit(_receiver(x))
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
                if key not in _own_names(value) and access.use is not Use.STORE:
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
                    pending.append((_receiver(x), objects or _is_mixed_in(x)))
                continue
            if is_outside := id(x) in self.outside:
                if (id(x), is_used, objects) in self._opened:
                    continue
                self._opened.add((id(x), is_used, objects))
            places = (
                self._note_whole(x, label, is_used, objects) if is_outside else parts(x, objects)
            )
            if is_used or not isinstance(x, CONTAINERS):
                members = _members(x)
                for member in members if is_outside else ():
                    self.admit(member)
                values = [*(get(owner, key, None) for get, owner, key in places), *members]
                pending += [(value, objects) for value in values]

    def _note_whole(self, x: Any, label: str, is_used: bool, objects: bool) -> list[Place]:
        if isinstance(x, (*CONTAINERS, np.ndarray)) or _is_sealed(x):
            self.note((outline, x, None), label, is_used=is_used)
            if is_used:
                self.compared.add(id(x))
        elif is_used and isinstance(x, Iterator) and not isinstance(x, io.IOBase):
            self.iterators.append(label)
        if not is_used:
            self._collecting.add(id(x))
        places = parts(x, objects) if is_used or not isinstance(x, list | tuple) else []
        if objects and (places or not is_of_library(x)):  # `hasattr` reads what is not there
            for names in [_own_names(x), *map(vars, users_classes(x))]:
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


def _receiver(routine: Any) -> Any:
    receiver = getattr(routine, "__self__", None)
    return None if isinstance(receiver, ModuleType) else receiver


def _is_mixed_in(method: Any) -> bool:
    """Whether a user's object has it from a class of Python's or NumPy's library."""
    owner = _receiver(method)
    if type(method) is not MethodType or is_of_library(owner) or isinstance(owner, type):
        return False
    return type(method.__func__) is FunctionType and not method.__module__.startswith("pumice.")


def _is_sealed(x: Any) -> bool:
    """Whether it is foreign and keeps its state outside attributes."""
    return is_foreign(x) and (isinstance(x, (CACHE, weakref.ref)) or not _attributes(x))


def _members(x: Any) -> list[Any]:
    """What `x` holds in no place that can be read."""
    if isinstance(x, dict | set | frozenset):
        return list(x)
    return referents(x) if _is_sealed(x) else []


def parts(x: Any, objects: bool = False) -> list[Place]:
    if isinstance(x, dict):
        return [(dict.get, x, key) for key in list(x)]
    if type(x) is MappingProxyType:
        return [(MappingProxyType.get, x, key) for key in list(x)]
    if isinstance(x, _SEQUENCES):
        return [(item, x, position) for position in range(len(x))]
    if isinstance(x, np.ndarray):
        return [(item, x, index) for index in np.ndindex(x.shape)] if x.dtype == object else []
    if inspect.isroutine(x):
        return []
    if is_foreign(x) or ((objects or is_dataclass(type(x))) and not is_of_library(x)):
        names = _attributes(x)
        for kind in users_classes(x):
            names |= {name: y for name, y in vars(kind).items() if not inspect.isroutine(y)}
        own = _own_names(x)  # a property may hide one
        return [
            place or (dict.get, own, name)
            for name in names
            if not name.startswith("__")
            and ((place := place_of(x, PathStep(True, name))) or name in own)
        ]
    return []


def reachable(*roots: Any) -> tuple[PythonGuard, bool]:
    """A guard on all that `roots` and the functions they name could read, without running them.

    With whether some of that lies in a module, a class, a cache or the globals of a plain function,
    which a deep copy would share.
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
                is_shared |= not is_of_library(x)
            elif _is_sealed(x):
                is_shared = True
            elif not is_of_library(x):
                for kind in users_classes(x):
                    for y in vars(kind).values():
                        if is_users(method := y.fget if type(y) is property else y):
                            reads.admit(method)
    values = (x for x in reads.found.values() if x.get is getattr and not callable(x.value))
    is_shared |= any(x.key not in (*_OF_FUNCTIONS, *_attributes(x.owner)) for x in values)
    return PythonGuard(reads.lasting()), is_shared


def _scan(reads: Reads, code: CodeType, names: dict[str, Any], cells: dict[str, CellType]) -> bool:
    """Whether it names any data outside."""
    has_data = False

    def scan(access: Access) -> Any:
        nonlocal has_data
        match access.root:
            case ("global", name):
                root: Place = dict.get, names, name
            case ("globals", _):
                root = item, (names,), 0
            case ("cell", name) if name in cells:
                root = content, cells[name], None
            case _:
                for step in access.steps:
                    resolved(step.key, index)
                return MISSING
        trail, value, label, is_outside = reads.follow(access, root, index, is_outside=True)
        for step in access.steps[len(trail) :]:
            resolved(step.key, index)
        if is_outside:
            has_data |= value is not MISSING and not callable(value)
            reads.note(trail[-1], label)
            reads.open(_receiver(value) if is_users(value) else value, label, objects=True)
        return value

    def index(name: Name) -> Any:
        return scan(Access(name, 0, 0))

    for access in (x for alike in accesses(code).values() for x in alike):
        if access.use is not Use.STORE or access.steps:
            scan(access)
    for inner in nested(code):
        own = {x: cells[x] for x in inner.co_freevars if x in cells}
        has_data |= _scan(reads, inner, names, own)
    return has_data
