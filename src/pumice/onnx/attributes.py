"""Attributes that name one of a few options."""

from collections.abc import Mapping
from typing import TypeVar

from pumice.core.errors import ModelError

T = TypeVar("T")


def choice(attribute: str, name: str, options: Mapping[str, T]) -> T:
    if name not in options:
        raise ModelError(f"{attribute} must be one of {', '.join(options)}, not {name!r}")
    return options[name]
