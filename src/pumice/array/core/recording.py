"""Records a function of the graph's tensors as an operation on arrays.

`record(build, *operands, **static)` stands for `build(*operands, **static)`. There an array is a
`Value` or a `Complex`, and an int is a symbolic size, so another one compiles nothing. Operands may
be None, and lists or tuples of operands. Keywords are compiled in, and `build` must be the same
object each time. Mistakes in shapes and dtypes show at once.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from pumice.array.core.ndarray import Array
from pumice.array.lazy import bounding, compiling, tracing
from pumice.array.lazy.floats import concrete
from pumice.array.lazy.inference import infer, inferred
from pumice.array.lazy.sizes import open_tape
from pumice.array.lazy.tape import AUTO, Dims, Node, TapeOp, leaf
from pumice.core.dtypes import BOOL, DType
from pumice.core.sizes import LEAST_SYMBOLIC, Size


@dataclass(slots=True)
class Offset:
    """A position or a count of either sign. Unlike a size, it is not compiled in when 0 or 1."""

    number: int


def record(
    build: Callable[..., Any],
    /,
    *operands: Any,
    device: str = AUTO,
    name: str = "",
    is_update: bool = False,
    **static: Any,
) -> Array:
    """`name` labels it in errors and reports, in the place of that of `build`.

    A long chain is not cut at an update until it is assigned, since that would copy its operand.
    """
    op, inputs, sizes = flatten(build, operands, static, name)
    results, work, is_light = infer(op, tuple([(x.shape, x.dtype) for x in inputs]), sizes)
    ((shape, dtype),) = results
    array = array_of(Node(shape, dtype, device, op, inputs, sizes, work, is_light), is_update)
    if not is_light:
        bounding.watch(array._node)
    return array


def record_many(
    build: Callable[..., Any], /, *operands: Any, name: str = "", **static: Any
) -> tuple[Array, ...]:
    """For a `build` that returns a tuple. Those that are still alive are computed together."""
    op, inputs, sizes = flatten(build, operands, static, name)
    results, work, _ = infer(op, tuple([(x.shape, x.dtype) for x in inputs]), sizes)
    return picks_of(Node((), BOOL, AUTO, op, inputs, sizes, work, is_light=False), results)


def tracer(like: Array, shape: Dims | None = None) -> Array:
    """For an argument of a function that is being traced."""
    return Array(Node(shape or like.shape, like.dtype, like.device))._like(like)


def array_of(node: Node, is_update: bool = False) -> Array:
    if 0 in node.shape:
        return Array(leaf(np.empty(node.shape, node.dtype), node.device))
    array = Array(node)
    if trace := tracing.active.get():
        trace.made.append((weakref.ref(array), False))
    if node.due <= node.serial and not is_update:
        bounding.bound(node)
    return array


def picks_of(node: Node, results: Sequence[tuple[Dims, DType]]) -> tuple[Array, ...]:
    due, node.due = node.due, math.inf
    arrays = tuple(
        array_of(Node(shape, dtype, AUTO, _pick(position), (node,), is_light=False))
        for position, (shape, dtype) in enumerate(results)
    )
    picks = [array._node for array in arrays if array._node.op]
    node.picks = [weakref.ref(pick) for pick in picks]
    for pick in (node, *picks):
        pick.due = due
    if picks and due <= picks[0].serial:
        bounding.bound(picks[0])
    if picks and tracing.active.get() is None:
        bounding.watch(min(picks, key=lambda pick: pick.count))
    return arrays


@cache
def _pick(position: int) -> TapeOp:
    return TapeOp("pick", lambda inputs, _: inputs[0][position])


def flatten(
    build: Callable[..., Any], operands: Sequence[Any], static: dict[str, Any], name: str = ""
) -> tuple[TapeOp, tuple[Node, ...], Dims]:
    inputs: list[Node] = []
    sizes: list[int] = []
    layout = _layout(operands, inputs, sizes)
    if static and open_tape():
        static = {key: concrete(x) for key, x in static.items()}
    return _op(build, name, layout, *static.items()), tuple(inputs), tuple(sizes)


def _layout(operands: Sequence[Any], inputs: list[Node], sizes: list[int]) -> tuple[Hashable, ...]:
    layout: list[Hashable] = []
    for x in operands:
        if type(x) is Array:
            inputs.append(x.node)
            layout.append("array")
        elif x.__class__ is int and x >= 0:
            sizes.append(x)
            layout.append("size")
        elif isinstance(x, int | Offset):
            number = x.number if isinstance(x, Offset) else x
            sizes.append(abs(number) + LEAST_SYMBOLIC)
            layout.append("offset" if number >= 0 else "negative")
        else:
            layout.append(None if x is None else _layout(x, inputs, sizes))
    return tuple(layout)


@lru_cache(maxsize=4096)
def _op(
    build: Callable[..., Any], name: str, layout: tuple[Hashable, ...], *static: tuple[str, Any]
) -> TapeOp:
    def call(inputs: Sequence[Any], sizes: Sequence[Size]) -> Any:
        return build(*_operand(layout, iter(inputs), iter(sizes)), **dict(static))

    return TapeOp(name or build.__name__.lstrip("_"), call)


def forget_programs() -> None:
    """Empty the caches, which keep alive each function that was recorded, and its constants."""
    _op.cache_clear()
    inferred.cache_clear()
    compiling.forget()


def _operand(layout: Any, inputs: Iterator[Any], sizes: Iterator[Size]) -> Any:
    match layout:
        case "array":
            return next(inputs)
        case "size":
            return next(sizes)
        case "offset":
            return next(sizes) - LEAST_SYMBOLIC
        case "negative":
            return LEAST_SYMBOLIC - next(sizes)
        case None:
            return None
    return tuple([_operand(part, inputs, sizes) for part in layout])
