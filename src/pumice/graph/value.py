"""The nodes of the graph. Equal nodes are one object, and small constants fold at once."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from pumice.core import dtypes, sizes
from pumice.core.dtypes import INT32, INT64, DType, NDArray
from pumice.core.errors import ShapeError, UnsupportedError
from pumice.core.sizes import Shape, Size, Sym, describe
from pumice.graph import primitives as p
from pumice.graph.functions import FUNCTIONS

SMALL = 4096
"""A constant of up to this many elements is computed as soon as it is described."""
MOST_SIZES = 64
"""A tensor of up to this many integers may be a shape, and is worked out on the host."""
_MOST_SCALE = 2**20
_MOST_AXES = 32
_MOST_ELEMENTS = 2**48
_MOST_PASSING = 2**22  # the elements of a tensor on the way to a constant that is folded,
_MOST_GROWTH = 16  # unless it is at most this many times what it comes from

_origin: ContextVar[str] = ContextVar("origin", default="")
_known: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()


def check_rank(rank: int) -> None:
    if rank > _MOST_AXES:
        raise UnsupportedError(f"a tensor may have {_MOST_AXES} axes, not {rank}")


def _operator(function: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return elementwise(function, other, self) if swap else elementwise(function, self, other)

    return method


class Value:
    """A tensor that `primitive` computes from `inputs`. `==` is identity."""

    __slots__ = (
        "__weakref__",
        "dtype",
        "footprint",
        "inputs",
        "origin",
        "peak",
        "primitive",
        "shape",
    )

    def __init__(self, primitive: p.Primitive, inputs: tuple[Value, ...]) -> None:
        self.primitive, self.inputs = primitive, inputs
        self.shape, self.dtype = primitive.infer(inputs)
        check_rank(len(self.shape))
        if math.prod(max(1, sizes.current(size)) for size in self.shape) > _MOST_ELEMENTS:
            raise UnsupportedError(f"a tensor of shape {describe(self.shape)} is too large")
        self.origin = _origin.get()
        self.footprint = self._footprint()
        """For a constant, how many stored elements it comes from. Otherwise None."""
        self.peak: int = 0
        """For a constant, the elements of the largest tensor that it takes to compute."""
        if self.footprint is not None:
            self.peak = max([math.prod(map(int, self.shape)), *(x.peak for x in inputs)])
            if self.folds and self.peak > max(_MOST_PASSING, _MOST_GROWTH * self.footprint):
                self.footprint = None  # a device can do without storing that, and the host cannot

    def _footprint(self) -> int | None:
        count = sizes.fixed_count(self.shape)
        known = [value.footprint for value in self.inputs if value.footprint is not None]
        fixed = count is not None and sizes.fixed_count(self.primitive.offsets) is not None
        if not fixed or len(known) < len(self.inputs) or not self.primitive.foldable:
            return None
        if isinstance(self.primitive, p.Constant):
            return count
        return sum(known) if isinstance(self.primitive, p.Concat) else max(known, default=0)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def folds(self) -> bool:
        """Whether this is a constant that is worth storing: one that repeats itself is not."""
        if self.footprint is None or isinstance(self.primitive, p.Broadcast | p.Window | p.Stretch):
            return False
        return (sizes.fixed_count(self.shape) or 0) <= max(2 * self.footprint, SMALL)

    @property
    def is_empty(self) -> bool:
        return 0 in sizes.terms(self.shape)

    def __repr__(self) -> str:
        return f"<{self.primitive.name} {self.dtype}{list(self.shape)}>"

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swap=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Value:
        return elementwise("negative", self)

    def __invert__(self) -> Value:
        return elementwise("not", self)


Operand: TypeAlias = Value | Size | float


def origin() -> str:
    return _origin.get()


@contextmanager
def originating(origin: str) -> Iterator[None]:
    """Label the nodes that are made meanwhile, for errors and for `pumice inspect`."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def in_order(
    roots: Iterable[Value], is_leaf: Callable[[Value], bool] = lambda _: False
) -> list[Value]:
    """`roots` and all that they need, each after its inputs."""
    done: dict[Value, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        value, expanded = stack.pop()
        if expanded:
            done[value] = None
        elif value not in done:
            stack.append((value, True))
            if not is_leaf(value):
                stack += ((operand, False) for operand in reversed(value.inputs))
    return list(done)


# Constants


def constant(
    data: Any, dtype: DType | None = None, *, verify: Callable[[], None] | None = None
) -> Value:
    """An array that is not copied, and must not change. With `dtype`, any numbers or sizes."""
    if dtype is None:
        array = np.asarray(data)
        dtype = array.dtype
    elif isinstance(data, np.ndarray | np.generic) and data.dtype != object:
        array = np.asarray(data)
    else:
        array = np.array(data, object)
        if any(isinstance(element, Sym) for element in array.flat):
            whole = dtype if dtype in (INT32, INT64) else INT64
            symbolic = apply(p.Sizes(tuple(array.flat), array.shape, whole))
            return symbolic if whole == dtype else apply(p.Cast(dtype, rounds=False), symbolic)
        array = np.array(array.tolist()).reshape(array.shape)
    if array.size > SMALL:
        return Value(p.Constant(array, dtype, verify), ())
    with np.errstate(all="ignore"):
        array = array.astype(dtypes.working(dtype))
    key = (dtype, array.shape, array.tobytes())
    return _known.get(key) or _known.setdefault(key, Value(p.Constant(array, dtype), ()))


def full(shape: Shape, fill: Operand, dtype: DType) -> Value:
    scalar = fill if isinstance(fill, Value) else constant(fill, dtype)
    return apply(p.Broadcast(shape), reshape(scalar, (1,) * len(shape))) if shape else scalar


def at_hand(value: Value) -> NDArray | None:
    """The elements of `value`, if they need no computing. Symbolic ones make an object array."""
    match value.primitive:
        case p.Constant(array=array):
            return array
        case p.Sizes(elements, shape):
            return np.array(elements, object).reshape(shape)
        case p.Broadcast(shape) if sizes.fixed_count(shape) is not None:
            source = at_hand(value.inputs[0])
            return None if source is None else np.broadcast_to(source, [*map(int, shape)])
    return None


def compute(value: Value, inputs: Sequence[NDArray], resolve: p.Resolve) -> NDArray:
    """Evaluate one node. Views of one input leave 16-bit floats as they are."""
    if len(inputs) > 1 or not isinstance(value.primitive, p.View):
        first = isinstance(value.primitive, p.Gather)
        # A weight may lie anywhere in its file, and NumPy sums unaligned data in another order.
        widened = (
            x.astype(dtypes.working(x.dtype), copy=not x.flags.aligned) for x in inputs[first:]
        )
        inputs = [*inputs[:first], *widened]
    with np.errstate(all="ignore"):
        return np.asarray(value.primitive.evaluate(inputs, resolve))


def _fold(value: Value) -> Value | None:
    count, primitive = sizes.fixed_count(value.shape), value.primitive
    if count is None or count > SMALL or not primitive.foldable:
        return None
    if isinstance(primitive, p.Broadcast | p.Sizes) or (value.peak and value.footprint is None):
        return None
    arrays = [array for operand in value.inputs if (array := at_hand(operand)) is not None]
    if len(arrays) < len(value.inputs) or sizes.fixed_count(primitive.offsets) is None:
        return None
    symbolic = [array.dtype == object for array in arrays]
    if not any(symbolic):
        return constant(compute(value, arrays, int), value.dtype)
    if count > MOST_SIZES or dtypes.is_float(value.dtype):
        return None
    match primitive:
        case p.Elementwise(name) if rule := FUNCTIONS[name].on_sizes:
            columns = zip(*(array.reshape(-1).tolist() for array in arrays), strict=True)
            result = np.array([rule(*column) for column in columns], object).reshape(
                arrays[0].shape
            )
        case p.Reduce("add" | "multiply" as name, axes):
            result = (np.sum if name == "add" else np.prod)(arrays[0], axes, keepdims=True)
        case p.Cast(dtype) if dtype in (INT32, INT64):
            result = arrays[0]
        case p.Gather() if any(symbolic[1:]):
            return None
        case p.Gather() | p.Concat() | p.Reshape() | p.Permute() | p.Slice() | p.Stretch():
            result = primitive.evaluate(arrays, int)
        case _:
            return None
    symbols = (size.expr for size in np.ravel(result) if isinstance(size, Sym))
    if any(abs(scale) > _MOST_SCALE for expr in symbols for _, scale in expr.terms):
        return None  # that is data, not a size, and may need more than a size's 32 bits
    return constant(result, value.dtype)


def apply(primitive: p.Primitive, *inputs: Value) -> Value:
    key = (primitive, *map(id, inputs))  # a node keeps its inputs alive, so their ids are unique
    if (known := _known.get(key)) is not None:
        return known
    value = Value(primitive, inputs)
    if value.is_empty or (not isinstance(primitive, p.Elementwise) and 0 in value.shape):
        shape = tuple(0 if size == 0 else size for size in value.shape)
        return Value(p.Broadcast(shape), (constant(np.zeros((1,) * len(shape), value.dtype)),))
    return _fold(value) or _known.setdefault(key, value)


# The views and operations that other nodes are built from, in their simplest form


def keeps_order(value: Value) -> bool:
    """Whether `value` has the elements of its input, in the same row-major order."""
    if isinstance(value.primitive, p.Permute):
        shape = sizes.terms(value.inputs[0].shape)
        moved = [axis for axis in value.primitive.axes if shape[axis] != 1]
        return moved == sorted(moved)
    return isinstance(value.primitive, p.Reshape)


def is_plain_view(value: Value) -> bool:
    """Whether `value` is a view of one tensor, at positions that do not depend on data."""
    primitive = value.primitive
    return isinstance(primitive, p.View) and not isinstance(primitive, p.Concat | p.Gather)


def reshape(x: Value, shape: Shape) -> Value:
    while keeps_order(x) and sizes.terms(x.shape) != sizes.terms(shape):
        x = x.inputs[0]
    return x if sizes.terms(x.shape) == sizes.terms(shape) else apply(p.Reshape(shape), x)


def permute(x: Value, axes: Sequence[int]) -> Value:
    if sorted(axes) != list(range(x.ndim)):
        raise ShapeError(f"{list(axes)} is not a permutation of {x.ndim} axes")
    if isinstance(x.primitive, p.Permute):
        axes, x = [x.primitive.axes[axis] for axis in axes], x.inputs[0]
    if list(axes) == sorted(axes):
        return x
    if isinstance(x.primitive, p.Broadcast):
        shape = tuple(x.shape[axis] for axis in axes)
        return apply(p.Broadcast(shape), permute(x.inputs[0], axes))
    return apply(p.Permute(tuple(axes)), x)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            other = result[axis]
            if sizes.term(size) in (1, sizes.term(other)):
                continue
            if other == 1 or (size == other and isinstance(size, int)):
                result[axis] = size
            elif size not in (1, other):
                raise ShapeError(f"cannot broadcast {' with '.join(map(describe, shapes))}")
    return tuple(result)


def broadcast_to(x: Value, shape: Shape) -> Value:
    if sizes.terms(x.shape) == sizes.terms(shape):
        return x
    if x.ndim > len(shape) or broadcast_shapes(shape, x.shape) != shape:
        raise ShapeError(f"cannot broadcast {describe(x.shape)} to {describe(shape)}")
    if isinstance(x.primitive, p.Broadcast):
        x = x.inputs[0]
    own = (1,) * (len(shape) - x.ndim) + x.shape
    pairs = zip(own, shape, strict=True)
    own = tuple(1 if sizes.term(size) == 1 or size != target else target for size, target in pairs)
    x = reshape(x, own)
    return x if sizes.terms(own) == sizes.terms(shape) else apply(p.Broadcast(shape), x)


def elementwise(function: str, *operands: Operand) -> Value:
    """Operands broadcast, and plain numbers take the dtype of the last tensor among them."""
    dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
    values = [x if isinstance(x, Value) else constant(x, dtype) for x in operands]
    shape = broadcast_shapes(*(value.shape for value in values))
    return apply(p.Elementwise(function), *(broadcast_to(value, shape) for value in values))


def identity(function: str, dtype: DType) -> float:
    """The result of reducing no elements."""
    least, greatest = dtypes.limits(dtype)
    identities = {
        "add": 0,
        "multiply": 1,
        "maximum": least,
        "minimum": greatest,
        "logaddexp": least,
    }
    return identities[function]
