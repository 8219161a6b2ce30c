"""Outputs that take the place of an input, as a cache of fixed size does under IO binding.

The run is then a step: it writes in place, and leaves those inputs whole if a check fails.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TypeAlias

import numpy as np

from pumice.core.sizes import terms
from pumice.graph.value import Value, constant

Pairs: TypeAlias = tuple[tuple[int, int], ...]
"""The position of each such output, with that of its input."""

_shared = ContextVar("shared buffers", default=frozenset[Value]())


def is_shared(value: Value) -> bool:
    return value in _shared.get()


def traced(build: Callable[[], list[Value]], inputs: Sequence[Value], pairs: Pairs) -> list[Value]:
    """Whether a check has failed, and then the outputs of `build`."""
    from pumice.execution.trace.transactions import guarded  # a stored plan needs no operator

    token = _shared.set(frozenset([inputs[old] for _, old in pairs]))
    try:
        outputs = build()
    finally:
        _shared.reset(token)
    olds = {i: inputs[j] for i, j in pairs if _is_alike(outputs[i], inputs[j])}
    return guarded(outputs, olds, constant(np.array(False)))


def _is_alike(a: Value, b: Value) -> bool:
    return a.dtype == b.dtype and terms(a.shape) == terms(b.shape)
