"""One pass of a stable radix sort, from scratch memory to scratch memory.

Each row is cut into `PARTS`, and a workgroup takes one. The first kernel counts each part's digits,
and the second sums the counts. The third sorts tiles in shared memory, so that it stores in runs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeVar

from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import UINT32, DType
from pumice.core.features import Features
from pumice.ir.kernel import Op
from pumice.kernels.template import PARTS, PASS, Launch, launch, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang.tracing import builder
from pumice.lang.value import Position, Value

Slot = TypeVar("Slot", int, Value)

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
    key: Callable[[Value], Value]
    """Of one of `VALUES`."""

    def launches(self, device: Features, passes: int) -> list[Launch]:
        kernels = [
            launch("count", _THREADS, self.rows * PARTS, device, self._count),
            launch("offsets", _THREADS, self.rows * _OWN, device, self._total),
            launch("place", _THREADS, self.rows * PARTS, device, self._place),
        ]
        return [replace(kernel, times=passes) for kernel in kernels]

    def _part(self, group: Value) -> tuple[Value, Value, Value]:
        """Its row, its first element and the one after its last. The last parts may be empty."""
        each, length = pl.size(ceil_divide(self.length, TILE * PARTS) * TILE), pl.size(self.length)
        first = group % pl.size(PARTS) * each
        return (
            group // pl.size(PARTS),
            first,
            pl.select(first + each < length, first + each, length),
        )

    def _digit(self, row: Value, element: Value, stop: Value) -> Value:
        """Past the end it is the greatest."""
        values, inside = scratch_in(self.carried[VALUES], VALUES), element < stop
        key = self.key(values.load(row * pl.size(self.length) + element, 1, inside)[0])
        digit = (key >> pl.index(pl.size(PASS * 8)).cast(key.dtype)).cast(UINT32)
        return pl.select(inside, digit % _DIGITS, _DIGITS - 1)

    @pl.function
    def _count(self, group: Value) -> None:
        (row, first, stop), thread = self._part(group), pl.thread_index()
        counts, own = (
            pl.shared(UINT32, _DIGITS),
            [thread + i * _THREADS for i in pl.static(range(_OWN))],
        )
        for digit in own:
            counts[digit] = 0
        pl.barrier()
        for start in range(first, stop, TILE):
            elements = [start + thread + i * _THREADS for i in pl.static(range(_EACH))]
            for element, digit in [(x, self._digit(row, x, stop)) for x in elements]:
                operands = (
                    counts.memory,
                    digit.instruction,
                    (element < stop).cast(UINT32).instruction,
                )
                builder().emit(Op.ATOMIC, UINT32, *operands, attribute="add")
        pl.barrier()
        stored = scratch_out(UINT32, self.rows * PARTS * _DIGITS, "counts")
        for digit in own:
            stored.store(group * _DIGITS + digit, [counts[digit]])

    @pl.function
    def _total(self, group: Value) -> None:
        """For each part, how often a digit occurs before it. One more has the row's totals."""
        row, digit = group // _OWN, group % _OWN * _THREADS + pl.thread_index()
        counts, parts, total = scratch_in(UINT32, "counts"), pl.size(PARTS), pl.index(0)
        before = scratch_out(UINT32, self.rows * (PARTS + 1) * _DIGITS, "before")
        for start in range(pl.index(0), parts + 1, _EACH):
            some = [start + i for i in pl.static(range(_EACH))]
            found = [counts.load((row * parts + x) * _DIGITS + digit, 1, x < parts) for x in some]
            for part, (count,) in zip(some, found, strict=True):
                if part <= parts:
                    before.store((row * (parts + 1) + part) * _DIGITS + digit, [total])
                total += count

    def _targets(self, group: Value) -> pl.Array:
        """Where in its row the part's first element with each digit goes."""
        row, before = group // pl.size(PARTS), scratch_in(UINT32, "before")
        lines = (group + row, (row + 1) * pl.size(PARTS) + row)
        own, totals = (before.load(x * _THREADS + pl.thread_index(), _OWN) for x in lines)
        targets, (starts, _) = pl.shared(UINT32, _DIGITS), _exclusive(totals)
        for i in range(_OWN):
            targets[pl.thread_index() * _OWN + i] = starts[i] + own[i]
        return targets

    @pl.function
    def _place(self, group: Value) -> None:
        (row, first, stop), targets = self._part(group), self._targets(group)
        tags, counters = (
            pl.shared(UINT32, _padded(TILE)),
            pl.shared(UINT32, _padded(_PAIRS * _THREADS)),
        )
        slots = [pl.thread_index() + i * _THREADS for i in pl.static(range(_EACH))]
        for start in range(first, stop, TILE):
            for slot, digit in [(x, self._digit(row, start + x, stop)) for x in slots]:
                tags[_padded(slot)] = digit * TILE + slot
            for half in range(pl.index(0), 2):
                pl.barrier()
                _sort_tags(tags, counters, half * 4 + (TILE.bit_length() - 1))
            pl.barrier()
            # Each run of one digit moves its target back by its first slot, and then on by its end.
            found = [(slot, tags[_padded(slot)]) for slot in slots]
            for slot, tag in found:
                if slot == 0 or tags[_padded(slot - 1)] // TILE != tag // TILE:
                    targets[tag // TILE] -= slot
            pl.barrier()
            moves = [(start + tag % TILE, targets[tag // TILE] + slot) for slot, tag in found]
            self._move(row * pl.size(self.length), moves, stop)
            pl.barrier()
            for slot, tag in found:
                if slot == TILE - 1 or tags[_padded(slot + 1)] // TILE != tag // TILE:
                    targets[tag // TILE] += slot + 1
            pl.barrier()

    @pl.function
    def _move(self, base: Value, moves: list[tuple[Value, Value]], stop: Value) -> None:
        for name, dtype in self.carried.items():
            old, new = scratch_in(dtype, name), scratch_out(dtype, self.rows * self.length, name)
            items = [old.load(base + source, 1, source < stop) for source, _ in moves]
            for (source, target), item in zip(moves, items, strict=True):
                if source < stop:
                    new.store(base + target, item)


def _padded(slot: Slot) -> Slot:
    """Threads that each take a run of slots then meet no bank conflicts."""
    return slot + slot // 32


def _exclusive(counts: list[Value]) -> tuple[list[Value], Value]:
    """The sum of all that come before each, in this and earlier threads, and the sum of all."""
    *inner, own = accumulate(counts)
    (before,), (total,) = pl.scan_lanes(
        [own], lambda a, b: [a[0] + b[0]], [pl.index(0)], _THREADS, 1
    )
    return [before, *(before + x for x in inner)], total


def _sort_tags(tags: pl.Array, counters: pl.Array, shift: Position) -> None:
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
