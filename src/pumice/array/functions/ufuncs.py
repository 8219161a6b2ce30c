"""Records an elementwise function. Most operations come through here, so it is kept quick."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from pumice.array.core import orders
from pumice.array.core.arguments import common_shape
from pumice.array.core.conversion import WEAK, array_beside, common_dtype, number, to_array
from pumice.array.core.defaults import NARROWER, is_narrow
from pumice.array.core.dtypes import checked
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import array_of
from pumice.array.functions import formulas
from pumice.array.lazy.inference import infer
from pumice.array.lazy.tape import AUTO, Node, TapeOp
from pumice.core.dtypes import FLOAT16, FLOAT32, FLOAT64, DType
from pumice.core.errors import ArgumentError
from pumice.ops.complex.tensor import as_dtype

COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


class Unary(Protocol):
    def __call__(self, x: Any, /) -> Array: ...


class Binary(Protocol):
    def __call__(self, x1: Any, x2: Any, /) -> Array: ...


class _Loop(NamedTuple):
    """A function for operands of certain dtypes."""

    op: TapeOp
    operands: Sequence[DType]
    dtype: DType
    work: int
    """For each element."""
    narrow: "_Loop | None" = None
    """The one to take when the default float is float32, if that is another."""


def _loop(name: str, like: np.ufunc, given: Sequence[Any]) -> _Loop:
    """`given` has an array's dtype, or the name of a Python number's type."""
    own = [common_dtype(*given) if isinstance(x, str) else x for x in given]
    try:
        *wanted, _ = map(checked, like.resolve_dtypes((*own, None)))
        formula = (formulas.COMPLEX if wanted[0].kind == "c" else formulas.REAL)[name]
    except (TypeError, KeyError):
        raise ArgumentError(f"{name} is not defined for {' and '.join(map(str, own))}") from None
    loop = _built(name, formula, given, wanted)
    narrow = _under_float32(like, given, wanted)
    return loop if narrow == wanted else loop._replace(narrow=_built(name, formula, given, narrow))


def _under_float32(like: np.ufunc, given: Sequence[Any], wanted: list[DType]) -> list[DType]:
    arrays = [x for x in given if not isinstance(x, str)]
    if any(x in NARROWER for x in arrays):
        return wanted
    if all(x.kind in "biu" for x in arrays):  # NumPy takes float16 for those of 8 bits
        wanted = [FLOAT32 if x == FLOAT16 else x for x in wanted]
    narrow = [NARROWER.get(x, x) for x in wanted]
    if like in COMPARISONS and wanted[0] == FLOAT64:  # their formulas take integers unrounded
        pairs = zip(given, narrow, strict=True)
        return [old if not isinstance(old, str) and old.kind in "iu" else new for old, new in pairs]
    return narrow


def _built(
    name: str, formula: formulas.Formula, given: Sequence[Any], wanted: list[DType]
) -> _Loop:
    op = TapeOp(name, lambda inputs, _: formulas.rounded(formula(*map(as_dtype, inputs, wanted))))
    taken = [new if isinstance(old, str) else old for old, new in zip(given, wanted, strict=True)]
    outcome = infer(op, tuple(((2,), dtype) for dtype in taken), ())
    return _Loop(op, wanted, outcome.results[0][1], outcome.work // 2)


def _named(function: Callable[..., Array], name: str, like: np.ufunc) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__module__ = "pumice.array"
    function.__doc__ = f"`{name}` of each element, with the dtypes of `numpy.{like.__name__}`."
    return function


def unary(name: str, like: np.ufunc) -> Unary:
    """`like` has its rules for dtypes."""
    loops: dict[DType, _Loop] = {}

    def function(x: Any, /) -> Array:
        node = (x := x if type(x) is Array else to_array(x)).node
        if (loop := loops.get(node.dtype)) is None:
            loop = loops[node.dtype] = _loop(name, like, [node.dtype])
        op, _, dtype, work, _ = loop.narrow if loop.narrow and is_narrow() else loop
        result = array_of(Node(node.shape, dtype, node.device, op, (node,), (), work * node.count))
        result._order = x._order
        return result

    return _named(function, name, like)  # type: ignore[no-any-return]


def binary(name: str, like: np.ufunc) -> Binary:
    loops: dict[tuple[Any, Any], _Loop] = {}

    def function(x1: Any, x2: Any, /) -> Array:
        first = x1 if type(x1) is Array else None if type(x1) in WEAK else array_beside(x1, x2)
        second = x2 if type(x2) is Array else None if type(x2) in WEAK else array_beside(x2, x1)
        a, left = (None, None) if first is None else (first.node, first._order)
        b, right = (None, None) if second is None else (second.node, second._order)
        key = (a.dtype if a else type(x1).__name__, b.dtype if b else type(x2).__name__)
        if (loop := loops.get(key)) is None:
            loop = loops[key] = _loop(name, like, key)
        op, operands, dtype, work, _ = loop.narrow if loop.narrow and is_narrow() else loop
        a, b = a or number(x1, operands[0]), b or number(x2, operands[1])
        shape = a.shape or b.shape
        if b.shape and (len(b.shape) != len(shape) or b.shape != shape):  # ranks first: no guard
            shape = common_shape(name, a.shape, b.shape)
        node = Node(shape, dtype, AUTO, op, (a, b))
        node.work = work * node.count
        if left or right:
            order = orders.of_elementwise((a.shape, left), (b.shape, right))
            return array_of(node)._in_order(order)
        return array_of(node)

    return _named(function, name, like)  # type: ignore[no-any-return]
