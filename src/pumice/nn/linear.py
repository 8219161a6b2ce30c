"""`Linear`, `Embedding` and `Dropout`."""

from typing import Any

import numpy as np

from pumice import array as xp
from pumice import ops
from pumice.array.core.arguments import require_kind
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record
from pumice.array.functions.elementwise import choose_between
from pumice.core.dtypes import FLOAT32
from pumice.graph.value import Value
from pumice.nn import checks
from pumice.nn.checks import fixed
from pumice.nn.init import Initializer, around_zero, generator, normal, parameter
from pumice.nn.modules import Module
from pumice.ops.nn.attention import look_up


def affine(x: Value, weight: Value, bias: Value | None) -> Value:
    product = ops.matmul(x, ops.transpose(fixed(weight)))
    return product if bias is None else product + fixed(bias)


class Linear(Module):
    """`x @ weight.T + bias`, over the last axis."""

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = True, init: Initializer | None = None
    ) -> None:
        inputs, outputs = (
            checks.count(self, "inputs", inputs),
            checks.count(self, "outputs", outputs),
        )
        self.weight = parameter(init or around_zero(inputs), outputs, inputs)
        self.bias = parameter(around_zero(inputs), outputs) if bias else None

    def forward(self, x: Any) -> Array:
        x = checks.floats(self, x, self.weight)
        checks.require_shape(self, x, "...", self.weight.shape[1])
        return record(affine, x, self.weight, self.bias, name="Linear")


def _embedding(table: Value, rows: Value) -> Value:
    return look_up(fixed(table), rows)


class Embedding(Module):
    """A row of `weight` for each integer from 0 to `count - 1`."""

    def __init__(self, count: int, width: int, *, init: Initializer | None = None) -> None:
        shape = checks.count(self, "count", count), checks.count(self, "width", width)
        self.weight = parameter(init or normal(), *shape)

    def forward(self, indices: Any) -> Array:
        require_kind("Embedding", (rows := xp.asarray(indices)).dtype, "iu")
        rows = rows if rows.itemsize >= 4 else xp.astype(rows, xp.int32)
        return record(_embedding, self.weight, rows, name="Embedding")


class Dropout(Module):
    """In training, it zeroes each element with `probability`, and scales the rest to make up."""

    def __init__(self, probability: float = 0.5) -> None:
        self.probability = checks.real(self, "probability", probability, 0, 1)
        self.generator = generator()

    def _draw_apart(self, seeds: dict[int, object]) -> None:
        counter = self.generator._counter
        while seeds.setdefault(counter.state[0], counter) is not counter:
            mixed = np.random.SeedSequence([counter.state[0], len(seeds)])
            counter.restore(int(mixed.generate_state(1, np.uint64)[0]) >> 1, counter.state[1])

    def forward(self, x: Any) -> Array:
        given = checks.floats(self, x)
        if not self.training or not self.probability:
            return given
        is_kept = self.generator.random(given.shape, FLOAT32) >= self.probability
        return choose_between(is_kept, given * (1 / (1 - self.probability)), 0)
