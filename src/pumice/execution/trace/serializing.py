"""Graphs and lowered plans as JSON. A model's own constants are named by number, and not copied.

Each distinct object is a row of a table: the number of its kind, then those of its parts' rows.
"""

import base64
import importlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from pumice.core import dtypes
from pumice.core.errors import Error
from pumice.core.sizes import Scope
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant, in_order, originating

_MOST_COMPUTED = 1 << 20  # the bytes of one constant that is not the model's own
_PACKAGES = tuple(
    f"pumice.{x}." for x in ("compiler", "core", "execution", "graph", "kernels", "lang", "ops")
)


class NotPlainError(Exception):
    """Something is more than data, as a user's kernel is."""


class _Writer:
    def __init__(self, constants: Sequence[Value]) -> None:
        self._constants = {value: number for number, value in enumerate(constants)}
        self.kinds: dict[str, int] = {}
        self.rows: list[Any] = []
        self._by_id: dict[int, tuple[int, object]] = {}
        self._by_contents: dict[object, int] = {}

    def add(self, item: Any) -> int:
        if known := self._by_id.get(id(item)):
            return known[0]
        if type(item) is Value:  # in order, or it would recurse as deep as the graph is
            for value in in_order([item], lambda x: id(x) in self._by_id):
                if id(value) not in self._by_id:
                    self._by_id[id(value)] = (
                        self._row(*self._of_value(value), is_distinct=True),
                        value,
                    )
            return self._by_id[id(item)][0]
        if item is None or type(item) in (int, str, bool, float):
            number = self._once((type(item), repr(item)), item)
        else:
            number = self._row(*self._of_object(item), is_distinct=_has_identity(item))
        self._by_id[id(item)] = number, item
        return number

    def _once(self, key: object, row: Any) -> int:
        if (number := self._by_contents.setdefault(key, len(self.rows))) == len(self.rows):
            self.rows.append(row)
        return number

    def _row(self, kind: str, parts: Iterable[Any], *, is_distinct: bool) -> int:
        row = (self.kinds.setdefault(kind, len(self.kinds)), *map(self.add, parts))
        return self._once(object() if is_distinct else row, row)

    def _of_value(self, value: Value) -> tuple[str, Iterable[Any]]:
        if value in self._constants:
            return "weight", [self._constants[value]]
        if isinstance(own := value.primitive, p.Constant):
            if (array := own.array).nbytes > _MOST_COMPUTED:
                raise NotPlainError
            return "constant", [array.tobytes(), array.dtype, array.shape, value.dtype]
        if value.footprint is not None:
            return "derived", [value.origin, own, *value.inputs]
        return "value", [value.origin, own, value.shape, value.dtype, *value.inputs]

    def _of_object(self, item: Any) -> tuple[str, Iterable[Any]]:
        kind = type(item)
        if kind in (tuple, list, frozenset):
            return kind.__name__, item
        if kind is dict:
            return "dict", [*item.items()]
        if kind is bytes:
            return "bytes", [base64.b64encode(item).decode()]
        if kind is Scope:
            return "scope", [item.bindings]
        if isinstance(item, np.dtype) and item.name in dtypes.BY_NAME:
            return "dtype", [item.name]
        if isinstance(item, type) and issubclass(item, Error):
            return "error", [_name(item)]
        if isinstance(item, Enum):
            return _name(kind), [item.value]
        if isinstance(item, tuple):
            return _name(kind), item
        if is_dataclass(item):
            return _name(kind), [getattr(item, field.name) for field in fields(item)]
        raise NotPlainError


def _has_identity(item: Any) -> bool:
    hashing: object = type(item).__hash__
    return hashing is None or hashing is object.__hash__


def _name(kind: type) -> str:
    if not kind.__module__.startswith(_PACKAGES):
        raise NotPlainError
    return f"{kind.__module__}:{kind.__name__}"


def dump(root: Any, constants: Sequence[Value]) -> bytes:
    writer = _Writer(constants)
    number = writer.add(root)
    return json.dumps([[*writer.kinds], writer.rows, number], separators=(",", ":")).encode()


def _class(name: str) -> Any:
    """Only one of Pumice's that holds data."""
    module, _, own = name.partition(":")
    if not module.startswith(_PACKAGES):
        raise NotPlainError
    kind = getattr(importlib.import_module(module), own, None)
    if not (
        isinstance(kind, type) and (is_dataclass(kind) or issubclass(kind, tuple | Enum | Error))
    ):
        raise NotPlainError
    return kind


def _constant(data: bytes, stored: Any, shape: tuple[int, ...], dtype: Any) -> Value:
    return constant(np.frombuffer(data, stored).reshape(shape), dtype)


def _derived(origin: str, primitive: p.Primitive, *inputs: Value) -> Value:
    """It is the very node that another trace has, so that the two share its memory."""
    with originating(origin):
        return apply(primitive, *inputs)


def _value(origin: str, primitive: p.Primitive, shape: Any, dtype: Any, *inputs: Value) -> Value:
    value = object.__new__(Value)
    value.primitive, value.inputs, value.shape, value.dtype = primitive, inputs, shape, dtype
    value.origin, value.footprint, value.peak = origin, None, 0
    return value


def _scope(bindings: dict[str | int, int]) -> Scope:
    scope = Scope()
    scope.bindings = bindings
    return scope


_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: list(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *items: dict(items),
    "bytes": base64.b64decode,
    "scope": _scope,
    "dtype": dtypes.BY_NAME.__getitem__,
    "error": _class,
    "constant": _constant,
    "derived": _derived,
    "value": _value,
}


def restore(data: bytes, constants: Sequence[Value]) -> Any:
    kinds, rows, root = json.loads(data)
    known = _MAKERS | {"weight": constants.__getitem__}
    makers, made = [known.get(kind) or _class(kind) for kind in kinds], list[Any]()
    part = made.__getitem__
    for row in rows:
        made.append(makers[row[0]](*map(part, row[1:])) if type(row) is list else row)
    return made[root]
