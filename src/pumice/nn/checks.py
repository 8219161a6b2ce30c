"""What layers ask of their arguments. Each check takes the layer or the function's name first."""

import math
import numbers
from typing import Any

from pumice.array.core.arguments import integer, integers
from pumice.array.core.conversion import to_array
from pumice.array.core.dtypes import kind
from pumice.array.core.ndarray import Array
from pumice.array.lazy.tape import Dims
from pumice.core.errors import ArgumentError, InputError, ShapeError
from pumice.graph.value import Value, reshape


def name_of(owner: object) -> str:
    return owner if isinstance(owner, str) else type(owner).__name__


def count(owner: object, what: str, number: Any, least: int = 1) -> int:
    if (found := integer(f"{name_of(owner)}: {what}", number)) < least:
        raise InputError(f"{name_of(owner)}: {what} must be at least {least}, not {found}")
    return found


def counts(owner: object, what: str, given: Any, rank: int, least: int = 1) -> Dims:
    """One for each axis, or one for all."""
    found = [count(owner, what, x, least) for x in integers(f"{name_of(owner)}: {what}", given)]
    if hasattr(given, "__len__") and len(found) != rank:
        raise ShapeError(f"{name_of(owner)}: {what} has {len(found)} sizes for {rank} axes")
    return tuple(found * (rank // len(found)))


def real(owner: object, what: str, number: Any, least: float = 0, below: float = math.inf) -> float:
    if not isinstance(number, numbers.Real):
        raise ArgumentError(f"{name_of(owner)}: {what} must be a number, not {number!r}")
    if not least <= float(number) < below:
        raise InputError(
            f"{name_of(owner)}: {what} must be from {least} to below {below}, not {number}"
        )
    return float(number)


def choice(owner: object, what: str, given: Any, options: Any) -> Any:
    if given not in tuple(options):
        listed = ", ".join(map(repr, options))
        raise InputError(f"{name_of(owner)}: {what} is one of {listed}, not {given!r}")
    return given


def floats(owner: object, given: Any, like: Array | None = None) -> Array:
    """It must have the dtype of `like`: float64 data would make all that follows float64."""
    x = to_array(given)
    if like is not None and x.dtype != like.dtype:
        raise ArgumentError(
            f"{name_of(owner)}: it got {x.dtype}, and works in {like.dtype}; use `astype`"
        )
    if kind(x.dtype) != "f":
        raise ArgumentError(f"{name_of(owner)} takes real floats, not {x.dtype}")
    return x


def require_shape(owner: object, x: Array, *wanted: int | str) -> None:
    """A name is any size, and "..." is any number of them."""
    shape, pattern = x.shape, list(wanted)
    if "..." in pattern:
        at = pattern.index("...")
        pattern[at : at + 1] = ["any"] * (len(shape) - len(pattern) + 1)
    pairs = zip(pattern, shape, strict=False)
    if len(shape) != len(pattern) or any(a != b for a, b in pairs if isinstance(a, int)):
        listed = ", ".join(map(str, wanted))
        raise ShapeError(f"{name_of(owner)} takes a shape of [{listed}], not {list(shape)}")


def fixed(x: Value) -> Value:
    """A parameter, whose sizes kernels may then compile in."""
    return reshape(x, tuple(map(int, x.shape)))
