"""The fft template: Stockham's passes, each with a butterfly of up to 16 points in registers.

Rows that fit into shared memory take all their passes in one kernel. Longer ones take a kernel for
each. The domain is (row, element, real or imaginary part).
"""

import cmath
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from math import prod
from typing import NamedTuple

from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.ir.types import VectorType
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.template import KernelPass, Option, launch, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang.math import arithmetic
from pumice.lang.memory import pack, unpack
from pumice.lang.value import IrValue, Number

_THREADS = 64
_MOST_POINTS, _EMULATED_POINTS = 16, 4
_USUAL_TEAM, _LARGEST_TEAM, _WARP = 128, 512, 32  # threads
_BANKS = 16  # of shared memory, counted in pairs of float32


def radices(length: int, usual: int = _MOST_POINTS) -> list[int] | None:
    """The points of each pass, or None if a prime factor is too large for one."""
    found = []
    while length > 1:
        if not (factors := [r for r in range(2, _MOST_POINTS + 1) if length % r == 0]):
            return None
        found.append(max((r for r in factors if r <= usual), default=factors[0]))
        length //= found[-1]
    return found


class Complex(NamedTuple):
    real: IrValue
    imaginary: IrValue

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def times(self, real: Number, imaginary: Number) -> "Complex":
        a, b = self
        return Complex(pl.fma(a, real, -(b * imaginary)), pl.fma(a, imaginary, b * real))

    def turned(self, steps: int, of: int) -> "Complex":
        """Clockwise, by `steps / of` of a circle. Quarter turns take no arithmetic."""
        quarters, rest = divmod(4 * steps, of)
        root = cmath.rect(1, -cmath.tau * rest / (4 * of))
        a, b = self.times(root.real, root.imag) if rest else self
        return Complex(*((a, b), (b, -a), (-a, -b), (-b, a))[quarters % 4])


def _transform(points: Sequence[Complex]) -> list[Complex]:
    count = len(points)
    if count == 1:
        return list(points)
    radix = next(r for r in range(2, count + 1) if count % r == 0)
    parts = [_transform(points[first::radix]) for first in range(radix)]
    return [
        reduce(Complex.plus, (x[k % len(x)].turned(i * k, count) for i, x in enumerate(parts)))
        for k in range(count)
    ]


@dataclass(frozen=True)
class Team:
    """A workgroup that keeps some rows in shared memory."""

    rows: int
    threads: int

    def __str__(self) -> str:
        return f"{self.rows} rows in shared memory"


@dataclass(frozen=True)
class FftTemplate:
    formula: Formula
    value: int
    roots: int
    """The slot of the table of the `length` roots of unity, clockwise."""
    length: int
    writes: tuple[Write, ...]
    name: str = "fft"

    @property
    def dtype(self) -> DType:
        return self.formula.dtypes[self.roots]

    def passes(self, usual: int) -> list[tuple[int, int]]:
        """For each, how many transforms it joins, and the points of one of those."""
        found = radices(self.length, usual) or []
        return [(radix, prod(found[:number])) for number, radix in enumerate(found)]

    def _passes(self, device: Features) -> list[tuple[int, int]]:
        return self.passes(_EMULATED_POINTS if self.formula.is_emulated(device) else _MOST_POINTS)

    def _team(self, device: Features) -> Team | None:
        (radix, _), *later = self._passes(device)
        most = min(device.max_threads, _LARGEST_TEAM)
        room = device.shared_bytes // (2 * self.dtype.itemsize * _BANKS) * _BANKS
        rows = min(
            max(1, _USUAL_TEAM * radix // self.length),
            min(room, most * _MOST_POINTS) // self.length,
        )
        if not later or not rows or self.formula.is_emulated(device):
            return None
        if isinstance(count := self.formula.extents[0], int):
            rows = min(rows, count)
        return Team(rows, min(most, _rounded_up(rows * self.length // radix, _WARP)))

    def variants(self, device: Features) -> Sequence[Hashable]:
        return [self._team(device) or ""]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        return [Option(variant) for variant in self.variants(device)]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        if isinstance(variant, Team):
            groups = ceil_divide(self.formula.extents[0], variant.rows)
            return [launch(self.name, variant.threads, groups, device, partial(self._all, variant))]
        launches = []
        for radix, done in self._passes(device):
            groups = ceil_divide(self._butterflies(radix), _THREADS)
            body = partial(self._pass, radix, done)
            launches.append(launch(self.name, _THREADS, groups, device, body))
        return launches

    def _butterflies(self, radix: int) -> Term:
        return self.formula.extents[0] * (self.length // radix)

    def butterfly(
        self, radix: int, done: int, index: IrValue, load: Callable[[IrValue, IrValue], Complex]
    ) -> list[tuple[IrValue, IrValue, Complex]]:
        """Join `radix` transforms of `done` points each. Each result follows its row and place."""
        stride = self.length // radix
        row, j = index // stride, index % stride

        @cache
        def root(q: int) -> Complex:
            if q > 4 and q % 4:  # a product costs less than a scattered load
                return root(q - q % 4).times(*root(q % 4))
            table = pl.tensor(self.roots, self.dtype)
            return Complex(*table.load(j % done * (q * stride // done), 2))

        points = [load(row, j + q * stride) for q in range(radix)]
        points = [x.times(*root(q)) if q and done > 1 else x for q, x in enumerate(points)]
        start = j // done * (done * radix) + j % done
        return [(row, start + q * done, x) for q, x in enumerate(_transform(points))]

    @pl.function
    def _pass(self, radix: int, done: int, group: IrValue) -> None:
        index = group * _THREADS + pl.thread_index()
        store = self._write if done * radix == self.length else self._to_scratch
        if index < pl.size(self._butterflies(radix)):
            load = self._read if done == 1 else self._from_scratch
            for result in self.butterfly(radix, done, index, load):
                store(*result)

    @pl.function
    def _all(self, team: Team, group: IrValue) -> None:
        """A pass loads all its points before it stores any, so that one board serves."""
        points = team.rows * self.length
        memory = pl.shared(VectorType(self.dtype, 2), _rounded_up(points, _BANKS))
        board = _Board(memory, self.length, is_skewed=self._passes(pl.features())[0][0] % 4 == 0)
        first = group * team.rows
        for radix, done in self._passes(pl.features()):
            count, is_last = points // radix, done * radix == self.length
            load = board.load if done > 1 else partial(self._read, first=first)
            store = partial(self._write, first=first) if is_last else board.store
            indices = [pl.thread_index() + start for start in range(0, count, team.threads)]
            is_even = count % team.threads == 0
            clamped = (
                indices
                if is_even
                else [arithmetic.minimum(i, pl.index(count - 1)) for i in indices]
            )
            if done > 1:
                pl.barrier()
            butterflies = [self.butterfly(radix, done, index, load) for index in clamped]
            if done > 1 and not is_last:
                pl.barrier()
            for index, results in zip(indices, butterflies, strict=True):
                if is_even or index < count:
                    for result in results:
                        store(*result)

    def _lanes(
        self, row: IrValue, element: IrValue, first: IrValue | None, *results: Complex
    ) -> Lanes:
        """With `first`, the row counts from there, and may lie past the end."""
        position = (row if first is None else first + row, element, 0)
        return Lanes(self.formula, Span(position, 2, 2, (first is not None, False, False)), results)

    def _read(self, row: IrValue, element: IrValue, first: IrValue | None = None) -> Complex:
        return Complex(*self._lanes(row, element, first).values(self.value))

    def _write(
        self, row: IrValue, element: IrValue, x: Complex, first: IrValue | None = None
    ) -> None:
        self._lanes(row, element, first, x).write(self.writes)

    def _from_scratch(self, row: IrValue, element: IrValue) -> Complex:
        return Complex(*scratch_in(self.dtype).load(row * self.length + element, 2))

    def _to_scratch(self, row: IrValue, element: IrValue, x: Complex) -> None:
        count = self.formula.extents[0] * self.length * 2
        scratch_out(self.dtype, count).store(row * self.length + element, x)


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@dataclass(frozen=True)
class _Board:
    """A team's rows. The first pass stores a radix apart, which unskewed would hit few banks."""

    memory: pl.ScratchArray
    length: int
    is_skewed: bool

    def _slot(self, row: IrValue, element: IrValue) -> IrValue:
        slot = row * self.length + element
        return slot ^ slot // _BANKS % _BANKS if self.is_skewed else slot

    def load(self, row: IrValue, element: IrValue) -> Complex:
        return Complex(*unpack(self.memory[self._slot(row, element)]))

    def store(self, row: IrValue, element: IrValue, x: Complex) -> None:
        self.memory[self._slot(row, element)] = pack(x)
