"""Reads a kernel's parameters from their annotations, and a launch's grid from its keywords."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pumice import lang as pl
from pumice.array.core.arguments import size_of
from pumice.core import dtypes
from pumice.core.dtypes import BOOL, INT32, DType
from pumice.core.errors import ArgumentError, CompileError, InputError
from pumice.core.sizes import Shape, Size, Sym, ceil_divide
from pumice.kernels.users import ParameterRole
from pumice.lang.user.context import AXES

_RESERVED = ("threads", "groups", "group", "candidates")
_USUAL_GROUPS = ((128,), (16, 8), (8, 4, 4))  # every Vulkan device has 128 threads
_MOST = 2**31 - 1


class Declared(NamedTuple):
    role: ParameterRole | None
    """None for a constant."""
    dtype: DType | None = None
    """Of a number. None is a float that follows the tensors."""


def declarations(python: Callable[..., Any]) -> dict[str, Declared]:
    name = python.__name__
    try:
        parameters = inspect.signature(python, eval_str=True).parameters.values()
    except NameError as error:
        raise CompileError(f"kernel {name}: an annotation cannot be read: {error}") from None
    found = {}
    for parameter in parameters:
        where = f"kernel {name}: parameter `{parameter.name}`"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise CompileError(f"{where} must be a plain one, with no `*` or `/`")
        if parameter.name in _RESERVED:
            raise CompileError(f"{where} has the name of an argument of the launch")
        if (declared := _declared(parameter.annotation)) is None:
            raise CompileError(
                f"{where} needs an annotation: pl.Tensor, pl.Output, pl.Const, float, int, bool "
                "or a dtype"
            )
        found[parameter.name] = declared
    if all(declared.role is not ParameterRole.OUTPUT for declared in found.values()):
        raise CompileError(f"kernel {name} has no `pl.Output`, and so no effect")
    return found


def _declared(annotation: Any) -> Declared | None:
    known = (
        (pl.Tensor, Declared(ParameterRole.INPUT)),
        (pl.Output, Declared(ParameterRole.OUTPUT)),
        (pl.Const, Declared(None)),
        (float, Declared(ParameterRole.NUMBER)),
        (int, Declared(ParameterRole.NUMBER, INT32)),
        (bool, Declared(ParameterRole.NUMBER, BOOL)),
    )
    if found := next((declared for marker, declared in known if annotation is marker), None):
        return found
    is_type = isinstance(annotation, type) and issubclass(annotation, np.generic)
    if (is_type or isinstance(annotation, np.dtype)) and np.dtype(annotation) in dtypes.ALL:
        return Declared(ParameterRole.NUMBER, np.dtype(annotation))
    return None


def _extents(name: str, given: Any) -> Shape:
    items = given if isinstance(given, tuple | list) else (given,)
    sizes = tuple(x if isinstance(x, Sym) else size_of(name, x) for x in items)
    if not 1 <= len(sizes) <= AXES or any(size < 0 for size in sizes):
        raise InputError(f"`{name}` is one to three counts, got {given}")
    return sizes


def _padded(sizes: Shape) -> Any:
    return sizes + (1,) * (AXES - len(sizes))


def group_of(group: Any, rank: int = 1) -> tuple[int, ...]:
    sizes = tuple(map(int, _USUAL_GROUPS[rank - 1] if group is None else _extents("group", group)))
    if 0 in sizes:
        raise InputError("a group has at least one thread")
    return _padded(sizes)  # type: ignore[no-any-return]


def grid_of(threads: Any, groups: Any, group: Any) -> tuple[tuple[int, ...], Shape]:
    """The threads of a group, and the groups, along each axis."""
    if (threads is None) == (groups is None):
        raise ArgumentError("a launch takes either `threads` or `groups`")
    given = _extents("groups", groups) if threads is None else _extents("threads", threads)
    sizes = group_of(group, len(given))
    counts: list[Size] = list(_padded(given))
    if threads is not None:
        counts = list(map(ceil_divide, counts, sizes))
    if math.prod(counts) > _MOST or any(a * b > _MOST for a, b in zip(counts, sizes, strict=True)):
        raise InputError("a launch has under 2^31 groups, and under 2^31 threads along an axis")
    return sizes, tuple(counts)
