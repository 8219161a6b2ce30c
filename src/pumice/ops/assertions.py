"""Checks of values that run with the computation, and raise when it has finished."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pumice.core.dtypes import INT32, NDArray
from pumice.core.errors import Error
from pumice.core.sizes import Shape
from pumice.graph import primitives as p
from pumice.graph.value import Value, apply, constant
from pumice.ops.arithmetic import cast, where


@dataclass(frozen=True)
class Assertion(p.Gather):
    """A gather whose index is out of range if the assertion fails.

    A bounds check is the only way in which a kernel can raise.
    """

    error: type[Error]
    message: str
    indexed: Shape | None = None
    """If it stands in for the bounds check of another tensor, the shape of that."""

    def evaluate(self, inputs: Sequence[NDArray], resolve: p.Resolve) -> Any:
        if inputs[1].any():
            raise self.error(self.message)
        return super().evaluate(inputs, resolve)


def raise_if(is_bad: Value, x: Value, error: type[Error], message: str) -> Value:
    """`x`. Computing it, or a gradient through it, raises if any of `is_bad` holds."""
    return where(checking(Assertion(0, error, message), is_bad), constant(0, x.dtype), x)


def checking(assertion: Assertion, is_bad: Value) -> Value:
    """False everywhere. Computing it raises where `is_bad` holds."""
    return apply(assertion, constant(np.array([False, False])), 2 * cast(is_bad, INT32))
