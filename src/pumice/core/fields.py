"""The fields of data classes, for code that walks over many thousands of them."""

import dataclasses
import functools
from collections.abc import Callable


def _names(kind: type) -> tuple[str, ...] | None:
    """None unless it is a data class."""
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))


field_names: Callable[[type], tuple[str, ...] | None] = functools.cache(_names)
