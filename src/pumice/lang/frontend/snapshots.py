"""Python's own containers know nothing of a kernel's branches, and may change between traces."""

import copy
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_DEPTH = 4
_FIXED = (ModuleType, FunctionType, type)


def used_by(code: CodeType) -> set[str]:
    inner = (used_by(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def copied(names: Mapping[str, Any]) -> dict[str, Any]:
    """What cannot be copied, such as a module, is shared."""
    memo: dict[int, Any] = {}

    def one(item: Any) -> Any:
        try:
            return copy.deepcopy(item, memo)
        except (TypeError, copy.Error):
            return item

    return {name: one(item) for name, item in names.items()}


def _parts(item: Any) -> list[Any] | None:
    if isinstance(item, list | tuple | set):
        return list(item)
    if isinstance(item, dict):
        return list(item.values())
    is_ours = type(item).__module__.startswith("pumice.") or isinstance(item, _FIXED)
    return None if is_ours or not hasattr(item, "__dict__") else list(vars(item).values())


def _containers(item: Any, depth: int) -> Iterator[Any]:
    if isinstance(item, np.ndarray):
        yield item
    elif depth and (parts := _parts(item)) is not None:
        yield item
        for part in parts:
            yield from _containers(part, depth - 1)


def _state(container: Any) -> list[Any]:
    return [container.tobytes()] if isinstance(container, np.ndarray) else _parts(container) or []


class Watch:
    """Notices a change within any of `names`."""

    def __init__(self, names: Mapping[str, Any], apart_from: list[Any]) -> None:
        spared = {id(x) for item in apart_from for x in _containers(item, _DEPTH)}
        self._states = [
            (name, container, _state(container))
            for name, item in names.items()
            for container in _containers(item, _DEPTH)
            if id(container) not in spared
        ]

    def changed(self) -> str | None:
        for name, container, before in self._states:
            after = _state(container)
            pairs = zip(before, after, strict=False)
            is_same = all(a is b or (type(a) is bytes and a == b) for a, b in pairs)
            if len(before) != len(after) or not is_same:
                return name
        return None
