"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pumice import ops
from pumice.core.errors import ModelError, ShapeError
from pumice.core.sizes import describe
from pumice.onnx import registry
from pumice.onnx.registry import operator
from pumice.ops import Value
from pumice.ops.nn.recurrent import Cell, Elman, Gru, Lstm, Map, gates, recur
from pumice.ops.shaping import stack

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_AS_OPERATORS = "Relu Tanh Sigmoid LeakyRelu ThresholdedRelu HardSigmoid Elu Softsign Softplus"
_OPSET = 21


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * ops.elementwise("tanh", beta * x)


def _activation(name: str) -> registry.Handler:
    own = {"affine": _affine, "scaledtanh": _scaled_tanh}.get(name.lower())
    known = {other.lower(): other for other in _AS_OPERATORS.split()}.get(name.lower(), "")
    handler = registry.Handler(own, 1, _OPSET) if own else registry.find(known, _OPSET)
    if handler is None:
        raise ModelError(f"{name!r} is not an activation")
    return handler


@dataclass(frozen=True, kw_only=True)
class RecurrentLayer:
    """The attributes that all three have."""

    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    activations: Sequence[str] = ()
    clip: float | None = None
    direction: str = "forward"
    hidden_size: int | None = None
    layout: int = 0

    def __post_init__(self) -> None:
        if self.direction not in _DIRECTIONS:
            raise ModelError(f"{self.direction!r} is not a direction")

    def functions(self, *defaults: str) -> list[list[Map]]:
        """For each direction. Each takes the next alpha and beta, if it has use for one."""
        numbers = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}
        count, each = len(_DIRECTIONS[self.direction]), len(defaults)
        found: list[Map] = []
        for name in self.activations or defaults * count:
            handler = _activation(name)
            wanted = (key for key in numbers if key in handler.signature.parameters)
            given = {key: x for key in wanted if (x := next(numbers[key], None)) is not None}
            found.append(partial(handler.function, **given))
        if len(found) < count * each:
            raise ModelError(f"it needs {count * each} activations, and has {len(found)}")
        return [found[i * each : (i + 1) * each] for i in range(count)]

    def clipped(self, function: Map) -> Map:
        limit = self.clip
        return function if limit is None else lambda x: function(ops.clip(x, -limit, limit))

    def run(
        self,
        x: Value,
        lengths: Value | None,
        initial: Sequence[Value | None],
        width: int,
        parts: Iterator[tuple[Map, Cell]],
    ) -> list[Value]:
        """`parts` has, for each direction, the projection of the input and the cell."""
        directions = _DIRECTIONS[self.direction]
        x = self._swapped(x)
        shape = (len(directions), x.shape[1], width)
        states = [ops.full(shape, 0, x.dtype) if s is None else self._swapped(s) for s in initial]
        for state in states:
            if state.shape != shape:
                raise ShapeError(f"a state must be {describe(shape)}, not {describe(state.shape)}")
        results = []
        for number, (reverse, (project, cell)) in enumerate(zip(directions, parts, strict=True)):
            first = [ops.reshape(row(state, number), shape[1:]) for state in states]
            results.append(recur(cell, project(x), first, lengths, reverse=reverse))
        outputs = stack([outputs for outputs, _ in results], 1)
        finals = (stack(lasts, 0) for lasts in zip(*(last for _, last in results), strict=True))
        # As in onnxruntime, an empty sequence ends in zeros, not in its initial states.
        if x.shape[0] == 0:
            finals = (ops.full(shape, 0, x.dtype) for _ in states)
        elif lengths is not None:
            has_steps = ops.reshape(lengths, (x.shape[1], 1)) > 0
            finals = (ops.where(has_steps, last, 0) for last in finals)
        return [
            ops.permute(outputs, (2, 0, 1, 3)) if self.layout else outputs,
            *map(self._swapped, finals),
        ]

    def _swapped(self, x: Value) -> Value:
        return ops.permute(x, (1, 0, 2)) if self.layout else x


def row(x: Value, number: int) -> Value:
    return ops.take(x, ops.constant(number), 0)


def biases(b: Value | None, number: int) -> Sequence[Value | None]:
    """That of the input, and that of the state."""
    return (None, None) if b is None else gates(row(b, number), 2)


def _linear(weights: Value, bias: Value | None) -> Map:
    def apply(x: Value) -> Value:
        product = ops.matmul(x, ops.transpose(weights))
        return product if bias is None else product + bias

    return apply


def _maps(w: Value, r: Value, b: Value | None, number: int) -> list[Map]:
    return [
        _linear(row(m, number), bias) for m, bias in zip((w, r), biases(b, number), strict=True)
    ]


def _width(w: Value, r: Value, b: Value | None, gate_count: int) -> int:
    """That of the state. Weights of other sizes would broadcast, or be sliced past their end."""
    width = int(r.shape[2])
    rows = gate_count * width
    for name, x, rank, wanted in (("W", w, 3, rows), ("R", r, 3, rows), ("B", b, 2, 2 * rows)):
        if x is not None and (x.ndim != rank or x.shape[1] != wanted):
            raise ShapeError(
                f"{name} must have {rank} axes, the second of size {wanted}, "
                f"but is {describe(x.shape)}"
            )
    return width


@operator("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    layer = RecurrentLayer(**attributes)

    def parts() -> Iterator[tuple[Map, Cell]]:
        for number, (activation,) in enumerate(layer.functions("Tanh")):
            project, feed_back = _maps(w, r, b, number)
            yield project, Elman(feed_back, layer.clipped(activation))

    return layer.run(x, lengths, [hidden], _width(w, r, b, 1), parts())


@operator("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    layer, width = RecurrentLayer(**attributes), _width(w, r, b, 3)

    def feed(number: int, start: int, stop: int) -> Map:
        weights, bias = row(r, number), biases(b, number)[1]
        rows = partial(ops.slice_axis, axis=0, start=start * width, stop=stop * width)
        return _linear(rows(weights), bias and rows(bias))

    def parts() -> Iterator[tuple[Map, Cell]]:
        for number, functions in enumerate(layer.functions("Sigmoid", "Tanh")):
            project, feed_back = _maps(w, r, b, number)
            gate, activation = map(layer.clipped, functions)
            if linear_before_reset:
                yield project, Gru(feed_back, None, gate, activation)
            else:
                yield project, Gru(feed(number, 0, 2), feed(number, 2, 3), gate, activation)

    return layer.run(x, lengths, [hidden], width, parts())


@operator("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    cell: Value | None = None,
    peepholes: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    maps = partial(_maps, w, r, b)
    return lstm_of(maps, _width(w, r, b, 4), x, lengths, [hidden, cell], peepholes, **attributes)


def lstm_of(
    maps: Callable[[int], Sequence[Map]],
    width: int,
    x: Value,
    lengths: Value | None,
    initial: Sequence[Value | None],
    peepholes: Value | None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    """`maps` gives, for a direction, the affine maps of the input and of the state."""
    layer = RecurrentLayer(**attributes)

    def parts() -> Iterator[tuple[Map, Cell]]:
        for number, (*inner, last) in enumerate(layer.functions("Sigmoid", "Tanh", "Tanh")):
            (project, feed_back), (gate, activation) = maps(number), map(layer.clipped, inner)
            peep = peepholes and row(peepholes, number)
            yield project, Lstm(feed_back, gate, activation, last, peep, bool(input_forget))

    return layer.run(x, lengths, initial, width, parts())
