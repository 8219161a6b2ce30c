"""The sort template: each row in order, or the positions that put it so.

The domain is (row, element). A workgroup sorts short rows in shared memory, by a bitonic network.
Longer ones are sorted by radix.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.core import algebra, dtypes
from pumice.core.algebra import ceil_divide
from pumice.core.dtypes import INT32, UINT32, UINT64, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.formula import Formula, Write
from pumice.kernels.lanes import Lanes, Span
from pumice.kernels.radix import ORDER, TILE, VALUES, Radix
from pumice.kernels.rows import ELEMENT
from pumice.kernels.template import KernelPass, Option, launch, scratch_in, scratch_out
from pumice.lang import bare as pl
from pumice.lang.math import arithmetic
from pumice.lang.value import IrValue, Position

_THREADS = 128
_BLOCK = 1024
_SHORT = 32
_RADIX = "by radix"
_GROUPS = 6  # for each multiprocessor


@dataclass(frozen=True)
class Runs:
    length: int

    def __str__(self) -> str:
        return f"runs of {self.length}"


@dataclass(frozen=True)
class SortTemplate:
    formula: Formula
    value: int
    dtype: DType
    descending: bool
    gives_values: bool
    writes: tuple[Write, ...]
    name: str = "sort"

    def _runs(self, length: int) -> Hashable:
        if length > _BLOCK:
            return _RADIX
        if isinstance(self.formula.extents[ELEMENT], int):
            return Runs(max(2, 1 << (length - 1).bit_length()))
        return Runs(_SHORT if length <= _SHORT else _BLOCK)

    def variants(self, device: Features) -> Sequence[Hashable]:
        length = self.formula.extents[ELEMENT]
        samples = [length] if isinstance(length, int) else [_SHORT, _BLOCK, 2 * _BLOCK]
        return [self._runs(sample) for sample in samples]

    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        rows, length = (algebra.evaluate(extent, sizes) for extent in self.formula.extents)
        parts = min(-(-_GROUPS * device.performance.cores // rows), -(-length // TILE))
        return [Option(self._runs(length), parts)]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        rows, length = self.formula.extents
        if isinstance(variant, Runs):
            groups = ceil_divide(rows, _BLOCK // variant.length)
            return [launch(self.name, _THREADS, groups, device, partial(self._sort, variant))]
        carried = {VALUES: self.dtype} | ({} if self.gives_values else {ORDER: UINT32})
        groups = ceil_divide(rows * length, _BLOCK)
        return [
            launch(self.name, _THREADS, groups, device, self._begin),
            *Radix(rows, length, carried, self.key).launches(device, self.key_dtype.itemsize),
            launch("order", _THREADS, groups, device, self._finish),
        ]

    @property
    def key_dtype(self) -> DType:
        return UINT64 if self.dtype.itemsize == 8 else UINT32

    def key(self, x: IrValue) -> IrValue:
        """An unsigned number that sorts as `x` does."""
        wide = self.key_dtype
        top = 1 << 8 * wide.itemsize - 1
        if dtypes.is_float(x.dtype):
            bits = x.bitcast(wide)
            key = pl.select(bits > top, ~bits, bits | top)  # -0 joins 0
            key = pl.select(arithmetic.isnan(x), 2 * top - 1, key)
        else:
            key = x.cast(wide) ^ top if x.dtype.kind == "i" else x.cast(wide)
        return ~key if self.descending else key

    def _lanes(self, row: Position, element: Position, *result: IrValue) -> Lanes:
        return Lanes(self.formula, Span((row, element), ELEMENT, 1, (True, True)), [result])

    def _read(self, row: Position, element: Position) -> IrValue:
        return self._lanes(row, element).values(self.value)[0]

    def _locate(self, runs: Runs, group: IrValue, slot: Position) -> tuple[IrValue, Position]:
        return group * (_BLOCK // runs.length) + slot // runs.length, slot % runs.length

    @pl.function
    def _sort(self, runs: Runs, group: IrValue) -> None:
        length = pl.size(self.formula.extents[ELEMENT])
        keys, order = pl.shared(self.key_dtype, _BLOCK), pl.shared(UINT32, _BLOCK)
        for slot in range(pl.thread_index(), _BLOCK, _THREADS):
            row, element = self._locate(runs, group, slot)
            x = self._read(row, element)
            keys[slot] = pl.select(element < length, self.key(x), ~pl.constant(0, self.key_dtype))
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
            result = self._read(row, order[slot]) if self.gives_values else order[slot].cast(INT32)
            self._lanes(row, element, result).write(self.writes)

    def _offsets(self, group: IrValue) -> list[tuple[IrValue, IrValue, IrValue]]:
        """Each with its row and its element."""
        length = pl.size(self.formula.extents[ELEMENT])
        offsets = (group * _BLOCK + pl.thread_index() + i for i in range(0, _BLOCK, _THREADS))
        return [(offset, offset // length, offset % length) for offset in offsets]

    @pl.function
    def _begin(self, group: IrValue) -> None:
        count = algebra.product(self.formula.extents)
        for offset, element, x in [(i, at[1], self._read(*at)) for i, *at in self._offsets(group)]:
            if offset < pl.size(count):
                scratch_out(self.dtype, count, VALUES).store(offset, [x])
                if not self.gives_values:
                    scratch_out(UINT32, count, ORDER).store(offset, [element])

    @pl.function
    def _finish(self, group: IrValue) -> None:
        source = scratch_in(self.dtype, VALUES) if self.gives_values else scratch_in(UINT32, ORDER)
        count, places = pl.size(algebra.product(self.formula.extents)), self._offsets(group)
        for (x,), row, element in [(source.load(i, 1, i < count), y, z) for i, y, z in places]:
            self._lanes(row, element, x if self.gives_values else x.cast(INT32)).write(self.writes)


@pl.function
def _exchange(keys: pl.ScratchArray, order: pl.ScratchArray, low: IrValue, high: IrValue) -> None:
    a, b, i, j = keys[low], keys[high], order[low], order[high]
    if a > b or (a == b and i > j):
        keys[low], keys[high], order[low], order[high] = b, a, j, i
