"""Checks of an array's values, at once or deferred, and parameters that are read on the host."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from pumice.array.core.arguments import require_kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.lazy import tracing
from pumice.array.lazy.sizes import open_tape
from pumice.core.dtypes import NDArray
from pumice.core.errors import Error, InputError, TracingError
from pumice.graph.value import Value
from pumice.ops.assertions import raise_if
from pumice.ops.complex.tensor import AnyValue, by_parts

_conditions: ContextVar[tuple[Array, ...]] = ContextVar("conditions", default=())


@contextmanager
def only_if(condition: Array) -> Iterator[None]:
    """Deferred checks that are recorded meanwhile count only if the scalar `condition` holds."""
    token = _conditions.set((*_conditions.get(), condition))
    try:
        yield
    finally:
        _conditions.reset(token)


def can_read(*arrays: Array) -> bool:
    """Under `jit`, `loop` and `cond`, only what is already computed has a value."""
    return tracing.active.get() is None or all(x.node.data is not None for x in arrays)


def _raise_if(x: AnyValue, is_bad: Value, *, error: type[Error], message: str) -> AnyValue:
    return by_parts(lambda part: raise_if(is_bad, part, error, message), x)


def check_later(is_bad: Array, x: Array, error: Error) -> Array:
    """`x`, which raises `error` when it is computed if any of `is_bad` holds. Nothing is read back.

    `is_bad` must broadcast to the shape of `x`.
    """
    for condition in _conditions.get():
        is_bad = is_bad & condition
    message = str(error)
    return record(_raise_if, x, is_bad, error=type(error), message=message, name=message)._like(x)


def unless(test: Callable[[Array], Array], x: Array, error: Error) -> Array:
    """`x`, or `error` if `test` holds for any element. For a tracer, the check is deferred."""
    if not x.size:
        return x
    if _conditions.get() or not can_read(x):
        return check_later(test(x).any(), x, error)
    if test(x).any():
        raise error
    return x


def _as_objects(numbers: Any) -> NDArray | None:
    """None unless it is ints, nested evenly in tuples and lists."""
    if numbers.__class__ is int:
        one = np.empty((), object)
        one[()] = numbers
        return one
    parts: list[Any] = [*map(_as_objects, numbers)] if type(numbers) in (tuple, list) else []
    is_even = all(x is not None and x.shape == parts[0].shape for x in parts)
    return np.stack(parts) if parts and is_even else None


def sizes_on_host(name: str, numbers: Any, kinds: str = "biuf") -> NDArray:
    """As `on_host`. In a trace with open sizes, ints are an array of objects, to keep those."""
    objects = _as_objects(numbers) if open_tape() else None
    return on_host(name, numbers, kinds) if objects is None else objects


def on_host(name: str, numbers: Any, kinds: str = "biuf") -> NDArray:
    try:
        array = np.asarray(numbers)
    except TracingError:
        raise TracingError(
            f"{name}: its parameters are read on the host, so they cannot be arrays that `jit`, "
            "`loop`, `cond` or `grad` traces: close over them, or pass a tuple"
        ) from None
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None
    require_kind(name, array.dtype, kinds)
    return array
