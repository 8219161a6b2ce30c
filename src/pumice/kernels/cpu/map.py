"""Elementwise work, transposes, and elementwise loops."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from pumice.core import algebra
from pumice.core.algebra import Index, ceil_divide
from pumice.core.caching import cached_property
from pumice.core.features import Features
from pumice.core.variates import PER_BLOCK
from pumice.kernels.costs import operations
from pumice.kernels.cpu.lines import Lines, has_draws, lines_of, parts_of, stride
from pumice.kernels.cpu.template import ByLines, CpuTemplate
from pumice.kernels.cpu.walks import At, Walk, few, part, runs, transposed, whole
from pumice.kernels.map import MapTemplate
from pumice.kernels.recurrence import LoopTemplate
from pumice.kernels.specialization import rewritten
from pumice.kernels.template import KernelPass, launch
from pumice.lang import bare as pl
from pumice.lang.frontend.decorators import rolled
from pumice.lang.value import IrValue

_CHUNK = 2048  # the elements of a workgroup
_STRIP = 16  # its squares, in a transpose
_LONG_CHAIN = 60  # operations. Two vectors then go in step, so that neither waits for its last.
_LINE, _ELEMENT = 1, 2
_SHORT_STEP = 24  # operations. With no more, a loop's step would wait for the last one's result.


@dataclass(frozen=True)
class CpuMap(ByLines[MapTemplate]):
    @cached_property
    def lines(self) -> Sequence[Lines]:
        axes = [0] if len(self.formula.domain) == 1 else [_LINE, _ELEMENT]
        return [lines_of(self.formula, axis, (), self.work.writes) for axis in axes]

    def passes(self, device: Features, variant: Any) -> Sequence[KernelPass]:
        if len(self.formula.domain) == 1:
            return [self._plain(device)]
        down, across = (x.count * runs(x, device.lanes) for x in self.lines)
        groups = self.formula.extents[0] * down * ceil_divide(across, _STRIP)
        return [self._launch(device, groups, self._in_squares)]

    def _plain(self, device: Features) -> KernelPass:
        """A lane takes all parts of its element."""
        (index,), parts = self.formula.domain, parts_of(self.formula, self.work.writes)
        domain = Index("whole", algebra.divide(index.extent, parts)[0]), Index("part", parts)
        flat = algebra.of(domain[0]) * parts + (algebra.of(domain[1]) if parts > 1 else 0)
        work = rewritten(self.work, lambda term: algebra.substitute(term, index, flat))
        formula, count = replace(work.formula, domain=domain), domain[0].extent
        lines = lines_of(formula, 0, (), work.writes)
        together = few(lines, device.lanes, PER_BLOCK) if has_draws(formula) else 1
        is_long = operations(formula) >= _LONG_CHAIN and few(lines, device.lanes, 2) == 2
        width = device.lanes * (2 if is_long and together == 1 and lines.count == 1 else 1)
        chunk = _CHUNK - (_CHUNK % n if isinstance(n := lines.length, int) and n <= _CHUNK else 0)

        def visit(walk: Walk, at: At, _: int) -> None:
            points = [walk.point([at, number]) for number in range(parts)]
            for point, write in product(points, work.writes):  # it may write over what it reads
                point.values(write.value)
            for point in points:
                point.write(work.writes)

        def body(group: IrValue) -> None:
            walk = Walk(formula)
            walk.each(lines, part(group, chunk, count), partial(visit, walk), together)

        return launch(self.name, width, ceil_divide(count, chunk), device, body)

    @pl.function
    def _in_squares(self, group: IrValue) -> None:
        walk, (down, across) = Walk(self.formula), self.lines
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
        is_short = len(self.formula.steps) <= _SHORT_STEP
        together = few(lines, device.lanes, 4 if is_short or has_draws(self.formula) else 2)
        groups = lines.count * runs(lines, device.lanes * together)
        return [self._launch(device, groups, partial(self._run, lines, together))]

    @pl.function
    def _run(self, lines: Lines, together: int, group: IrValue) -> None:
        """Its vectors share the states that are the same for all elements."""
        walk, states, invariants = Walk(self.formula), self.work.states, self.work.invariants()
        vectors, knowns, rows = (
            walk.vectors(lines, group, together),
            [],
            list[list[pl.ScratchArray]](),
        )
        for at in vectors:
            before = walk.point([at, 0])
            own = [_variable(before.value(state.first)) for state in states]
            firsts = zip(states, rows[0] if rows else own, own, strict=True)
            rows.append([first if state.is_uniform else x for state, first, x in firsts])
            knowns.append({step: before.value(step) for step in invariants})
        for _ in range(pl.size(self.formula.extents[1])):
            held = {id(x): x[0] for row in rows for x in row}
            for at, row, known in zip(vectors, rows, knowns, strict=True):
                point = walk.point([at, 0], [held[id(x)] for x in row], known)
                for variable, state in zip(row, states, strict=True):
                    if row is rows[0] or not state.is_uniform:
                        variable[0] = point.value(state.following)
        for at, row in zip(vectors, rows, strict=True):
            walk.point([at, 0], [variable[0] for variable in row]).write(self.work.writes)


def _variable(first: IrValue) -> pl.ScratchArray:
    (variable := pl.local(first.dtype))[0] = first
    return variable


@dataclass(frozen=True)
class CpuAccumulation(CpuTemplate[MapTemplate]):
    """A scatter that joins its updates to what is there. One thread takes them in order."""

    def build(self, device: Features, variant: Hashable) -> Sequence[KernelPass]:
        return [self._launch(device, 1, self._in_order)]

    @pl.function
    def _in_order(self, _: IrValue) -> None:
        walk, writes, (count,) = Walk(self.formula), self.work.writes, self.formula.extents
        lines = lines_of(self.formula, 0, (), writes)
        if stride(self.formula, lines, writes[0].offset) == 1:  # then no two lanes meet
            walk.each(lines, whole(count), lambda at, _: walk.point([at]).write(writes))
        else:
            for element in range(pl.size(count)):
                walk.point([walk.index(element, count)]).write(writes)
