"""Recurrent layers. A cell takes one step's projected input and the states, and gives the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pumice.core import dtypes
from pumice.core.errors import ShapeError
from pumice.core.sizes import describe
from pumice.graph.loops import repeat
from pumice.graph.value import Value, full, reshape
from pumice.ops.arithmetic import cast, convert, where
from pumice.ops.indexing import take
from pumice.ops.shaping import flip, slice_axis

Map = Callable[[Value], Value]
Cell = Callable[[Value, Sequence[Value]], Sequence[Value]]


def recur(
    cell: Cell, x: Value, states: Sequence[Value], lengths: Value | None, *, reverse: bool
) -> tuple[Value, list[Value]]:
    """The first state at each step of `x`, [steps, batch, features], and the last states.

    Past its length, a sequence keeps its states and gives zeros.
    """
    count = x.shape[0]

    def step(number: Value, states: list[Value]) -> tuple[Sequence[Value], list[Value]]:
        time = (count - 1) - number if reverse else number
        after = cell(full(x.shape[1:], 0, x.dtype) if x.is_empty else take(x, time, 0), states)
        for old, new in zip(states, after, strict=True):
            if old.dtype != new.dtype or old.shape != new.shape:
                raise ShapeError(
                    f"the weights turn a state of {old.dtype} {describe(old.shape)} "
                    f"into one of {new.dtype} {describe(new.shape)}"
                )
        if lengths is None:
            return after, [after[0]]
        active = time < reshape(cast(lengths, time.dtype), (x.shape[1], 1))
        kept = [where(active, new, old) for new, old in zip(after, states, strict=True)]
        return kept, [where(active, after[0], 0)]

    # The later states are sums over all steps, which 16-bit floats would round at each.
    wide = [states[0], *(convert(state, dtypes.working(x.dtype)) for state in states[1:])]
    finals, (outputs,) = repeat(count, wide, step)
    return flip(outputs, 0) if reverse else outputs, [convert(last, x.dtype) for last in finals]


def gates(x: Value, count: int) -> list[Value]:
    axis, width = x.ndim - 1, x.shape[-1] // count
    return [slice_axis(x, axis, i * width, (i + 1) * width) for i in range(count)]


@dataclass(frozen=True)
class Elman:
    feed_back: Map
    activation: Map

    def __call__(self, x: Value, states: Sequence[Value]) -> list[Value]:
        return [self.activation(x + self.feed_back(states[0]))]


@dataclass(frozen=True)
class Gru:
    """Its gates are in the order update, reset, candidate."""

    feed_back: Map
    """For the first two gates or, without `feed_candidate`, for all three."""
    feed_candidate: Map | None
    """If given, the state is reset before this, and not after."""
    gate: Map
    activation: Map

    def __call__(self, x: Value, states: Sequence[Value]) -> list[Value]:
        (hidden,), (update, reset, candidate) = states, gates(x, 3)
        fed = gates(self.feed_back(hidden), 2 if self.feed_candidate else 3)
        update, reset = self.gate(update + fed[0]), self.gate(reset + fed[1])
        recalled = self.feed_candidate(reset * hidden) if self.feed_candidate else reset * fed[2]
        return [(1 - update) * self.activation(candidate + recalled) + update * hidden]


@dataclass(frozen=True)
class Lstm:
    """Its gates are in the order input, output, forget, candidate."""

    feed_back: Map
    gate: Map
    activation: Map
    output_activation: Map
    peepholes: Value | None = None
    coupled: bool = False
    """Whether it forgets as much as it lets in."""

    def __call__(self, x: Value, states: Sequence[Value]) -> list[Value]:
        hidden, cell = states
        *sums, candidate = gates(convert(x + self.feed_back(hidden), cell.dtype), 4)

        def gate(number: int, cell: Value) -> Value:
            if self.peepholes is None:
                return self.gate(sums[number])
            weights = gates(convert(self.peepholes, cell.dtype), 3)[number]
            return self.gate(sums[number] + weights * cell)

        let_in = gate(0, cell)
        kept = 1 - let_in if self.coupled else gate(2, cell)
        cell = kept * cell + let_in * self.activation(candidate)
        return [convert(gate(1, cell) * self.output_activation(cell), hidden.dtype), cell]
