"""Users' functions, in which Python's own numbers and functions act as they do elsewhere."""

from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pumice.core.dtypes import DType
from pumice.lang.frontend.decorators import inlined
from pumice.lang.frontend.variables import Dialect, holds_values
from pumice.lang.user.context import context
from pumice.lang.user.library import FOR_PYTHONS
from pumice.lang.user.scalars import Scalar, bare, cast, common, ordered, widened
from pumice.lang.user.tensors import Indexed

P = ParamSpec("P")
T = TypeVar("T")


def _callee(python: Any) -> Any:
    if python is len:
        return lambda x: x.shape[0] if isinstance(x, Indexed) else len(x)
    if isinstance(python, np.dtype):
        return lambda x: cast(x, python)
    if isinstance(python, type) and issubclass(python, np.generic):
        return lambda x: cast(x, python) if holds_values(x) else python(x)
    if not isinstance(python, Hashable) or python not in FOR_PYTHONS:
        return python

    def call(*args: Any, **kwargs: Any) -> Any:
        args = tuple(list(x) if hasattr(x, "__next__") else x for x in args)
        return (FOR_PYTHONS[python] if holds_values(args) else python)(*args, **kwargs)

    return call


def _counter(*bounds: Any) -> DType:
    return widened(ordered(*bounds))


_USERS = Dialect(
    Scalar, common, bare, _counter, lambda: context().is_lost(), {"_pumice_callee": _callee}
)


def function(python: Callable[P, T]) -> Callable[P, T]:
    """Lets a helper of a kernel branch and loop on the kernel's values. Each call is inlined."""
    return inlined(python, _USERS)


def unroll(*bounds: int) -> list[int]:
    """As `range`, but the loop is spelled out while compiling, and its counter is a Python int."""
    return list(range(*bounds))
