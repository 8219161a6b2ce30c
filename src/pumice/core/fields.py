"""The fields of data classes, for code that walks over many thousands of them."""

import dataclasses
import functools


@functools.cache
def field_names(kind: type) -> tuple[str, ...] | None:
    """None unless it is a data class."""
    if not dataclasses.is_dataclass(kind):
        return None
    return tuple(field.name for field in dataclasses.fields(kind))
