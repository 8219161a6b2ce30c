"""Recurrent layers over [batch, steps, features]. Their weights are laid out as PyTorch's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record_many
from pumice.core.errors import ArgumentError
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.checks import fixed
from pumice.nn.init import Initializer, around_zero, parameter
from pumice.nn.linear import affine
from pumice.nn.modules import Module
from pumice.ops.nn import recurrent
from pumice.ops.nn.attention import look_up

_tanh = partial(ops.elementwise, "tanh")
_CELLS: dict[str, tuple[Sequence[int], Callable[[recurrent.Map], recurrent.Cell]]] = {
    "tanh": ([0], lambda feed: recurrent.Elman(feed, _tanh)),
    "relu": ([0], lambda feed: recurrent.Elman(feed, ops.relu)),
    "gru": ([1, 0, 2], lambda feed: recurrent.Gru(feed, None, ops.sigmoid, _tanh)),
    "lstm": ([0, 3, 1, 2], lambda feed: recurrent.Lstm(feed, ops.sigmoid, _tanh, _tanh)),
}
"""Which of the stored gates each cell takes in turn, and the cell."""
_WEIGHTS = ("weight_ih", "bias_ih", "weight_hh", "bias_hh")


def _recur(
    x: Value,
    weights: Sequence[Value | None],
    states: Sequence[Value],
    lengths: Value | None,
    *,
    kind: str,
    reverse: bool,
) -> tuple[Value, ...]:
    order, cell = _CELLS[kind]

    def reordered(stored: Value) -> Value:
        rows = int(stored.shape[0]) // len(order)
        parts = [ops.slice_axis(fixed(stored), 0, i * rows, (i + 1) * rows) for i in order]
        return ops.concat(parts, 0)

    taken: list[Any] = [stored and reordered(stored) for stored in weights]
    if lengths is not None:  # one that is out of range is an error
        lengths = look_up(ops.arange(x.shape[1] + 1), lengths)
    projected = affine(ops.permute(x, (1, 0, 2)), *taken[:2])
    states = [ops.reshape(state, (x.shape[0], int(state.shape[1]))) for state in states]
    step = cell(lambda hidden: affine(hidden, *taken[2:]))
    outputs, finals = recurrent.recur(step, projected, states, lengths, reverse=reverse)
    return ops.permute(outputs, (1, 0, 2)), *finals


class _Recurrent(Module):
    _kind: str
    _states: ClassVar[int] = 1

    def __init__(
        self,
        inputs: int,
        width: int,
        *,
        layers: int = 1,
        bidirectional: bool = False,
        bias: bool = True,
        init: Initializer | None = None,
    ) -> None:
        self.inputs = checks.count(self, "inputs", inputs)
        self.width = checks.count(self, "width", width)
        self.layers, self.bidirectional = checks.count(self, "layers", layers), bool(bidirectional)
        rows, usual = len(_CELLS[self._kind][0]) * width, around_zero(width)
        for layer in range(layers):
            fan_in = width * (1 + self.bidirectional) if layer else inputs
            for suffix in self._suffixes(layer):
                for side, columns in (("ih", fan_in), ("hh", width)):
                    setattr(self, f"weight_{side}{suffix}", parameter(init or usual, rows, columns))
                    setattr(self, f"bias_{side}{suffix}", parameter(usual, rows) if bias else None)

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def forward(self, x: Any, state: Any = None, *, lengths: Any = None) -> tuple[Array, Any]:
        """The last layer's output at each step, and the state after the last.

        A state is [layers * directions, batch, width]; an LSTM has a pair of them. Past its length,
        a sequence keeps its state and gives zeros.
        """
        name, like = type(self).__name__, vars(self)["weight_ih_l0"]
        checks.require_shape(self, x := checks.floats(self, x, like), "batch", "steps", self.inputs)
        shape = (self.layers * (1 + self.bidirectional), x.shape[0], self.width)
        if state is None:
            given = [xp.zeros(shape, x.dtype)] * self._states
        elif self._states == 1 or (isinstance(state, tuple | list) and len(state) == 2):
            given = [
                checks.floats(self, y, like) for y in ([state] if self._states == 1 else state)
            ]
        else:
            raise ArgumentError(f"{name}: its state is a pair of arrays")
        for part in given:
            checks.require_shape(f"{name}'s state", part, *shape)
        if lengths is not None:
            require_kind(f"{name}'s lengths", (lengths := xp.asarray(lengths)).dtype, "iu")
            checks.require_shape(f"{name}'s lengths", lengths, x.shape[0])

        finals: list[Sequence[Array]] = []
        for layer in range(self.layers):
            outputs = []
            for number, suffix in enumerate(self._suffixes(layer)):
                weights = [getattr(self, stem + suffix) for stem in _WEIGHTS]
                firsts = [part[len(finals)] for part in given]
                output, *lasts = record_many(
                    _recur,
                    x,
                    weights,
                    firsts,
                    lengths,
                    kind=self._kind,
                    reverse=number == 1,
                    name=name,
                )
                outputs.append(output)
                finals.append(lasts)
            x = xp.concat(outputs, axis=-1)
        after = tuple(xp.stack(same) for same in zip(*finals, strict=True))
        return x, after[0] if self._states == 1 else after


class RNN(_Recurrent):
    """Elman's. `activation` is "tanh" or "relu"."""

    def __init__(
        self, inputs: int, width: int, *, activation: str = "tanh", **options: Any
    ) -> None:
        self._kind = checks.choice(self, "activation", activation, ("tanh", "relu"))
        super().__init__(inputs, width, **options)


class GRU(_Recurrent):
    _kind = "gru"


class LSTM(_Recurrent):
    _kind = "lstm"
    _states = 2
