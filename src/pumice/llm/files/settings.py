"""Checked access to a model's settings, which come from a file and so may be anything."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pumice.core.errors import ModelError, UnsupportedError

MOST_LAYERS = MOST_HEAD_SIZE = 4096
"""Tables of these lengths are built before any tensor can contradict them."""


@dataclass(frozen=True)
class Settings:
    """A setting that is null counts as absent, and one that is absent needs a default."""

    entries: Mapping[str, Any]
    origin: str
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        found = self.entries.get(self.prefix + key)
        return default if found is None else found

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 2**31) -> int:
        kind = f"an integer from {least} to {most}"
        return int(self._read(key, default, kind, lambda x: type(x) is int and least <= x <= most))

    def number(self, key: str, default: float | None = None, zero: bool = False) -> float:
        def fits(x: Any) -> bool:
            return type(x) in (int, float) and (1e-30 < x < 1e30 or (zero and x == 0))

        return float(self._read(key, default, "a positive number", fits))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._read(key, default, "true or false", lambda x: type(x) is bool))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._read(key, default, "a string", lambda x: type(x) is str))

    def each_layer(self, key: str, layers: int) -> list[Any]:
        found = self.get(key)
        items = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(items, list) or len(items) != layers:
            raise ModelError(f"{self.name(key)} must list {layers} layers")
        return items

    def section(self, key: str) -> "Settings":
        entries = self._read(key, {}, "an object", lambda x: type(x) is dict)
        return Settings(entries, self.origin)

    def only(self, key: str, *supported: object) -> None:
        """Refuses a variant of the architecture."""
        found = self.get(key)
        if key in self and not (isinstance(found, str | int | float) and found in supported):
            shown = reprlib.repr(found)
            raise UnsupportedError(f"{self.name(key)} is {shown}, which Pumice cannot run")

    def name(self, key: str) -> str:
        return f"{self.origin}: {self.prefix + key!r}"

    def _read(self, key: str, default: Any, kind: str, fits: Callable[[Any], bool]) -> Any:
        found = self.get(key, default)
        if found is None:
            raise ModelError(f"{self.name(key)} is missing")
        if not fits(found):
            raise ModelError(f"{self.name(key)} must be {kind}, got {reprlib.repr(found)}")
        return found
