"""One pass of a stable radix sort, from scratch memory to scratch memory.

Each row is cut into `PARTS`, and those into tiles. The first kernel counts the digits of each part,
and the second sums the counts. The third sorts each tile in shared memory, so that it stores in
runs. Neighbouring tiles run at once, and so their short runs join in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import UINT32, DType
from pumice.core.features import Features
from pumice.ir.kernel import Op
from pumice.kernels.template import PARTS, PASS, KernelPass, launch, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang.tracing import builder
from pumice.lang.value import IrValue, Position

Slot = TypeVar("Slot", int, IrValue)

VALUES, ORDER = "values", "order"
_DIGITS, _EACH, _THREADS = 256, 16, 128
TILE = _EACH * _THREADS
_OWN = _DIGITS // _THREADS
_PAIRS = 8  # of counters for half a digit. Those of h and h + 8 share a word.


@dataclass(frozen=True)
class Radix:
    rows: Term
    length: Term
    carried: dict[str, DType]
    """The scratch buffers that are put in order."""
    key: Callable[[IrValue], IrValue]
    """Of one of `VALUES`."""

    @property
    def _tiles(self) -> Term:
        return ceil_divide(self.length, TILE)

    @property
    def _tiles_of_a_part(self) -> Term:
        return ceil_divide(self._tiles, PARTS)

    def launches(self, device: Features, passes: int) -> list[KernelPass]:
        kernels = [
            launch("count", _THREADS, self.rows * PARTS, device, self._count),
            launch("offsets", _THREADS, self.rows, device, self._total),
            launch("place", _THREADS, self.rows * self._tiles, device, self._place),
        ]
        return [replace(kernel, times=passes) for kernel in kernels]

    def _digits(self, row: IrValue, tile: Position) -> list[IrValue]:
        """Those of this thread's `_slots`. Past the end they are the greatest."""
        values, length = scratch_in(self.carried[VALUES], VALUES), pl.size(self.length)

        def digit(element: IrValue) -> IrValue:
            key = self.key(values.load(row * length + element, 1, element < length)[0])
            shifted = (key >> pl.index(pl.size(PASS * 8)).cast(key.dtype)).cast(UINT32)
            return pl.select(element < length, shifted % _DIGITS, _DIGITS - 1)

        return [digit(tile * TILE + slot) for slot in _slots()]

    @pl.function
    def _count(self, group: IrValue) -> None:
        """For each tile, how often a digit occurs before it in its part. Then the part's totals."""
        tiles, each = pl.size(self._tiles), pl.size(self._tiles_of_a_part)
        row, first = group // pl.size(PARTS), group % pl.size(PARTS) * each
        within = scratch_out(UINT32, self.rows * self._tiles * _DIGITS, "within")
        counts, one = pl.shared(UINT32, _DIGITS), pl.index(1).instruction
        for digit in _own():
            counts[digit] = 0
        for tile in range(first, pl.select(first + each < tiles, first + each, tiles)):
            digits = self._digits(row, tile)
            within.store(_line(row * tiles + tile), [counts[digit] for digit in _own()])
            pl.barrier()
            for digit in digits:
                operands = (counts.memory, digit.instruction, one)
                builder().emit(Op.ATOMIC, UINT32, *operands, attribute="add")
            pl.barrier()
        totals = scratch_out(UINT32, self.rows * PARTS * _DIGITS, "counts")
        totals.store(_line(group), [counts[digit] for digit in _own()])

    @pl.function
    def _total(self, row: IrValue) -> None:
        """For each part, how often a digit occurs before it. Then where each digit starts."""
        counts, parts = scratch_in(UINT32, "counts"), pl.size(PARTS)
        before = scratch_out(UINT32, self.rows * (PARTS + 1) * _DIGITS, "before")
        totals = [pl.index(0)] * _OWN
        for start in range(pl.index(0), parts, _EACH):
            some = [start + i for i in pl.static(range(_EACH))]
            found = [counts.load(_line(row * parts + x), _OWN, x < parts) for x in some]
            for part, own in zip(some, found, strict=True):
                if part < parts:
                    before.store(_line(row * (parts + 1) + part), totals)
                totals = [a + b for a, b in zip(totals, own, strict=True)]
        before.store(_line(row * (parts + 1) + parts), _exclusive(totals)[0])

    def _targets(self, row: IrValue, tile: IrValue) -> pl.ScratchArray:
        """Where in its row the tile's first element with each digit goes."""
        parts, part = pl.size(PARTS), tile // pl.size(self._tiles_of_a_part)
        lines = [("before", row * (parts + 1) + x) for x in (part, parts)]
        lines.append(("within", row * pl.size(self._tiles) + tile))
        terms = (scratch_in(UINT32, name).load(_line(line), _OWN) for name, line in lines)
        targets = pl.shared(UINT32, _DIGITS)
        for digit, a, b, c in zip(_own(), *terms, strict=True):
            targets[digit] = a + b + c
        return targets

    @pl.function
    def _place(self, group: IrValue) -> None:
        row, tile = group // pl.size(self._tiles), group % pl.size(self._tiles)
        tags, targets = pl.shared(UINT32, _padded(TILE)), self._targets(row, tile)
        counters = pl.shared(UINT32, _padded(_PAIRS * _THREADS))
        for slot, digit in zip(_slots(), self._digits(row, tile), strict=True):
            tags[_padded(slot)] = digit * TILE + slot
        for half in range(pl.index(0), 2):
            pl.barrier()
            _sort_tags(tags, counters, half * 4 + (TILE.bit_length() - 1))
        pl.barrier()
        found = [(slot, tags[_padded(slot)]) for slot in _slots()]
        for slot, tag in found:  # each run of one digit moves its target back by its first slot
            if slot == 0 or tags[_padded(slot - 1)] // TILE != tag // TILE:
                targets[tag // TILE] -= slot
        pl.barrier()
        moves = [(tile * TILE + tag % TILE, targets[tag // TILE] + slot) for slot, tag in found]
        self._move(row * pl.size(self.length), moves, pl.size(self.length))

    @pl.function
    def _move(self, base: IrValue, moves: list[tuple[IrValue, IrValue]], stop: Position) -> None:
        for name, dtype in self.carried.items():
            old, new = scratch_in(dtype, name), scratch_out(dtype, self.rows * self.length, name)
            items = [old.load(base + source, 1, source < stop) for source, _ in moves]
            for (source, target), item in zip(moves, items, strict=True):
                if source < stop:
                    new.store(base + target, item)


def _slots() -> list[IrValue]:
    return [pl.thread_index() + i for i in range(0, TILE, _THREADS)]


def _own() -> list[IrValue]:
    """The digits that this thread keeps count of."""
    return [pl.thread_index() * _OWN + i for i in range(_OWN)]


def _line(number: Position) -> IrValue:
    """Where this thread's counts lie, in vectors, in a line that has one for each digit."""
    return number * _THREADS + pl.thread_index()


def _padded(slot: Slot) -> Slot:
    """Threads that each take a run of slots then meet no bank conflicts."""
    return slot + slot // 32


def _exclusive(counts: list[IrValue]) -> tuple[list[IrValue], IrValue]:
    """The sum of all that come before each, in this and earlier threads, and the sum of all."""
    *inner, own = accumulate(counts)
    (before,), (total,) = pl.scan_lanes(
        [own], lambda a, b: [a[0] + b[0]], [pl.index(0)], _THREADS, 1
    )
    return [before, *(before + x for x in inner)], total


def _sort_tags(tags: pl.ScratchArray, counters: pl.ScratchArray, shift: Position) -> None:
    """Stably, by four bits. Each thread counts those of its own run, in counters of its own."""
    thread, ranked = pl.thread_index(), []
    for pair in range(_PAIRS):
        counters[_padded(pair * _THREADS + thread)] = 0
    for tag in [tags[_padded(thread * _EACH + i)] for i in range(_EACH)]:
        counter, bit = _padded((tag >> shift) % _PAIRS * _THREADS + thread), (tag >> shift & 8) * 2
        count = counters[counter]
        counters[counter] = count + (pl.index(1) << bit)
        ranked.append((tag, counter, bit, count))
    pl.barrier()
    run = [_padded(thread * _PAIRS + i) for i in range(_PAIRS)]
    starts, total = _exclusive([counters[x] for x in run])
    for counter, start in zip(run, starts, strict=True):
        counters[counter] = start + (total << 16)
    pl.barrier()
    for tag, counter, bit, count in ranked:
        tags[_padded((counters[counter] + count >> bit) % 2**16)] = tag
