"""Traces a Python function into segments, and runs each as soon as it ends."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np

from pumice.core import algebra, dtypes, sizes
from pumice.core.algebra import Term
from pumice.core.dtypes import INT64, DType, NDArray
from pumice.core.sizes import LEAST_SYMBOLIC, Bindings, Scope, Shape, Size
from pumice.core.text import printable
from pumice.execution.executor.segments import (
    BoundSegment,
    HostCall,
    NamedSize,
    Numbers,
    Pattern,
    Readback,
    Segment,
)
from pumice.execution.trace.growth import grown
from pumice.execution.trace.host_loops import DrivenLoop
from pumice.execution.trace.progress import Exactly, Progress, name_seen
from pumice.graph import host
from pumice.graph import primitives as p
from pumice.graph.loops import Pick
from pumice.graph.rewrite import nodes, substitute
from pumice.graph.value import (
    MOST_SIZES,
    Value,
    apply,
    in_order,
    is_plain_view,
    origin,
    originating,
)
from pumice.runtime.arrays import Data

_LONGEST_MASK = 1 << 16


class Sizes(NamedTuple):
    """An argument that has no data. The function gets its shape, which may have any length."""

    shape: tuple[int, ...]
    dtype: DType = INT64


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None
    """Fixed sizes, named ones and unnamed ones. None leaves even the rank open."""

    def __str__(self) -> str:
        """For example "int64 [batch, sequence]"."""
        if self.shape is None:
            return str(self.dtype)
        sizes = ", ".join("?" if size is None else printable(str(size)) for size in self.shape)
        return f"{self.dtype} [{sizes}]"


def name_sizes(parameters: Sequence[Parameter], shapes: Numbers) -> tuple[Pattern, Bindings]:
    """Sizes share a symbol where they have both the same declared name and the same value."""
    symbols: dict[tuple[object, int], str] = {}

    def name(declared: int | str | None, size: int) -> int | NamedSize:
        if isinstance(declared, int) or size < LEAST_SYMBOLIC:
            return size
        return NamedSize(symbols.setdefault((declared or object(), size), f"size{len(symbols)}"))

    pattern = tuple(
        tuple(map(name, parameter.shape or [None] * len(shape), shape))
        for parameter, shape in zip(parameters, shapes, strict=True)
    )
    return pattern, {symbol: size for (_, size), symbol in symbols.items()}


class SizeNamer:
    """As `name_sizes`, and quick for shapes that have the pattern of the last."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self._last: tuple[Pattern, dict[str, tuple[int, int]], Callable[..., Numbers]] | None = None

    def __call__(self, shapes: Numbers) -> tuple[Pattern, Bindings]:
        if self._last:
            pattern, places, shapes_of = self._last
            with suppress(IndexError):  # a rank has changed
                bindings: Bindings = {name: shapes[i][axis] for name, (i, axis) in places.items()}
                least = min(bindings.values(), default=LEAST_SYMBOLIC)
                if least >= LEAST_SYMBOLIC and shapes_of(bindings) == shapes:
                    return pattern, bindings
        pattern, bindings = name_sizes(self._parameters, shapes)
        self._remember(pattern)
        return pattern, bindings

    def _remember(self, pattern: Pattern) -> None:
        places: dict[str, tuple[int, int]] = {}
        declared = []
        for i, (parameter, shape) in enumerate(zip(self._parameters, pattern, strict=True)):
            for axis, size in enumerate(shape):
                if isinstance(size, NamedSize) and size.symbol not in places:
                    places[size.symbol] = i, axis
                    declared.append((parameter.shape and parameter.shape[axis]) or size)
        if len(set(declared)) == len(declared):  # or sizes that came to be equal would share a name
            terms = tuple(tuple(map(_term, shape)) for shape in pattern)
            self._last = pattern, places, algebra.compiled(terms)


def _term(size: int | NamedSize) -> Term:
    return size if isinstance(size, int) else algebra.of(algebra.Symbol(size.symbol))


class Trace:
    """Takes a call on from where no known segment fits it.

    Python cannot resume halfway, so the function starts again. Up to that place it is shown the
    sizes that each known segment was traced with, and so builds the very same graph; nothing runs.
    """

    def __init__(
        self, progress: Progress, nested: Callable[..., Callable[..., list[Data]]]
    ) -> None:
        """`nested` makes the `Function` of a loop's body."""
        self.progress, self._nested = progress, nested
        self.segments: list[tuple[Hashable, Segment]] = []
        """The new ones, in order, each with the pattern that leads to it."""
        self._scope = Scope()
        self._slots: list[Value] = []
        self._on_host: set[Value] = set()
        self._stored: dict[Value, Value] = {}
        self._answers: dict[tuple[Value, bool], NDArray | list[Size]] = {}
        self._ended, self._guards = 0, 0

    def run(
        self,
        build: Callable[[list[Value]], list[Value]],
        parameters: Sequence[Parameter],
        updates: Mapping[int, int],
    ) -> BoundSegment:
        """The last segment, which has not yet run."""
        arrays = self.progress.data[: len(parameters)]
        pattern, bindings = name_sizes(parameters, tuple(array.shape for array in arrays))
        self._begin(pattern, bindings)
        inputs: list[Any] = []
        for parameter, array, named in zip(parameters, arrays, pattern, strict=True):
            shape, has_data = self._sizes(named), not isinstance(array, Sizes)
            with originating(f"input {parameter.name!r}"):
                slot = self._slot(shape if has_data else (), parameter.dtype)
            inputs.append(slot if has_data else shape)
        self._on_host.update(self._slots)
        with host.tracing(self):
            outputs = build(inputs)
        outputs = substitute(outputs, self._stored)
        outputs, growth = grown(outputs, self.progress.may_grow, len(self._slots))
        return self._close(outputs, None, updates=updates, growth=growth)

    def read(self, value: Value) -> NDArray:
        if (value, False) not in self._answers:
            seen = cast(Exactly, self._read([value], as_sizes=False))
            array = np.frombuffer(seen.contents, value.dtype).reshape(seen.shape)
            self._answers[value, False] = array
        return cast(NDArray, self._answers[value, False])

    def read_sizes(self, values: Sequence[Value]) -> list[list[Size]]:
        if new := [value for value in values if (value, True) not in self._answers]:
            pattern = cast(Pattern, self._read(new, as_sizes=True))
            for value, elements in zip(new, pattern, strict=True):
                self._answers[value, True] = list(self._sizes(elements))
        return [list(self._answers[value, True]) for value in values]

    def iterate(
        self, turn: Callable[..., list[Value]], states: Sequence[Value], context: Sequence[Value]
    ) -> list[Value]:
        operands = [*states, *context]
        self._require_own(operands)
        parameters = [
            Parameter("turn", INT64, ()),
            *(Parameter("state", state.dtype, None) for state in states),
            *(Parameter("context", value.dtype, _declared(value.shape)) for value in context),
        ]
        body = self._nested(lambda _, inputs: turn(*inputs), parameters)
        loop = DrivenLoop(partial(body, ()), len(states), self.progress.executor.device)
        pattern = cast(Pattern, self._end(operands, HostCall(loop, origin())))
        results = self.progress.data[len(self._slots) :]
        return [self._slot(self._sizes(s), x.dtype) for s, x in zip(pattern, results, strict=False)]

    def _sizes(self, pattern: Sequence[int | NamedSize]) -> Shape:
        def size(named: NamedSize) -> Size:
            return self._scope.named(named.symbol, named.least) * (-1 if named.is_negative else 1)

        return tuple(size(item) if isinstance(item, NamedSize) else item for item in pattern)

    def _slot(self, shape: Shape, dtype: DType) -> Value:
        self._slots.append(apply(p.Input(len(self._slots), shape, dtype)))
        return self._slots[-1]

    def _require_own(self, values: Sequence[Value]) -> None:
        own, needed = set(self._slots), in_order(values, lambda x: x.folds or x in self._stored)
        if any(isinstance(x.primitive, p.Input) and x not in own for x in needed):
            raise host.VariesError

    def _read(self, values: Sequence[Value], *, as_sizes: bool) -> Pattern | Exactly:
        self._require_own(values)
        needed = nodes(substitute(values, self._stored))
        on_host = all(x in self._on_host or x.primitive.foldable for x in needed)
        on_host = on_host and all(map(_is_mask, (x for x in needed if not _is_small(x))))
        return self._end(values, Readback(as_sizes, on_host))

    def _begin(self, pattern: Hashable, bindings: Bindings) -> None:
        done = self.progress.done
        self._pattern, self._bindings = pattern, bindings
        known = self._ended < len(done)
        self._scope.bindings = dict(done[self._ended][0].segment.bindings if known else bindings)

    def _end(self, values: Sequence[Value], ending: Readback | HostCall) -> Pattern | Exactly:
        on_host = isinstance(ending, Readback) and ending.on_host
        # The host's results are kept too: a kernel that computed them again could round otherwise.
        kept = self._worth_keeping(values)
        if self._ended == len(self.progress.done):
            outputs = substitute([*kept, *values], self._stored)
            self.progress.advance(self._close(outputs, ending, len(kept)))
        self._guards = len(self._scope.guards)
        for value in kept:
            with originating(value.origin):
                self._stored[value] = self._slot(value.shape, value.dtype)
        self._on_host.update(self._stored[value] for value in kept if on_host)
        bound, seen = self.progress.done[self._ended]
        self._ended += 1
        pattern, bindings = name_seen(bound, seen)
        self._begin(pattern, bindings)
        return pattern

    def _close(
        self,
        outputs: list[Value],
        ending: Readback | HostCall | None,
        kept: int = 0,
        **details: Any,
    ) -> BoundSegment:
        sources = ((x.primitive, x) for x in nodes(outputs))
        inputs = {source.position: x for source, x in sources if isinstance(source, p.Input)}
        segment = Segment(inputs, outputs, self._bindings, ending, kept, **details)
        if not segment.is_on_host:
            self.progress.executor.prepare(segment)  # this may record guards too
        segment.guards = list(islice(self._scope.guards, self._guards, None))
        self.segments.append((self._pattern, segment))
        return BoundSegment(segment, self._bindings)

    def _worth_keeping(self, outputs: Sequence[Value]) -> list[Value]:
        """Of what `outputs` take to compute, that from which the rest of the trace goes on."""

        def is_there(value: Value) -> bool:
            return value in self._stored or value.footprint is not None or not value.inputs

        computed = set(in_order(outputs, is_there))

        def is_kept(value: Value) -> bool:
            if isinstance(value.primitive, Pick):
                return value.inputs[0] in computed
            return value in computed and not is_plain_view(value)

        reached = in_order(host.still_needed(), lambda x: is_there(x) or is_kept(x))
        return [value for value in reached if not is_there(value) and is_kept(value)]


def _is_small(value: Value) -> bool:
    count = sizes.fixed_count(value.shape)
    return count is not None and count <= MOST_SIZES


def _is_mask(value: Value) -> bool:
    """Whether it may be an attention mask, or an elementwise step on one, whose sum is a length."""
    is_plain = isinstance(
        value.primitive, p.Input | p.Cast | p.Elementwise | p.Broadcast | p.Reshape
    )
    if not is_plain or dtypes.is_float(value.dtype) or value.ndim > 2:
        return False
    return sizes.product(value.shape) <= _LONGEST_MASK


def _declared(shape: Shape) -> tuple[int | str, ...]:
    return tuple(size if isinstance(size, int) else str(size) for size in shape)
