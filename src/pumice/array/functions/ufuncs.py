"""Records an elementwise function. Most operations come through here, so it is kept quick."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pumice.array.arguments import common_shape
from pumice.array.conversion import WEAK, asarray, common_dtype, number
from pumice.array.dtypes import checked
from pumice.array.functions import formulas
from pumice.array.lazy.inference import infer
from pumice.array.lazy.tape import AUTO, Node, Op
from pumice.array.ndarray import Array
from pumice.array.recording import array_of
from pumice.core.dtypes import DType
from pumice.core.errors import ArgumentError
from pumice.ops.complex import as_dtype


class Unary(Protocol):
    def __call__(self, x: Any, /) -> Array: ...


class Binary(Protocol):
    def __call__(self, x1: Any, x2: Any, /) -> Array: ...


class _Loop(NamedTuple):
    """A function for operands of certain dtypes."""

    op: Op
    operands: Sequence[DType]
    dtype: DType
    work: float
    """For each element."""


def _loop(name: str, like: np.ufunc, given: Sequence[Any]) -> _Loop:
    """`given` has an array's dtype, or the name of a Python number's type."""
    own = [common_dtype(*given) if isinstance(x, str) else x for x in given]
    try:
        *wanted, _ = map(checked, like.resolve_dtypes((*own, None)))
        formula = (formulas.COMPLEX if wanted[0].kind == "c" else formulas.REAL)[name]
    except (TypeError, KeyError):
        raise ArgumentError(f"{name} is not defined for {' and '.join(map(str, own))}") from None
    op = Op(name, lambda inputs, _: formulas.rounded(formula(*map(as_dtype, inputs, wanted))))
    taken = [new if isinstance(old, str) else old for old, new in zip(given, wanted, strict=True)]
    outcome = infer(op, tuple(((2,), dtype) for dtype in taken), ())
    return _Loop(op, wanted, outcome.results[0][1], outcome.work / 2)


def _named(function: Callable[..., Array], name: str, like: np.ufunc) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "pumice.array"
    function.__doc__ = f"`{name}` of each element, with the dtypes of `numpy.{like.__name__}`."
    return function


def unary(name: str, like: np.ufunc) -> Unary:
    """`like` has its rules for dtypes."""
    loops: dict[DType, _Loop] = {}

    def function(x: Any, /) -> Array:
        node = (x if type(x) is Array else asarray(x)).node
        if (loop := loops.get(node.dtype)) is None:
            loop = loops[node.dtype] = _loop(name, like, [node.dtype])
        op, _, dtype, work = loop
        return array_of(Node(node.shape, dtype, node.device, op, (node,), (), work * node.count))

    return _named(function, name, like)  # type: ignore[no-any-return]


def binary(name: str, like: np.ufunc) -> Binary:
    loops: dict[tuple[Any, Any], _Loop] = {}

    def function(x1: Any, x2: Any, /) -> Array:
        a = x1.node if type(x1) is Array else None if type(x1) in WEAK else asarray(x1).node
        b = x2.node if type(x2) is Array else None if type(x2) in WEAK else asarray(x2).node
        key = (a.dtype if a else type(x1).__name__, b.dtype if b else type(x2).__name__)
        if (loop := loops.get(key)) is None:
            loop = loops[key] = _loop(name, like, key)
        op, operands, dtype, work = loop
        a, b = a or number(x1, operands[0]), b or number(x2, operands[1])
        shape = a.shape or b.shape
        if b.shape and b.shape != shape:
            shape = common_shape(name, a.shape, b.shape)
        node = Node(shape, dtype, AUTO, op, (a, b))
        node.work = work * node.count
        return array_of(node)

    return _named(function, name, like)  # type: ignore[no-any-return]
