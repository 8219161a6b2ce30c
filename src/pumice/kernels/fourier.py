"""The fft template: Stockham's passes, each with a butterfly of up to 16 points in registers.

The domain is (row, element, real or imaginary part).
"""

import cmath
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import prod
from typing import NamedTuple

from pumice import lang as pl
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import Launch, Option, launch, scratch_in, scratch_out
from pumice.lang.value import Number, Position, Value

_THREADS = 64
_MOST_POINTS = 16


def radices(length: int) -> list[int] | None:
    """The points of each pass, or None if a prime factor is too large for one."""
    found = []
    while length > 1:
        found.append(max(r for r in range(1, _MOST_POINTS + 1) if length % r == 0))
        if found[-1] == 1:
            return None
        length //= found[-1]
    return found


class _Complex(NamedTuple):
    real: Value
    imaginary: Value

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imaginary + other.imaginary)

    def times(self, real: Number, imaginary: Number) -> "_Complex":
        a, b = self
        return _Complex(pl.fma(a, real, -(b * imaginary)), pl.fma(a, imaginary, b * real))

    def turned(self, steps: int, of: int) -> "_Complex":
        """Clockwise, by `steps / of` of a circle. Quarter turns take no arithmetic."""
        quarters, rest = divmod(4 * steps, of)
        if rest:
            root = cmath.rect(1, -cmath.tau * steps / of)
            return self.times(root.real, root.imag)
        a, b = self
        return _Complex(*((a, b), (b, -a), (-a, -b), (-b, a))[quarters % 4])


def _transform(points: Sequence[_Complex]) -> list[_Complex]:
    count = len(points)
    if count == 1:
        return list(points)
    radix = next(r for r in range(2, count + 1) if count % r == 0)
    parts = [_transform(points[first::radix]) for first in range(radix)]
    return [
        reduce(_Complex.plus, (x[k % len(x)].turned(i * k, count) for i, x in enumerate(parts)))
        for k in range(count)
    ]


@dataclass(frozen=True)
class Fourier:
    formula: Formula
    value: int
    roots: int
    """The slot of the table of the `length` roots of unity, clockwise."""
    length: int
    writes: tuple[Write, ...]
    name: str = "fft"

    @property
    def _dtype(self) -> DType:
        return self.formula.dtypes[self.roots]

    def variants(self, device: Features) -> Sequence[Hashable]:
        return [""]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        return [Option("")]

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        passes, launches = radices(self.length) or [], []
        for number, radix in enumerate(passes):
            groups = ceil_divide(self._butterflies(radix), _THREADS)
            body = partial(self._pass, radix, prod(passes[:number]))
            launches.append(launch(self.name, _THREADS, groups, device, body))
        return launches

    def _butterflies(self, radix: int) -> Term:
        return self.formula.extents[0] * (self.length // radix)

    @pl.function
    def _pass(self, radix: int, done: int, group: Value) -> None:
        """Join `radix` transforms of `done` points each."""
        index, stride = group * _THREADS + pl.thread_index(), self.length // radix
        if index < pl.size(self._butterflies(radix)):
            row, j = index // stride, index % stride
            points = [self._load(row, j + q * stride, is_first=done == 1) for q in range(radix)]
            for q in pl.static(range(1, radix) if done > 1 else ()):
                root = j % done * (q * stride // done)
                points[q] = points[q].times(*pl.tensor(self.roots, self._dtype).load(root, 2))
            start, is_last = j // done * (done * radix) + j % done, done * radix == self.length
            for q, point in enumerate(_transform(points)):
                self._store(row, start + q * done, point, is_last=is_last)

    def _lanes(self, row: Position, element: Position, *results: _Complex) -> Lanes:
        return Lanes(self.formula, Span((row, element, 0), 2, 2, (False,) * 3), results)

    def _load(self, row: Position, element: Position, *, is_first: bool) -> _Complex:
        if is_first:
            return _Complex(*self._lanes(row, element).values(self.value))
        return _Complex(*scratch_in(self._dtype).load(row * self.length + element, 2))

    def _store(self, row: Position, element: Position, point: _Complex, *, is_last: bool) -> None:
        if is_last:
            self._lanes(row, element, point).write(self.writes)
        else:
            count = self.formula.extents[0] * self.length * 2
            scratch_out(self._dtype, count).store(row * self.length + element, point)
