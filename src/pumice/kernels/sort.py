"""The sort template: the positions that put each row in order. The domain is (row, element).

A workgroup sorts runs in shared memory, by a bitonic network. Longer rows then merge their runs
pair by pair: each thread searches for where its few results begin, and merges from there.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pumice.core import algebra, dtypes
from pumice.core.algebra import Term, ceil_divide
from pumice.core.dtypes import INT32, UINT32, UINT64, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.rows import ELEMENT, ROW
from pumice.kernels.template import PARTS, PASS, Launch, Option, launch, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang import maths
from pumice.lang.value import Position, Value

_THREADS = 128
_BLOCK = 1024
_SHORT = 32
_EACH = 8  # the results of one thread in a merge


@dataclass(frozen=True)
class Runs:
    length: int
    merged: bool = False

    def __str__(self) -> str:
        return f"runs of {self.length}" + ", merged" * self.merged


@dataclass(frozen=True)
class Sort:
    formula: Formula
    value: int
    dtype: DType
    descending: bool
    writes: tuple[Write, ...]
    name: str = "sort"

    def _runs(self, length: int) -> Runs:
        if length > _BLOCK:
            return Runs(_BLOCK, merged=True)
        if isinstance(self.formula.extents[ELEMENT], int):
            return Runs(max(2, 1 << (length - 1).bit_length()))
        return Runs(_SHORT if length <= _SHORT else _BLOCK)

    def variants(self, device: Features) -> Sequence[Hashable]:
        length = self.formula.extents[ELEMENT]
        samples = [length] if isinstance(length, int) else [_SHORT, _BLOCK, 2 * _BLOCK]
        return [self._runs(sample) for sample in samples]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        length = algebra.evaluate(self.formula.extents[ELEMENT], sizes)
        return [Option(self._runs(length), max(1, ((length - 1) // _BLOCK).bit_length()))]

    def build(self, device: Features, variant: Hashable) -> Sequence[Launch]:
        assert isinstance(variant, Runs)
        rows, length = self.formula.extents
        groups = ceil_divide(rows * self._per_row(variant), _BLOCK // variant.length)
        first = launch(self.name, _THREADS, groups, device, partial(self._sort, variant))
        if not variant.merged:
            return [first]
        mergers = ceil_divide(rows * ceil_divide(length, _EACH), _THREADS)
        return [
            first,
            replace(launch("merge", _THREADS, mergers, device, self._merge), times=PARTS),
            launch("order", _THREADS, ceil_divide(rows * length, _THREADS), device, self._finish),
        ]

    def _per_row(self, runs: Runs) -> Term:
        return ceil_divide(self.formula.extents[ELEMENT], _BLOCK) if runs.merged else 1

    @property
    def _key_dtype(self) -> DType:
        return UINT64 if self.dtype.itemsize == 8 else UINT32

    def _key(self, x: Value) -> Value:
        """An unsigned number that sorts as `x` does."""
        wide = self._key_dtype
        top = 1 << 8 * wide.itemsize - 1
        if dtypes.is_float(x.dtype):
            bits = x.bitcast(wide)
            key = pl.select(bits > top, ~bits, bits | top)  # -0 joins 0
            key = pl.select(maths.isnan(x), 2 * top - 1, key)
        else:
            key = x.cast(wide) ^ top if x.dtype.kind == "i" else x.cast(wide)
        return ~key if self.descending else key

    def _lanes(self, row: Position, element: Position, *order: Value) -> Lanes:
        span = Span((row, element), ELEMENT, 1, (True, True))
        return Lanes(self.formula, span, [[position.cast(INT32) for position in order]])

    def _put(self, offset: Position, key: Value, position: Value) -> None:
        count = algebra.product(self.formula.extents)
        scratch_out(self._key_dtype, count, "keys").store(offset, [key])
        scratch_out(UINT32, count, "order").store(offset, [position])

    def _locate(self, runs: Runs, group: Value, slot: Position) -> tuple[Value, Value]:
        run = group * (_BLOCK // runs.length) + slot // runs.length
        per_row = pl.size(self._per_row(runs))
        return run // per_row, run % per_row * runs.length + slot % runs.length

    @pl.function
    def _sort(self, runs: Runs, group: Value) -> None:
        rows, length = map(pl.size, self.formula.extents)
        keys, order = pl.shared(self._key_dtype, _BLOCK), pl.shared(UINT32, _BLOCK)
        for slot in range(pl.thread_index(), _BLOCK, _THREADS):
            row, element = self._locate(runs, group, slot)
            (x,) = self._lanes(row, element).values(self.value)
            keys[slot] = pl.select(element < length, self._key(x), ~pl.constant(0, self._key_dtype))
            order[slot] = element
        stages = runs.length.bit_length() - 1
        for stage in range(pl.index(0), stages):
            for step in range(stage + 1):
                pl.barrier()
                half = pl.index(1) << stage - step
                flip = pl.select(step == 0, 2 * half - 1, half)
                for pair in range(pl.thread_index(), _BLOCK // 2, _THREADS):
                    low = 2 * pair - (pair & half - 1)
                    _exchange(keys, order, low, low ^ flip)
        pl.barrier()
        for slot in range(pl.thread_index(), _BLOCK, _THREADS):
            row, element = self._locate(runs, group, slot)
            if not runs.merged:
                self._lanes(row, element, order[slot]).write(self.writes)
            elif row < rows and element < length:
                self._put(row * length + element, keys[slot], order[slot])

    @pl.function
    def _merge(self, group: Value) -> None:
        rows, length = map(pl.size, self.formula.extents)
        keys, order = scratch_in(self._key_dtype, "keys"), scratch_in(UINT32, "order")
        per_row = pl.size(ceil_divide(self.formula.extents[ELEMENT], _EACH))
        thread, run = group * _THREADS + pl.thread_index(), pl.index(_BLOCK) << pl.size(PASS)
        row, first = thread // per_row, thread % per_row * _EACH
        if row < rows:
            # The left run is [start, middle) and the right one [middle, end), within the row.
            start, base = first & ~(2 * run - 1), row * length
            middle = maths.minimum(start + run, pl.index(length))
            end = middle + maths.minimum(run, length - middle)
            total = first + middle  # of the positions that the two runs have come to
            left = pl.select(total - start > end, total - end, start)
            limit = maths.minimum(first, middle)
            for _ in range(pl.size(PASS) + _BLOCK.bit_length()):
                if left < limit:
                    guess = left + (limit - left) // 2
                    taken = keys.load(base + guess)[0] <= keys.load(base + total - guess - 1)[0]
                    left, limit = pl.select(taken, guess + 1, left), pl.select(taken, limit, guess)
            right = total - left
            for target in range(first, maths.minimum(first + _EACH, end)):
                (a,), (b,) = (
                    keys.load(base + left, 1, left < middle),
                    keys.load(base + right, 1, right < end),
                )
                taken = left < middle and (right >= end or a <= b)
                (position,) = order.load(base + pl.select(taken, left, right))
                self._put(base + target, pl.select(taken, a, b), position)
                left, right = pl.select(taken, left + 1, left), pl.select(taken, right, right + 1)

    @pl.function
    def _finish(self, group: Value) -> None:
        offset, length = (
            group * _THREADS + pl.thread_index(),
            pl.size(self.formula.extents[ELEMENT]),
        )
        if offset // length < pl.size(self.formula.extents[ROW]):
            order = scratch_in(UINT32, "order").load(offset)
            self._lanes(offset // length, offset % length, *order).write(self.writes)


@pl.function
def _exchange(keys: pl.Array, order: pl.Array, low: Value, high: Value) -> None:
    a, b, i, j = keys[low], keys[high], order[low], order[high]
    if a > b or (a == b and i > j):
        keys[low], keys[high], order[low], order[high] = b, a, j, i
