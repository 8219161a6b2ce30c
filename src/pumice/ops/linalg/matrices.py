"""What the factorisations share: steps on real or complex [batch, rows, columns].

A loop's states keep their shapes, so every step covers a whole matrix, and `choose` keeps what is
finished. Multiplying by a mask would not do: it would spread NaN. A matrix of more than `WIDTH`
steps is padded to whole panels. Then a step covers one panel, and a matmul updates the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from pumice.core import sizes
from pumice.core.sizes import Shape, Size
from pumice.graph.loops import repeat
from pumice.graph.value import Operand, Value, broadcast_to, reshape
from pumice.ops.arithmetic import equal, where
from pumice.ops.complex import elementary
from pumice.ops.complex.tensor import AnyValue, Complex, as_dtype, by_parts
from pumice.ops.indexing import arange, gather, positions
from pumice.ops.linalg.matmul import matmul as real_matmul
from pumice.ops.linalg.matmul import transpose
from pumice.ops.reduction import reduce
from pumice.ops.shaping import concat, pad, slice_axis

WIDTH = 32
ROWS, COLUMNS = 1, 2

Matrices: TypeAlias = Any
"""A `Value` or a `Complex`, and of one kind throughout a call, which a union cannot say."""


def stacked(x: Matrices) -> Matrices:
    """With one batch axis."""
    return reshaped(x, (sizes.product(x.shape[:-2]), *x.shape[-2:]))


def reshaped(x: Matrices, shape: Shape) -> Matrices:
    return by_parts(lambda part: reshape(part, shape), x)


def resized(x: Matrices, rows: Size, columns: Size) -> Matrices:
    """Cropped, or padded with zeros."""
    widths = [(0, 0), (0, rows - x.shape[ROWS]), (0, columns - x.shape[COLUMNS])]
    return by_parts(lambda part: pad(part, widths), x)


def split(x: Matrices, axis: int, size: Size) -> tuple[Matrices, Matrices]:
    """The first `size` rows or columns, and the others."""
    first = by_parts(lambda part: slice_axis(part, axis, 0, size), x)
    return first, by_parts(lambda part: slice_axis(part, axis, size, part.shape[axis]), x)


def joined(first: Matrices, second: Matrices, axis: int) -> Matrices:
    return by_parts(lambda *parts: concat(parts, axis), first, second)


def grid(x: AnyValue) -> tuple[Value, Value]:
    """The number of each row, and of each column."""
    return positions(x.shape[ROWS], ROWS, 3), positions(x.shape[COLUMNS], COLUMNS, 3)


def pick(x: Matrices, axis: int, index: Value) -> Matrices:
    """The rows or columns that a vector names, or the one that a number does."""
    index = index if index.ndim else reshape(index, (1,))
    return by_parts(lambda part: gather(part, [index], axis), x)


def diagonal(x: Matrices) -> Matrices:
    """As a column."""
    places = positions(min(x.shape[ROWS:]), 0, 2)
    return by_parts(lambda part: gather(part, [places, places], ROWS), x)


def identity(like: Matrices, width: Size) -> Matrices:
    ones = equal(grid(like)[0], positions(width, COLUMNS, 3))
    return as_dtype(broadcast_to(ones, (*like.shape[:COLUMNS], width)), like.dtype)


def upper(x: Matrices) -> Matrices:
    rows, columns = grid(x)
    return choose(rows <= columns, x, 0)


def lower(x: Matrices, *, on_diagonal: float) -> Matrices:
    """The lower triangle, with its diagonal multiplied by `on_diagonal`."""
    rows, columns = grid(x)
    own = choose(equal(rows, columns), x * on_diagonal, 0) if on_diagonal else 0
    return choose(rows > columns, x, own)


def summed(x: Matrices, axes: Sequence[int]) -> Matrices:
    return by_parts(lambda part: reduce("add", part, axes), x)


def real_part(x: AnyValue) -> Value:
    return x.real if isinstance(x, Complex) else x


def conjugate(x: Matrices) -> Matrices:
    return x.conj() if isinstance(x, Complex) else x


def adjoint(x: Matrices) -> Matrices:
    return conjugate(by_parts(transpose, x))


def is_zero(x: AnyValue) -> Value:
    return equal(x.real, 0) & equal(x.imag, 0) if isinstance(x, Complex) else equal(x, 0)


def choose(test: Value, yes: Complex | Operand, no: Complex | Operand) -> Matrices:
    """`where`, for operands of which any may be complex."""
    if not isinstance(yes, Complex) and not isinstance(no, Complex):
        return where(test, yes, no)
    (a, b), (c, d) = (x.parts if isinstance(x, Complex) else (x, 0) for x in (yes, no))
    return Complex(where(test, a, c), where(test, b, d))


def quotient(a: Matrices, b: Matrices) -> Matrices:
    if isinstance(b, Complex):
        return elementary.divide(a, b)
    return by_parts(lambda part: part / b, a)


def matmul(a: Matrices, b: Matrices) -> Matrices:
    if not isinstance(a, Complex):
        return real_matmul(a, b)
    left, right = (by_parts(lambda part: part, z) for z in (a, b))  # each part at its full shape
    (p, q), (r, s) = left.parts, right.parts
    return Complex(real_matmul(p, r) - real_matmul(q, s), real_matmul(p, s) + real_matmul(q, r))


def iterate(
    count: Size, states: Sequence[Matrices], step: Callable[..., Sequence[Matrices]]
) -> list[Matrices]:
    """`repeat` for complex tensors too, with `step(number, *states)`.

    What that returns beyond the next states is stacked, and follows the last states.
    """
    are_complex: list[bool] = []

    def flat_step(number: Value, parts: list[Value]) -> tuple[list[Value], list[Value]]:
        results = step(number, *_tensors(parts, [isinstance(x, Complex) for x in states]))
        are_complex[:] = [isinstance(x, Complex) for x in results]
        return _parts(results[: len(states)]), _parts(results[len(states) :])

    finals, stacks = repeat(count, _parts(states), flat_step)
    return list(_tensors([*finals, *stacks], are_complex))


def _parts(tensors: Sequence[AnyValue]) -> list[Value]:
    return [
        broadcast_to(part, x.shape)
        for x in tensors
        for part in (x.parts if isinstance(x, Complex) else [x])
    ]


def _tensors(parts: Sequence[Value], are_complex: Sequence[bool]) -> Iterator[AnyValue]:
    remaining = iter(parts)
    for is_complex in are_complex:
        yield Complex(next(remaining), next(remaining)) if is_complex else next(remaining)


def panels(steps: Size) -> tuple[Size, Size]:
    """How many panels hold `steps`, and the steps to spare."""
    count = sizes.ceil_divide(steps, WIDTH)
    return count, count * WIDTH - steps


@dataclass(frozen=True)
class Panel:
    """`WIDTH` neighbouring rows or columns."""

    number: Value

    @property
    def start(self) -> Value:
        return self.number * WIDTH

    def of(self, x: Matrices, axis: int) -> Matrices:
        return pick(x, axis, self.start + arange(WIDTH))

    def between(self, before: Matrices, own: Matrices, after: Matrices, axis: int) -> Matrices:
        """`own` in the panel's place. The other two have the shape of the result."""
        length = before.shape[axis]
        places, spread = positions(length, axis, 3), pick(own, axis, arange(length) & WIDTH - 1)
        return choose(
            places < self.start, before, choose(places < self.start + WIDTH, spread, after)
        )
