"""Looks into Python's objects without running their code: whose they are, and what they hold."""

import inspect
import io
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import (
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.transforms.accesses import PathStep
from pumice.array.transforms.generators import is_generator
from pumice.array.transforms.guards import (
    ATOMS,
    CACHE,
    CONTAINERS,
    MISSING,
    Getter,
    item,
    referents,
)
from pumice.core.caching import cached_property

Place = tuple[Getter, Any, Any]
"""How to read it, its owner and its key."""

_LIBRARIES = {"pumice", "numpy", "ml_dtypes"}
_STANDARD = inspect.__file__.removesuffix("inspect.py")
_SEQUENCES = (list, tuple, deque)
_PLAIN = (FunctionType, MemberDescriptorType, staticmethod, classmethod, CACHE)
_CLOSED = (type, ModuleType, CodeType, Iterator, io.IOBase, mmap.mmap, np.ufunc, partial)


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


def own_names(x: Any) -> dict[str, Any]:
    """An instance's `__dict__`, if it has one."""
    with suppress(AttributeError):
        if type(own := object.__getattribute__(x, "__dict__")) is dict:
            return own
    return {}


def attributes_of(x: Any) -> dict[str, Any]:
    slots = (vars(kind).items() for kind in type(x).__mro__ if "__slots__" in vars(kind))
    names = [name for own in slots for name, y in own if type(y) is MemberDescriptorType]
    return {**{name: getattr(x, name, None) for name in names}, **own_names(x)}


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


def receiver_of(routine: Any) -> Any:
    receiver = getattr(routine, "__self__", None)
    return None if isinstance(receiver, ModuleType) else receiver


def is_mixed_in(method: Any) -> bool:
    """Whether a user's object has it from a class of Python's or NumPy's library."""
    owner = receiver_of(method)
    if type(method) is not MethodType or is_of_library(owner) or isinstance(owner, type):
        return False
    return type(method.__func__) is FunctionType and not method.__module__.startswith("pumice.")


def is_sealed(x: Any) -> bool:
    """Whether it is foreign and keeps its state outside attributes."""
    return is_foreign(x) and (isinstance(x, (CACHE, weakref.ref)) or not attributes_of(x))


def members_of(x: Any) -> list[Any]:
    """What `x` holds in no place that can be read."""
    if isinstance(x, dict | set | frozenset):
        return list(x)
    return referents(x) if is_sealed(x) else []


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
        names = attributes_of(x)
        for kind in users_classes(x):
            names |= {name: y for name, y in vars(kind).items() if not inspect.isroutine(y)}
        own = own_names(x)  # a property may hide one
        return [
            place or (dict.get, own, name)
            for name in names
            if not name.startswith("__")
            and ((place := place_of(x, PathStep(True, name))) or name in own)
        ]
    return []
