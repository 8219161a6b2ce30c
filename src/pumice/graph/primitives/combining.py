"""The primitives that combine many elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from pumice.core import dtypes
from pumice.core.dtypes import INT32, DType, NDArray
from pumice.graph.functions import REDUCTIONS, accumulator
from pumice.graph.primitives.base import (
    Inferred,
    Primitive,
    Resolve,
    Typed,
    replaced,
    require_countable,
)
from pumice.graph.primitives.elementwise import Elementwise
from pumice.graph.primitives.views import (
    Window,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Reduce(Primitive):
    """Folds `axes`, in ascending order, to size 1 with one of `REDUCTIONS`."""

    function: str
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        _, dtype = Elementwise(self.function).infer(inputs)
        return replaced(inputs[0].shape, dict.fromkeys(self.axes, 1)), dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        (x,) = inputs
        total = REDUCTIONS[self.function].reduce(
            x, self.axes, accumulator(self.function, x), keepdims=True
        )
        return total.astype(x.dtype, copy=False)

    @property
    def name(self) -> str:
        return {"add": "sum", "multiply": "product"}.get(self.function, f"reduce {self.function}")


@dataclass(frozen=True)
class Deviations(Reduce):
    """The sum of the squared distances from the mean. Its function is "add"."""

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        (x,) = inputs
        count = math.prod(x.shape[axis] for axis in self.axes)
        return (x.var(self.axes, dtypes.FLOAT64, keepdims=True) * count).astype(x.dtype)

    @property
    def name(self) -> str:
        return "deviations"


@dataclass(frozen=True)
class Scan(Primitive):
    """The running total along `axis`, by one of `REDUCTIONS`.

    A second input, of bools, marks the elements at which the total starts again.
    """

    function: str
    axis: int

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return Elementwise(self.function).infer(inputs[:1])

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, *marks = inputs
        combine, wide = REDUCTIONS[self.function], accumulator(self.function, x)
        if not marks:
            return combine.accumulate(x, self.axis, wide).astype(x.dtype, copy=False)
        totals, started = (a.swapaxes(0, self.axis) for a in (x.astype(wide), marks[0].copy()))
        for step in (1 << bit for bit in range((len(totals) - 1).bit_length())):
            joined = combine(totals[:-step], totals[step:])
            totals[step:] = np.where(started[step:], totals[step:], joined)
            started[step:] |= started[:-step]
        return totals.swapaxes(0, self.axis).astype(x.dtype)


@dataclass(frozen=True)
class Sort(Primitive):
    """The positions that sort `axis`. Equal elements keep their order, and NaN is the greatest."""

    axis: int
    descending: bool
    gives_values: bool = False
    """The elements at those positions, in their place."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        require_countable(inputs[0].shape[self.axis])
        shape, dtype = Elementwise("maximum").infer(inputs)
        return shape, dtype if self.gives_values else INT32

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        order = self._order(*inputs)
        return np.take_along_axis(inputs[0], order, self.axis) if self.gives_values else order

    def _order(self, x: NDArray) -> Any:
        if not self.descending:
            return np.argsort(x, self.axis, kind="stable").astype(INT32)
        backwards = np.argsort(np.flip(x, self.axis), self.axis, kind="stable")
        return (x.shape[self.axis] - 1 - np.flip(backwards, self.axis)).astype(INT32)


@dataclass(frozen=True)
class Fourier(Primitive):
    """The discrete Fourier transform of [..., n, real and imaginary part]. `n` is fixed."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return Elementwise("sin").infer(inputs)

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        pairs = np.ascontiguousarray(inputs[0], dtypes.FLOAT64).view(np.complex128)
        spectrum = np.ascontiguousarray(np.fft.fft(pairs, axis=-2))
        return spectrum.view(dtypes.FLOAT64).astype(inputs[0].dtype, copy=False)


def _for_blas(left: NDArray, right: NDArray, *, depth: int) -> tuple[NDArray, NDArray]:
    """Integers as floats where every sum is still exact: NumPy's own loop is very slow."""
    if left.dtype.kind != "f":
        bound = depth * math.prod(max(-int(x.min()), int(x.max())) for x in (left, right))
        if bound < 2**53:
            dtype = dtypes.FLOAT32 if bound < 2**24 else dtypes.FLOAT64
            return left.astype(dtype), right.astype(dtype)
    return left, right


def _wrapped(total: NDArray, dtype: DType) -> NDArray:
    return total if total.dtype == dtype else total.astype(dtypes.INT64).astype(dtype)


@dataclass(frozen=True)
class Matmul(Primitive):
    """[..., m, k] by [..., k, n], with the same leading axes."""

    widens: bool = False
    """Whether its operands are int8 and its sums int32."""

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        left, right = inputs
        _, dtype = Elementwise("multiply").infer(inputs)
        return (*left.shape[:-1], right.shape[-1]), INT32 if self.widens else dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        left, right = _for_blas(*inputs, depth=inputs[0].shape[-1])
        return _wrapped(left @ right, INT32 if self.widens else inputs[0].dtype)


Zeros: TypeAlias = Literal["", "masked", "undefined"]


@dataclass(frozen=True)
class Steps:
    """Elementwise work. Operands are counted over the products, the terms, and then the steps."""

    steps: tuple[tuple[Primitive, tuple[int, ...]], ...]
    result: int


@dataclass(frozen=True)
class Attention(Primitive):
    """`softmax(score(queries @ keys)) @ values`.

    Its inputs are the queries and the keys of each product, the values, and then terms, which have
    the shape of the scores.
    """

    score: Steps
    plain: Steps | None
    """The same where no mask has an effect. It takes only terms that are one number."""
    products: int
    zeros: Zeros | None
    """The rows whose weights are 0: those with no score above -inf, or all that would be NaN.

    With None there is no softmax, and the scores are the weights.
    """
    dtype: DType
    """That of the weights, and of the result."""
    has_ranges: bool
    """Whether three columns follow the terms.

    A row has weights from the first to before the last. Up to the second, its scores are `plain`.
    """
    joins_heads: bool
    """Whether the result has its rows before its last leading axis."""

    def split(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """What is multiplied, the terms, and the ranges."""
        start, stop = 2 * self.products + 1, len(inputs) - 3 * self.has_ranges
        return inputs[:start], inputs[start:stop], inputs[stop:]

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        *batch, heads, rows, _ = inputs[0].shape
        middle = (rows, heads) if self.joins_heads else (heads, rows)
        return (*batch, *middle, inputs[2 * self.products].shape[-1]), self.dtype

    def scores(self, inputs: Sequence[NDArray], resolve: Resolve) -> NDArray:
        (*factors, _), terms, _ = self.split(inputs)
        known = [*map(np.matmul, factors[::2], factors[1::2]), *terms]
        for primitive, operands in self.score.steps:
            known.append(primitive.evaluate([known[i] for i in operands], resolve))
        return known[self.score.result]

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        weights = self.scores(inputs, resolve)
        if self.zeros is not None:
            weights = np.exp(weights - (top := weights.max(-1, keepdims=True)))
            weights /= weights.sum(-1, keepdims=True)
        if self.zeros:
            weights = np.where(
                top == -np.inf if self.zeros == "masked" else np.isnan(weights), 0, weights
            )
        result = weights @ inputs[2 * self.products]
        return result.swapaxes(-2, -3) if self.joins_heads else result


@dataclass(frozen=True)
class RowStatistics(Primitive):
    """Two numbers for each row of `attention`, whose weights are `exp(score - first) * second`.

    They are a log-sum-exp in two parts, which a huge bias cannot blur. A kernel may give any such
    pair. Its inputs are those of the attention, and then that itself.
    """

    attention: Attention

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        return (*inputs[0].shape[:-1], 2), dtypes.FLOAT32

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        top = (scores := self.attention.scores(inputs[:-1], resolve)).max(-1)
        return np.stack([top, 1 / np.exp(scores - top[..., None]).sum(-1)], -1)


@dataclass(frozen=True)
class Convolution(Primitive):
    """[batch, *space, channels], already padded, with [*window, channels of a group, features]."""

    window: Window
    groups: int
    widens: bool = False
    """As for a matmul."""

    @property
    def name(self) -> str:
        return "conv"

    def infer(self, inputs: Sequence[Typed]) -> Inferred:
        x, weights = inputs
        _, dtype = Elementwise("multiply").infer(inputs)
        shape = (x.shape[0], *self.window.counts(x.shape).values(), weights.shape[-1])
        return shape, INT32 if self.widens else dtype

    def evaluate(self, inputs: Sequence[NDArray], resolve: Resolve) -> Any:
        x, weights = _for_blas(*inputs, depth=inputs[1][..., 0].size)
        windows = self.window.evaluate([x], resolve)
        *_, depth, features = weights.shape
        total = np.zeros((*windows.shape[: x.ndim - 1], features), x.dtype)
        for tap in itertools.product(*map(range, self.window.extents)):
            left, right = windows[(..., *tap)], weights[tap]
            if self.groups == features and depth == 1:
                total += left * right[0]
                continue
            left = left.reshape(-1, self.groups, depth).swapaxes(0, 1)
            right = np.ascontiguousarray(right.reshape(depth, self.groups, -1).swapaxes(0, 1))
            total += (left @ right).swapaxes(0, 1).reshape(total.shape)
        return _wrapped(total, INT32 if self.widens else inputs[0].dtype)
