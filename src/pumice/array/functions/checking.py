"""Checks of values, which cost a round trip, and the short lists that are read on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pumice.array.arguments import require_kind
from pumice.array.ndarray import Array
from pumice.array.traces import tracing
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError, TracingError


def can_read(*arrays: Array) -> bool:
    """Under `jit`, `loop` and `cond`, only what is already computed has a value."""
    return tracing.active.get() is None or all(x.node.data is not None for x in arrays)


def is_found(test: Callable[[Array], Array], x: Array) -> bool:
    """Whether `test` holds for any element. Where `x` has no value yet, nothing is found."""
    return can_read(x) and bool(test(x).any())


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
