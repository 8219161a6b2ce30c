"""Emits a formula for a run of neighbouring elements, with vector accesses where they are safe."""

import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import numpy as np

from pumice.core import algebra, dtypes, variates
from pumice.core.algebra import Atom, Index, Monomial, Quotient, Symbol, Term
from pumice.core.dtypes import BOOL, FLOAT32, INT32, INT64, UINT32
from pumice.core.philox import picked
from pumice.ir.types import VECTOR_BYTES
from pumice.kernels import formula as f
from pumice.kernels.blocks import BlockReader
from pumice.kernels.functions import FUNCTIONS
from pumice.lang import bare as pl
from pumice.lang.math.random import KERNEL
from pumice.lang.memory import reinterpreted, rounded
from pumice.lang.value import IrValue, Position


@dataclass(frozen=True)
class Span:
    """`width` neighbours along one axis of a formula's domain."""

    position: Sequence[Position]
    """Along `axis` it counts in runs of `width`."""
    axis: int
    width: int
    ragged: Sequence[bool]
    """For each axis, whether the span may lie past its end. Those elements are left alone."""
    is_whole: bool = False
    """Whether it is known not to straddle the end of `axis`."""


class Lanes:
    """`results` holds, for each of the template's own results, one value a lane.

    `known` does so for steps that are already computed.
    """

    def __init__(
        self,
        formula: f.Formula,
        span: Span,
        results: Sequence[Sequence[IrValue]] = (),
        known: Mapping[int, list[IrValue]] | None = None,
    ) -> None:
        self._formula, self._results, self._width = formula, results, span.width
        self._along = formula.domain[span.axis]
        extent = self._along.extent + (0 if span.is_whole else span.width - 1)
        self._run = Index("run", algebra.divide(extent, span.width)[0])
        self._coordinates = dict(zip(formula.domain, span.position, strict=True))
        self._coordinates[self._run] = span.position[span.axis]
        self._depths = {index: i for i, index in enumerate(formula.domain)} | {self._run: span.axis}
        self._values = dict(known or {})

        self._tests: dict[Index, list[IrValue]] = {}
        """For each axis that it may overhang, whether each lane lies inside."""
        for index, ragged in zip(formula.domain, span.ragged, strict=True):
            if ragged:
                own = self._run if index is self._along else index
                inside = pl.index(self._coordinates[own]) < pl.size(own.extent)
                self._tests[index] = [inside] * span.width
        if not span.is_whole and not algebra.is_multiple(self._along.extent, span.width):
            along = algebra.of(self._along)
            self._tests[self._along] = self._within(
                along, self._along.extent, self._inside([self._along])
            )
        self.masks = self._inside(self._tests)

    def _inside(self, axes: Collection[Index]) -> list[IrValue]:
        masks = [pl.constant(True, BOOL)] * self._width
        for tests in (tests for index, tests in self._tests.items() if index in axes):
            masks = _both(masks, tests)
        return masks

    def _guards(self, step: f.Load) -> list[IrValue]:
        """A row's bias is then one load for all rows, past the last too."""
        if step.mask is not None or _looked_up(step.offset):
            return self._masks(step.mask)
        return self._inside(algebra.indices(step.offset))

    def values(self, root: int) -> list[IrValue]:
        for position in self._formula.behind(root):
            if position not in self._values:
                self._values[position] = self._evaluate(self._formula.steps[position])
        return self._values[root]

    def values_or(self, root: int, fill: float) -> list[IrValue]:
        """As `values`, with `fill` in the lanes that lie outside the domain."""
        values = self.values(root)
        if fill == 0 and isinstance(step := self._formula.steps[root], f.Load) and step.varies:
            pairs = zip(self._guards(step), self.masks, strict=True)
            if step.mask is not None or all(a.instruction is b.instruction for a, b in pairs):
                return values
        return [pl.select(mask, v, fill) for mask, v in zip(self.masks, values, strict=True)]

    def is_uniform(self, root: int) -> bool:
        return all(_is_uniform(x, range(self._width)) for x in (self.values(root), self.masks))

    @pl.function
    def write(self, writes: Sequence[f.Write]) -> None:
        # Every load comes before the first store, which may stand under a branch.
        for root in [root for write in writes for root in f.needs(write)]:
            self.values(root)
        for write in writes:
            tensor, masks = self._tensor(write.slot), self._masks(write.mask)
            parts, values = self._spread(write.offset), self._values[write.value]
            for lanes, index in self._accesses(tensor, parts, masks, range(self._width)):
                if masks[lanes[0]]:
                    tensor.store(index, [values[lane] for lane in lanes])

    def _evaluate(self, step: f.FormulaStep) -> list[IrValue]:
        match step:
            case f.Load():
                return self._read_blocks(step) if step.format else self._read(step)
            case f.Literal(data, dtype):
                dtype = dtypes.carrier(dtype)
                return [pl.constant(np.frombuffer(data, dtype).item(), dtype)] * self._width
            case f.ScalarArgument():
                return [pl.argument(step, FLOAT32)] * self._width
            case f.Coordinate(term):
                lanes = enumerate(self._spread(term))
                return [self._emit(part, lane).bitcast(INT32) for lane, part in lanes]
            case f.SizeValue(term):
                high, low = (pl.index(pl.size(x)).cast(INT64) for x in algebra.divide(term, 2**32))
                return [high << 32 | low] * self._width
            case f.Within(term, extent, mask):
                return self._within(term, extent, self._masks(mask))
            case f.Checked(index, _, mask):
                pairs = zip(self._values[index], self._masks(mask), strict=True)
                distinct = {(v.instruction, m.instruction): (v, m) for v, m in pairs}
                safe = {key: self._check(step, *pair) for key, pair in distinct.items()}
                pairs = zip(self._values[index], self._masks(mask), strict=True)
                return [safe[v.instruction, m.instruction] for v, m in pairs]
            case f.Apply(function, operands):
                return list(map(FUNCTIONS[function], *(self._values[i] for i in operands)))
            case f.Draw(kind, dtype, operands):
                draw = partial(variates.draw, KERNEL, kind, dtype)
                return list(map(draw, *(self._values[i] for i in operands)))
            case f.Convert(operand, dtype, rounds):
                values = [value.cast(dtypes.working(dtype)) for value in self._values[operand]]
                if rounds and dtypes.working(dtype) != dtype:
                    return [rounded(value, dtype) for value in values]
                return values
            case f.Reinterpret(operand, source, dtype):
                return [reinterpreted(value, source, dtype) for value in self._values[operand]]
            case f.Accumulator(position):
                return list(self._results[position])

    def _read(self, step: f.Load) -> list[IrValue]:
        """Lanes that share an element, as packed weights do, count as one in a vector."""
        if not step.varies:  # with no mask, drivers take it and what follows from it out of loops
            return self._tensor(step.slot).load(pl.size(step.offset)) * self._width
        parts, masks = self._spread(step.offset), self._guards(step)
        known = [part for part in parts if isinstance(part, int) and 0 <= part < len(step.table)]
        if len(known) == len(parts) and step.mask is None:
            dtype = self._formula.dtypes[step.slot]
            return [
                pl.select(m, pl.constant(step.table[i], dtype), 0)
                for m, i in zip(masks, known, strict=True)
            ]
        tensor, looked_up = (
            self._tensor(step.slot),
            [self._values[n] for n in _looked_up(step.offset)],
        )
        firsts: dict[Hashable, int] = {}
        keys = zip(
            parts, *([x.instruction for x in run] for run in (masks, *looked_up)), strict=True
        )
        sources = [firsts.setdefault(key, lane) for lane, key in enumerate(keys)]
        loaded: dict[int, IrValue] = {}
        for lanes, index in self._accesses(tensor, parts, masks, list(firsts.values())):
            first, fill = lanes[0], None
            if step.fill is not None:
                fill = pl.select(self.masks[first], self._values[step.fill][first], 0)
            loaded.update(
                zip(lanes, tensor.load(index, len(lanes), masks[first], fill), strict=True)
            )
        return [loaded[lane] for lane in sources]

    def _read_blocks(self, step: f.Load) -> list[IrValue]:
        parts, masks, values = self._spread(step.offset), self._guards(step), list[IrValue]()
        while (lane := len(values)) < self._width:
            quad, lanes = self._reader(step, parts[lane], lane).values(), range(lane, lane + 4)
            if (
                lanes.stop <= self._width
                and _is_uniform(masks, lanes)
                and self._is_run(parts, lanes)
            ):
                values += quad
            else:
                values.append(
                    picked(KERNEL, quad, self._emit(algebra.divide(parts[lane], 4)[1], lane))
                )
        return values

    def block(self, root: int, distance: Term, given: Mapping[Index, Position]) -> BlockReader:
        """For the element of a load that lies so far along. `given` has the indices in that."""
        step = cast(f.Load, self._formula.steps[root])
        for earlier in f.needs(step):
            self.values(earlier)
        self._coordinates |= given
        start = algebra.of(self._run) * self._width + distance
        return self._reader(step, algebra.substitute(step.offset, self._along, start), 0)

    def _reader(self, step: f.Load, offset: Term, lane: int) -> BlockReader:
        words, emit = pl.tensor(step.slot, UINT32), partial(self._emit, lane=lane)
        return BlockReader(words, step, offset, emit, self._guards(step)[lane])

    def _tensor(self, slot: int) -> pl.GlobalTensor:
        return pl.tensor(slot, self._formula.dtypes[slot])

    def _masks(self, mask: int | None) -> list[IrValue]:
        if mask is None:
            return self.masks
        if isinstance(self._formula.steps[mask], f.Within):
            return self._values[mask]
        return _both(self.masks, self._values[mask])

    @pl.function
    def _check(self, step: f.Checked, index: IrValue, mask: IrValue) -> IrValue:
        size = pl.index(pl.size(step.extent))
        if step.slot is None:
            return index.cast(UINT32)
        index = (
            index
            if index.dtype.itemsize == 8 or index.dtype == UINT32
            else index.cast(INT64 if pl.features().far else INT32)
        )
        extent = size.cast(index.dtype)
        wrapped = pl.select(index < 0, index + extent, index)
        valid = wrapped >= 0 and wrapped < extent
        if mask and not valid:
            self._tensor(step.slot).store(0, [pl.constant(1, UINT32)])
        return pl.select(valid, wrapped.cast(UINT32), 0)

    # Index arithmetic. It is unsigned: a negative position wraps, and then fails `<`.

    def _spread(self, term: Term) -> list[Term]:
        """`term` in each lane."""
        start = algebra.of(self._run) * self._width
        return [algebra.substitute(term, self._along, start + i) for i in range(self._width)]

    def _is_run(self, parts: list[Term], lanes: Sequence[int]) -> bool:
        """Whether `lanes` hold consecutive numbers, from a multiple of their count."""
        first = parts[lanes[0]]
        return (
            algebra.is_multiple(first, len(lanes))
            and all(parts[lane] - first == step for step, lane in enumerate(lanes))
            and all(_is_uniform(self._values[name], lanes) for name in _looked_up(first))
        )

    def _within(self, term: Term, extent: Term, masks: list[IrValue]) -> list[IrValue]:
        parts, lanes = self._spread(term), range(self._width)
        together = self._is_run(parts, lanes) and algebra.is_multiple(extent, self._width)
        is_shared = len(set(parts)) == 1 and not _looked_up(term)
        leaders = [0] * self._width if together or is_shared else lanes
        tests = {
            lane: self._emit(parts[lane], lane) < pl.size(extent) for lane in dict.fromkeys(leaders)
        }
        return _both(masks, [tests[lane] for lane in leaders])

    def _accesses(
        self, tensor: pl.GlobalTensor, parts: list[Term], masks: list[IrValue], lanes: Sequence[int]
    ) -> Iterator[tuple[Sequence[int], IrValue]]:
        """The lanes and the index of each access that the offsets in `parts` need."""
        while lanes:
            count = min(len(lanes), VECTOR_BYTES // tensor.dtype.itemsize)
            run = lanes[: 1 << count.bit_length() - 1]
            while len(run) > 1 and not (_is_uniform(masks, run) and self._is_run(parts, run)):
                run = run[: len(run) // 2]
            yield run, self._emit(algebra.divide(parts[run[0]], len(run))[0], run[0])
            lanes = lanes[len(run) :]

    def _emit(self, term: Term, lane: int) -> IrValue:
        # Terms are summed axis by axis, the innermost loop's last, so that drivers hoist the rest.
        sums: dict[int, list[Position]] = defaultdict(list)
        for varying, size in algebra.by_position(term):
            factors = [pl.size(size)] * (size != 1 or not varying)
            factors += [self._atom(atom, lane) for atom in varying]
            sums[self._depth(varying)].append(reduce(operator.mul, factors))
        parts = [reduce(operator.add, sums[depth]) for depth in sorted(sums)]
        return pl.index(reduce(operator.add, parts) if parts else 0)

    def _depth(self, varying: Monomial) -> int:
        beyond = len(self._formula.domain)
        indices = (i for atom in varying for i in algebra.indices_of_atom(atom))
        return max((self._depths.get(i, beyond) for i in indices), default=beyond + 1)

    def _atom(self, atom: Atom, lane: int) -> Position:
        assert not isinstance(atom, Symbol)
        if isinstance(atom, Index):
            name = atom.name
            return self._values[name][lane] if isinstance(name, int) else self._coordinates[atom]
        dividend, divisor = self._emit(atom.dividend, lane), pl.size(atom.divisor)
        return dividend // divisor if isinstance(atom, Quotient) else dividend % divisor


def _both(some: Sequence[IrValue], others: Sequence[IrValue]) -> list[IrValue]:
    """Most lanes have the same pair."""
    pairs = [(a.instruction, b.instruction) for a, b in zip(some, others, strict=True)]
    both = {pair: IrValue(pair[0]) & IrValue(pair[1]) for pair in dict.fromkeys(pairs)}
    return [both[pair] for pair in pairs]


def _looked_up(term: Term) -> list[int]:
    return [index.name for index in algebra.indices(term) if isinstance(index.name, int)]


def _is_uniform(values: Sequence[IrValue], lanes: Sequence[int]) -> bool:
    return len({values[lane].instruction for lane in lanes}) == 1
