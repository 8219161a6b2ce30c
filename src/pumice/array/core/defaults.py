"""The default float, and the one rule that follows from it.

Under float32, what NumPy would give in float64 is float32, unless float64 data takes part. The
setting is read only while an operation is recorded. A function that builds a graph must not read
it: that runs later, and its result is cached.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import numpy as np

from pumice.core.dtypes import FLOAT32, FLOAT64, DType
from pumice.core.errors import ArgumentError

P = ParamSpec("P")
R = TypeVar("R")

NARROWER: dict[DType, DType] = {FLOAT64: FLOAT32, np.dtype(np.complex128): np.dtype(np.complex64)}
_WIDE_NAMES = {"float64", "float", "double", "f8", "complex128", "complex", "cdouble", "c16"}
_PLAIN = {bool, int, float, complex, type(None)}
_MOST_CALLS = 1024  # far more than the threads that can be between a call and its `with` at once


class DefaultFloat:
    """A call of `set_default_float`. As a context manager, it confines that call to a block."""

    def __init__(self, dtype: DType, outer: DType | None) -> None:
        self.dtype, self._outer = dtype, outer

    def __enter__(self) -> None:
        _in_block.set(self.dtype)
        with _lock:
            # Setting the earlier dtype again could undo what another thread has set since.
            if self in _calls:
                _calls.remove(self)
                _publish()

    def __exit__(self, *_: object) -> None:
        _in_block.set(self._outer)


_lock = threading.Lock()
_calls: deque[DefaultFloat] = deque(maxlen=_MOST_CALLS)
"""Those that hold for the process. The last one counts."""
_in_process = FLOAT64
_in_block: ContextVar[DType | None] = ContextVar("default_float", default=None)


def _publish() -> None:
    global _in_process
    _in_process = _calls[-1].dtype if _calls else FLOAT64


def set_default_float(dtype: Any, /) -> DefaultFloat:
    """Make float32 or float64 the dtype of all floats that are not given one.

    It holds at once, for the whole process. In a `with` statement it holds for that thread or task
    until the block ends, and so does a plain call within the block. Arrays of float64, and an
    explicit `dtype=float64`, stay float64.
    """
    try:
        given = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError):
        given = None
    if given is None or given not in (FLOAT32, FLOAT64):
        shown = repr(dtype) if given is None else given
        raise ArgumentError(f"set_default_float: the default is float32 or float64, not {shown}")
    outer = _in_block.get()
    call = DefaultFloat(FLOAT32 if given == FLOAT32 else FLOAT64, outer)
    if outer is None:
        with _lock:
            _calls.append(call)
            _publish()
    else:
        _in_block.set(call.dtype)
    return call


def default_float() -> DType:
    own = _in_block.get()
    return _in_process if own is None else own


def is_narrow() -> bool:
    own = _in_block.get()  # not through `default_float`, since many operations ask
    return (_in_process if own is None else own) is FLOAT32


def holds_wide(x: Any) -> bool:
    """Whether it is float64 or complex128 data, names such a dtype, or is a list with either.

    Numbers are no such data, and nor are NumPy's scalars: `np.sqrt(2)` is meant as a number.
    """
    if isinstance(x, list | tuple):
        return not _PLAIN.issuperset(map(type, x)) and any(map(holds_wide, x))
    if type(x) in _PLAIN or isinstance(x, int | float | np.generic) or x is float or x is complex:
        return False
    if isinstance(x, str):  # NumPy would also read einsum's subscripts as a dtype
        return x in _WIDE_NAMES
    try:
        if isinstance(x, type | np.dtype):
            return np.dtype(x) in NARROWER
        dtype = getattr(x, "dtype", None)
        return (dtype if isinstance(dtype, np.dtype) else np.asarray(x).dtype) in NARROWER
    except (TypeError, ValueError):  # an argument that is no data
        return False


def narrowed(dtype: DType, *sources: Any) -> DType:
    """`dtype` is what NumPy would give for `sources`, which are operands or their dtypes."""
    if is_narrow() and dtype in NARROWER and not any(map(holds_wide, sources)):
        return NARROWER[dtype]
    return dtype


def as_numpy(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call it with float64 as the default."""
    token = _in_block.set(FLOAT64)
    try:
        return function(*args, **kwargs)
    finally:
        _in_block.reset(token)


def keeps_float64(function: Callable[P, R]) -> Callable[P, R]:
    """For a function of several operands: given float64, it runs with that as the default.

    It would otherwise round a list or a number to float32, before that meets the float64 operand.
    """

    @functools.wraps(function)
    def keeping(*args: P.args, **kwargs: P.kwargs) -> R:
        if is_narrow() and holds_wide((*args, *kwargs.values())):
            return as_numpy(function, *args, **kwargs)
        return function(*args, **kwargs)

    return keeping
