"""Elementwise work, transposes, and elementwise loops."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from pumice.core.algebra import ceil_divide
from pumice.core.caching import cached_property
from pumice.core.features import Features
from pumice.kernels.cpu.lines import Lines, lines_of
from pumice.kernels.cpu.template import CpuTemplate
from pumice.kernels.cpu.walks import At, Walk, few, part, runs, transposed
from pumice.kernels.map import MapTemplate
from pumice.kernels.recurrence import LoopTemplate
from pumice.kernels.template import KernelPass
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.value import IrValue

_CHUNK = 2048  # the elements of a workgroup
_STRIP = 16  # its squares, in a transpose
_LINE, _ELEMENT = 1, 2
_SHORT_STEP = 24  # operations. With no more, a loop's step would wait for the last one's result.


@dataclass(frozen=True)
class CpuMap(CpuTemplate[MapTemplate]):
    @cached_property
    def _lines(self) -> Lines:
        return lines_of(self.formula, 0, (), self.work.writes)

    @property
    def _chunk(self) -> int:
        length = self._lines.length
        return _CHUNK // length * length if isinstance(length, int) and length <= _CHUNK else _CHUNK

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        if len(self.formula.domain) == 1:
            return [
                self._launch(device, ceil_divide(self.formula.extents[0], self._chunk), self._plain)
            ]
        down, across = self._sides
        strips = ceil_divide(across.count * runs(across, device.lanes), _STRIP)
        groups = self.formula.extents[0] * down.count * runs(down, device.lanes) * strips
        return [self._launch(device, groups, self._in_squares)]

    def _plain(self, group: IrValue) -> None:
        walk, span = Walk(self.formula), part(group, self._chunk, self.formula.extents[0])
        walk.each(self._lines, span, lambda at, _: walk.point([at]).write(self.work.writes))

    @property
    def _sides(self) -> tuple[Lines, Lines]:
        writes = self.work.writes
        return lines_of(self.formula, _LINE, (), writes), lines_of(
            self.formula, _ELEMENT, (), writes
        )

    @pl.function
    def _in_squares(self, group: IrValue) -> None:
        walk, (down, across) = Walk(self.formula), self._sides
        width = walk.width
        high, wide = (x.count * runs(x, width) for x in (down, across))
        strips = pl.size(ceil_divide(wide, _STRIP))
        outer = walk.index(group // strips // pl.size(high), self.formula.extents[0])
        y, span = group // strips % pl.size(high), part(group % strips, _STRIP, wide)
        for x in rolled(span.first, span.stop):
            (lines,), (elements,), tiles = walk.vectors(down, y), walk.vectors(across, x), {}
            columns = [
                walk.point([outer, lines, _lane(walk, elements, i)])
                for i in pl.static(range(width))
            ]
            for step in self.work.crossing:
                square = transposed([column.value(step) for column in columns])
                tiles[step] = tile = pl.local(square[0].dtype, width)
                tile.assign(square)
            for i in rolled(0, width):
                known = {step: tile[i] for step, tile in tiles.items()}
                walk.point([outer, _lane(walk, lines, i), elements], (), known).write(
                    self.work.writes
                )


def _lane(walk: Walk, vector: At, number: IrValue | int) -> At:
    """The position of one of its lanes."""
    assert vector.inner
    index, term = vector.inner
    own = term - walk.lane + walk.index(number, walk.width)
    inside = None if vector.inside is None else walk.checked(own, index.extent).inside
    return At(vector.term, inside, (index, own))


@dataclass(frozen=True)
class CpuLoop(CpuTemplate[LoopTemplate]):
    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        roots = [x for state in self.work.states for x in (state.first, state.following)]
        lines = lines_of(self.formula, 0, roots, self.work.writes)
        together = few(lines, device.lanes, 4 if len(self.formula.steps) <= _SHORT_STEP else 2)
        groups = lines.count * runs(lines, device.lanes * together)
        return [self._launch(device, groups, partial(self._run, lines, together))]

    @pl.function
    def _run(self, lines: Lines, together: int, group: IrValue) -> None:
        walk, states, vectors = Walk(self.formula), self.work.states, []
        for at in walk.vectors(lines, group, together):
            before, memories = walk.point([at, 0]), []
            for state in states:
                memories.append(pl.local((first := before.value(state.first)).dtype))
                memories[-1][0] = first
            vectors.append((at, memories, {x: before.value(x) for x in self.work.invariants()}))
        for _ in range(pl.size(self.formula.extents[1])):
            for at, memories, known in vectors:
                point = walk.point([at, 0], [memory[0] for memory in memories], known)
                for memory, state in zip(memories, states, strict=True):
                    memory[0] = point.value(state.following)
        for at, memories, _ in vectors:
            walk.point([at, 0], [memory[0] for memory in memories]).write(self.work.writes)
