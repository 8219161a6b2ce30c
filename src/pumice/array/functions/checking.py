"""Checks of values, which cost a round trip, and the short lists that are read on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.lazy import tracing
from pumice.core.dtypes import INT32, NDArray
from pumice.core.errors import Error, InputError, TracingError
from pumice.graph.value import Value
from pumice.ops.complex.tensor import AnyValue, by_parts


def can_read(*arrays: Array) -> bool:
    """Under `jit`, `loop` and `cond`, only what is already computed has a value."""
    return tracing.active.get() is None or all(x.node.data is not None for x in arrays)


def _unless(x: AnyValue, is_bad: Value) -> AnyValue:
    """The check of an index is the one way in which a kernel can raise."""
    is_bad = ops.gather(ops.constant(np.array([False, False])), [2 * ops.cast(is_bad, INT32)])
    return by_parts(lambda part: ops.where(is_bad, ops.constant(0, part.dtype), part), x)


def unless(test: Callable[[Array], Array], x: Array, error: Error) -> Array:
    """`x`, or `error` if `test` holds for any element.

    Where `x` has no value yet, computing the result raises, with the same message.
    """
    if not x.size:
        return x
    if not can_read(x):
        return record(_unless, x, test(x).any(), name=str(error))._like(x)
    if test(x).any():
        raise error
    return x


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
