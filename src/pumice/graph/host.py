"""Brings values to the host while a graph is traced, so that they can decide what is built next.

A value that depends on data ends a segment: the tracer runs what it has so far, and reads it back.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NoReturn, Protocol

from pumice.core import dtypes, sizes
from pumice.core.dtypes import INT32, INT64, NDArray
from pumice.core.errors import ShapeError
from pumice.core.sizes import Size, describe
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.functions import FUNCTIONS
from pumice.graph.value import MOST_SIZES, Value, apply, at_hand, constant, in_order, is_plain_view


class VariesError(Exception):
    """A value was asked for that cannot be known here, as one that changes in a recorded loop."""


class Tracer(Protocol):
    def read(self, value: Value) -> NDArray:
        """What is built from here on holds only for calls with the same elements."""

    def read_sizes(self, values: Sequence[Value]) -> list[list[Size]]:
        """The elements of tensors of integers, as new named sizes."""

    def iterate(
        self, turn: Callable[..., list[Value]], states: Sequence[Value], context: Sequence[Value]
    ) -> list[Value]:
        """The states after the last turn, then the stacks.

        `turn` takes its number, the states and the context. It returns whether to go on, the next
        states, and what to stack.
        """


tracer: ContextVar[Tracer] = ContextVar("tracer")
_keepers: ContextVar[tuple[Callable[[], Iterable[Value]], ...]] = ContextVar("keepers", default=())


@contextmanager
def keeping(values: Callable[[], Iterable[Value]]) -> Iterator[None]:
    """Say what is still needed, so that a segment that ends meanwhile stores it for the next.

    Any other value stays valid too, but is computed again.
    """
    token = _keepers.set((*_keepers.get(), values))
    try:
        yield
    finally:
        _keepers.reset(token)


@contextmanager
def tracing(active: Tracer) -> Iterator[None]:
    tokens = tracer.set(active), _keepers.set(())
    try:
        yield
    finally:
        tracer.reset(tokens[0])
        _keepers.reset(tokens[1])


class _Blind:
    def read(self, *_: object) -> NoReturn:
        raise VariesError

    read_sizes = iterate = read


def without_data() -> AbstractContextManager[None]:
    """Trace what must not run. Asking for data raises `VariesError`."""
    return tracing(_Blind())


def still_needed() -> list[Value]:
    return [value for values in _keepers.get() for value in values()]


def host_array(value: Value) -> NDArray:
    """The elements of `value`. Each other content needs a trace of its own."""
    if (array := at_hand(value)) is not None:
        return array
    return tracer.get().read(value) if value.footprint is None else evaluate([value], {})[0]


def _require_at_most(value: Value, most: int) -> None:
    if sizes.product(map(sizes.current, value.shape)) > most:
        wanted = "one number" if most == 1 else f"at most {most:,} numbers"
        raise ShapeError(f"it takes {wanted}, not a tensor of shape {describe(value.shape)}")


def host_number(value: Value) -> float:
    _require_at_most(value, 1)
    (element,) = host_array(value).reshape(-1).tolist()
    return element if isinstance(element, float) else int(element)


def host_floats(value: Value) -> list[float]:
    """About one for each axis of a tensor."""
    _require_at_most(value, MOST_SIZES)
    return list(host_array(value).reshape(-1).tolist())


def host_sizes(value: Value, most: int = MOST_SIZES) -> list[Size]:
    """The elements of `value`, as sizes that may differ from call to call."""
    if not dtypes.is_integer(value.dtype):
        raise ShapeError(f"sizes, positions and axes must be integers, got {value.dtype}")
    _require_at_most(value, most)
    if at_hand(value) is None and value.footprint is None:
        value = _as_sizes(value)
        if at_hand(value) is None:
            return tracer.get().read_sizes([value])[0]
    return list(host_array(value).reshape(-1).tolist())


def _is_size_arithmetic(value: Value) -> bool:
    count = sizes.fixed_count(value.shape)
    if count is None or count > MOST_SIZES or at_hand(value) is not None:
        return False
    if any(operand.dtype not in (INT32, INT64) for operand in (value, *value.inputs)):
        return False
    if isinstance(value.primitive, p.Elementwise):
        return FUNCTIONS[value.primitive.function].on_sizes is not None
    if isinstance(value.primitive, p.Slice | p.Permute):  # of a list that was put together
        while is_plain_view(value):
            value = value.inputs[0]
        return isinstance(value.primitive, p.Concat)
    return isinstance(value.primitive, p.Concat | p.Reshape | p.Broadcast | p.Cast)


def _as_sizes(value: Value) -> Value:
    """Read only the unknown parts: of `[batch, n + 1, 768]`, that is `n`."""
    order = in_order([value], lambda node: not _is_size_arithmetic(node))
    unknown = [x for x in order if x.footprint is None and at_hand(x) is None]
    leaves = [x for x in unknown if not _is_size_arithmetic(x)]
    if leaves == [value]:
        return value
    known = {
        leaf: apply(p.Reshape(leaf.shape), constant(elements, leaf.dtype))
        for leaf, elements in zip(leaves, tracer.get().read_sizes(leaves), strict=True)
    }
    for node in unknown:
        if node not in known:
            known[node] = apply(node.primitive, *(known.get(x, x) for x in node.inputs))
    return known[value]
