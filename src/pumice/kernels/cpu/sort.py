"""Stable sorts, a row for each workgroup.

In a short row, each element counts those that come before it. A long one is sorted by radix.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from pumice.core import algebra
from pumice.core.dtypes import INT32, UINT32, DType
from pumice.core.features import Features
from pumice.core.sizes import Bindings
from pumice.kernels.cpu.lines import lines_of
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.walks import At, Walk, whole
from pumice.kernels.rows import ELEMENT, ROW
from pumice.kernels.sort import SortTemplate
from pumice.kernels.template import KernelPass, Option, scratch_out
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.value import IrValue, Position

_LONGEST_COUNTED = 256
_COUNTING, _RADIX = "by counting", "by radix"
_DIGITS = 256
_STEPS = 32  # as much work for an element as so many plain operations on vectors


@dataclass(frozen=True)
class CpuSort(CpuTemplate[SortTemplate]):
    def options(self, device: Features, sizes: Bindings) -> Sequence[Option]:
        length = algebra.evaluate(self.formula.extents[ELEMENT], sizes)
        return [Option(_COUNTING if length <= _LONGEST_COUNTED else _RADIX)]

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        rows, length = self.formula.extents
        body = self._count if variant == _COUNTING else self._by_radix
        return [self._launch(device, rows, body, points=rows * length * _STEPS)]

    @pl.function
    def _count(self, group: IrValue) -> None:
        walk, work, (rows, length) = Walk(self.formula), self.work, self.formula.extents
        row, keys = walk.index(group, rows), pl.shared(work.key_dtype, _LONGEST_COUNTED)
        lines = lines_of(self.formula, ELEMENT, [work.value])

        def keep(at: At, _: int) -> None:
            point = walk.point([row, at])
            if point.masks[0]:
                keys[walk.value(at)] = work.key(point.value(work.value))

        def place(at: At, _: int) -> None:
            x, own, rank = walk.point([row, at]).value(work.value), walk.value(at), pl.index(0)
            key = work.key(x)
            for other in rolled(0, pl.size(length)):
                rank += ((keys[other] < key) | ((keys[other] == key) & (other < own))).cast(UINT32)
            target = At(walk.index(rank, length), at.inside)
            walk.point([row, target], [x if work.gives_values else own.cast(INT32)]).write(
                work.writes
            )

        walk.each(lines, whole(length), keep)
        walk.each(lines, whole(length), place)

    def _halves(self, dtype: DType, name: str) -> pl.GlobalTensor:
        """Each row has twice its length there, and a pass moves it from one half to the other."""
        return replace(
            scratch_out(dtype, 2 * algebra.product(self.formula.extents), name), changes=True
        )

    @pl.function
    def _by_radix(self, group: IrValue) -> None:
        walk, work, extents = Walk(self.formula), self.work, self.formula.extents
        row, length = walk.index(group, extents[ROW]), pl.size(extents[ELEMENT])
        carried = self._halves(work.dtype if work.gives_values else UINT32, "carried")
        keys, source, target = (
            self._halves(work.key_dtype, "keys"),
            group * 2 * length,
            (group * 2 + 1) * length,
        )

        def keep(at: At, _: int) -> None:
            point, own = walk.point([row, at]), walk.value(at)
            x = point.value(work.value)
            if point.masks[0]:
                keys.store(source + own, [work.key(x)])
                carried.store(source + own, [x if work.gives_values else own])

        def write(at: At, _: int) -> None:
            (x,) = carried.load(source + walk.value(at), 1, walk.point([row, at]).masks[0])
            walk.point([row, at], [x if work.gives_values else x.cast(INT32)]).write(work.writes)

        lines = lines_of(self.formula, ELEMENT, [work.value], work.writes)
        walk.each(lines, whole(extents[ELEMENT]), keep)
        for shift in rolled(0, 8 * work.key_dtype.itemsize, 8):
            has_moved = _distribute(keys, carried, source, target, length, shift)
            source, target = (
                pl.select(has_moved, target, source),
                pl.select(has_moved, source, target),
            )
        walk.each(lines, whole(extents[ELEMENT]), write)


@pl.function
def _distribute(
    keys: pl.GlobalTensor,
    carried: pl.GlobalTensor,
    source: IrValue,
    target: IrValue,
    length: Position,
    shift: Position,
) -> IrValue:
    """By one byte of the keys. It tells whether they differ in that."""
    places, start = pl.shared(UINT32, _DIGITS), target

    def digit(key: IrValue) -> IrValue:
        return (key >> pl.index(shift).cast(key.dtype)).cast(UINT32) & _DIGITS - 1

    for first in rolled(0, _DIGITS, pl.features().lanes):
        places[first + pl.thread_index()] = 0
    for i in range(length):
        places[digit(keys.load(source + i)[0])] += 1
    differ = places[digit(keys.load(source)[0])] != length
    if differ:
        for own in rolled(0, _DIGITS):
            places[own], start = start, start + places[own]
        for i in range(length):
            (key,) = keys.load(source + i)
            places[digit(key)] = (place := places[digit(key)]) + 1
            keys.store(place, [key])
            carried.store(place, carried.load(source + i))
    return differ
