"""Lets a Python function branch and loop on kernel values.

`for ... in range(...)`, `while` and the functions here loop in the kernel, and any other iterable
is spelled out while compiling. A name that is assigned under a kernel branch or loop keeps its
value afterwards only if it was defined before.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from pumice.core.dtypes import DType
from pumice.core.errors import CompileError
from pumice.lang.frontend import snapshots, syntax
from pumice.lang.frontend.frames import Frame, Range
from pumice.lang.frontend.variables import Dialect, logic
from pumice.lang.tracing import KernelTrace, active, features
from pumice.lang.value import IrValue, Position, common_dtype, constant

P = ParamSpec("P")
T = TypeVar("T")

_BARE = Dialect(IrValue, common_dtype, constant, common_dtype, lambda: None, {})


def inner(count: int, work: int = 1, dtype: DType | None = None) -> Iterable[Position]:
    """A hot loop with `work` multiply-adds of `dtype` a turn, unrolled where that is faster.

    A driver may ignore the hint, so its counter picks a register only through `switch`.
    """
    device = features()
    is_emulated = dtype is not None and dtype in device.emulated
    return Range(0, count, unroll=count * work <= device.performance.unrolled and not is_emulated)


def rolled(start: Position, stop: Position, step: Position = 1) -> Iterable[Position]:
    """A kernel loop that the driver must not unroll."""
    return Range(start, stop, step, unroll=False)


def static(items: Iterable[T]) -> list[T]:
    """Spell a loop out while compiling, even one over a `range`."""
    return list(items)


def _range(first: Position, *rest: Position) -> Range:
    return Range(first, *rest) if rest else Range(0, first)  # type: ignore[arg-type]


def _scope(python: Callable[..., Any]) -> dict[str, Any]:
    names = dict(python.__globals__)
    for name, cell in zip(python.__code__.co_freevars, python.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not yet bound
            names[name] = cell.cell_contents
    return names


def _first_scope(python: Callable[..., Any], trace: KernelTrace) -> dict[str, Any]:
    """A copy of the names around `python` as they were at first, so that all traces agree."""
    if python not in trace.scopes:
        scope, used = _scope(python), snapshots.used_by(python.__code__)
        trace.scopes[python] = snapshots.copied({x: scope[x] for x in used if x in scope})
    return snapshots.copied(trace.scopes[python])


def inlined(python: Callable[P, T], dialect: Dialect) -> Callable[P, T]:
    signature, code, is_users = inspect.signature(python), python.__code__, dialect is not _BARE
    helpers = {**dialect.names, **logic(dialect), "_pumice_range": _range}

    @functools.wraps(python)
    def inline(*args: P.args, **kwargs: P.kwargs) -> Any:
        if (trace := active.get(None)) is None:
            raise CompileError(f"{python.__name__} can be called only from a kernel")
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        scope = _first_scope(python, trace) if is_users else _scope(python)
        frame = Frame(code.co_filename, {**helpers, **scope, **bound.arguments}, dialect, is_users)
        return frame.call(syntax.parse(code, code.co_filename, is_users))

    return inline


def function(python: Callable[P, T]) -> Callable[P, T]:
    """Each call is inlined."""
    return inlined(python, _BARE)


@function
def switch(selector: Position, count: int, case: Callable[[int], None]) -> None:
    """Run the `selector`-th of `count` cases. In a loop that is unrolled, no test remains."""
    for number in static(range(count)):
        if selector == number:
            case(number)
