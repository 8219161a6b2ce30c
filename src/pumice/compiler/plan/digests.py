"""Plain data as JSON, and digests of it that are the same in every process.

Nested sizes hold each level twice, so each data class is written once, under its own digest.
"""

import base64
import json
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np

from pumice.core.fields import field_names
from pumice.runtime import cache


def _flatten(root: Any) -> tuple[Any, dict[str, Any]]:
    table: dict[str, Any] = {}
    names: dict[int, str] = {}

    def encode(item: Any) -> Any:
        if (fields := field_names(type(item))) is not None:
            if id(item) not in names:
                entry = [type(item).__name__, *[encode(getattr(item, name)) for name in fields]]
                table[names.setdefault(id(item), cache.digest(str(entry).encode())[:32])] = entry
            return {"entry": names[id(item)]}
        match item:
            case int() | str() | float() | None:
                return item
            case tuple():
                return list(map(encode, item))
            case frozenset():
                return {"set": sorted(map(encode, item), key=str)}
            case np.dtype():
                return {"dtype": item.name}
            case bytes():
                return {"bytes": base64.b64encode(item).decode()}
            case Enum():
                return item.name
        raise AssertionError(item)

    return encode(root), table


@lru_cache(maxsize=4096)
def digest(item: Any) -> str:
    return str(_flatten(item)[0])


def dump(item: Any) -> bytes:
    return json.dumps(_flatten(item)).encode()


def restore(data: bytes, classes: Iterable[type]) -> Any:
    known, made = {kind.__name__: kind for kind in classes}, dict[str, Any]()

    def decode(item: Any) -> Any:
        match item:
            case list():
                return tuple(map(decode, item))
            case {"set": members}:
                return frozenset(decode(members))
            case {"dtype": name}:
                return np.dtype(name)
            case {"bytes": text}:
                return base64.b64decode(text)
            case {"entry": name}:
                return made[name]
        return item

    root, table = json.loads(data)
    for name, (kind, *values) in table.items():
        made[name] = known[kind](*decode(values))
    return decode(root)
