"""Writes nodes of the graph, at symbolic positions, as the steps of a formula."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pumice.compiler.lower.fusion import Group
from pumice.compiler.lower.nodes import are_alike, base, is_scalar, is_stored
from pumice.compiler.lower.storage import Storage
from pumice.core import algebra, dtypes, variates
from pumice.core.algebra import Index, Term, ravel, unravel
from pumice.core.dtypes import FLOAT32, INT8, INT32, UINT8, UINT32, DType, NDArray
from pumice.core.sizes import Size, Sym, term, terms
from pumice.graph import primitives as p
from pumice.graph.evaluation import evaluate
from pumice.graph.value import Value, at_hand
from pumice.kernels import formula as f

Position = tuple[Term, ...]

_LONGEST_TABLE = 16


@dataclass(frozen=True)
class StoredTensor:
    """A node as it lies in memory."""

    value: Value
    dtype: DType


@dataclass(frozen=True)
class Flag:
    """Set by the kernel of one group when a gather or scatter meets an index out of range."""

    indexing: Value
    group: int
    dtype: DType = UINT32


class FormulaWriter:
    def __init__(self, group: Group, home: Mapping[Value, Group], storage: Storage) -> None:
        self._group, self._home, self._storage = group, home, storage
        self._steps: dict[f.FormulaStep, int] = {}
        self._known: dict[tuple[Value, Position, int | None, bool], int] = {}
        self.slots: dict[StoredTensor | Flag, int] = {}
        self.scalars: list[float] = []
        self.inlined: dict[Value, None] = {}
        self.states: Mapping[Value, int] = {}
        """The steps that hold a thread's own element of a loop's states."""

    def finish(self, domain: Sequence[Index]) -> f.Formula:
        return f.Formula(tuple(domain), tuple(key.dtype for key in self.slots), tuple(self._steps))

    def add(self, step: f.FormulaStep) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def slot(self, key: StoredTensor | Flag) -> int:
        return self.slots.setdefault(key, len(self.slots))

    def write(self, value: Value, offset: Term, step: int) -> f.Write:
        return f.Write(self.slot(StoredTensor(value, self._storage.dtype(value))), offset, step)

    def operation(self, primitive: p.Primitive, operands: Sequence[int]) -> int:
        match primitive:
            case p.Cast(dtype, rounds):
                return self.add(f.Convert(operands[0], dtype, rounds))
            case p.Bitcast(source, dtype):
                return self.add(f.Reinterpret(operands[0], source, dtype))
        return self.add(f.Apply(primitive.name, tuple(operands)))

    def load(
        self, value: Value, position: Position, mask: int | None = None, *, operand: bool = False
    ) -> int:
        """The step that gives `value[position]`. Nothing is read where `mask` is false.

        It recurses, but fusion keeps what floats small.
        """
        key = (value, position, mask, operand)
        if key not in self._known:
            self._known[key] = self._load(value, position, mask, operand)
        return self._known[key]

    def _load(self, view: Value, position: Position, mask: int | None, operand: bool) -> int:
        value = base(view)
        if value in self.states:
            return self.states[value]
        if is_scalar(value):
            return self._scalar(evaluate([value], {})[0], value.dtype)
        home = self._home.get(value)
        if is_stored(value) or (home is not None and home.number < self._group.number):
            tensor = StoredTensor(value, self._storage.dtype(value, as_operand=operand))
            offset = ravel(position, terms(view.shape))
            return self.add(f.Load(self.slot(tensor), offset, mask, _table(value)))
        if value is not view and not (
            isinstance(view.primitive, p.Reshape) and are_alike(view, value)
        ):
            position = unravel(ravel(position, terms(view.shape)), terms(value.shape))
        step = self._compute(value, position, mask, operand)
        self.inlined[value] = None
        return step

    def _compute(self, value: Value, position: Position, mask: int | None, operand: bool) -> int:
        match value.primitive:
            case p.Cast() as cast if _changes_nothing(cast, value.inputs[0].dtype):
                return self.load(value.inputs[0], position, mask)
            case p.Elementwise() | p.Cast() | p.Bitcast():
                operands = [self.load(x, position, mask) for x in value.inputs]
                return self.operation(value.primitive, operands)
            case p.Unpack(name, shape, lanes=lanes):
                slot = self.slot(StoredTensor(base(value.inputs[0]), UINT8))
                read = f.Load(slot, ravel(position, shape), mask, format=name)
                return self.add(replace(read, interleaved=shape[-1]) if lanes else read)
            case p.Iota():
                return self._coordinate(position[0], value.dtype)
            case p.Random(kind, shape, dtype):
                places = algebra.divide(ravel(position, terms(shape)), variates.PER_BLOCK)
                words = [self._coordinate(place, UINT32) for place in places]
                words += [self.load(x, ()) for x in value.inputs]
                return self.add(f.Draw(kind, dtype, tuple(words)))
            case p.Sizes(elements):
                return self._pick(elements, ravel(position, terms(value.shape)), value.dtype)
            case p.Pad():
                return self._pad(value, value.primitive, position, mask, operand)
            case p.Concat(axis):
                return self._concat(value, axis, position, mask)
            case p.Gather(axis):
                return self._gather(value, axis, position, mask)
        return self.load(value.inputs[0], _beneath(value, position), mask, operand=operand)

    def _scalar(self, number: NDArray | int, dtype: DType) -> int:
        array = np.asarray(number, dtypes.working(dtype))
        if array.dtype != FLOAT32 or array.item() in (0, 1):
            return self.add(f.Literal(array.tobytes(), array.dtype))
        self.scalars.append(array.item())
        return self.add(f.ScalarArgument(len(self.scalars) - 1))

    def _coordinate(self, position: Term, dtype: DType) -> int:
        return self.add(f.Convert(self.add(f.Coordinate(position)), dtype, rounds=False))

    def _where(self, condition: int, yes: int, no: int) -> int:
        return self.add(f.Apply("where", (condition, yes, no)))

    def _pick(self, elements: Sequence[Size], offset: Term, dtype: DType) -> int:
        result, *others = (
            self.add(f.Convert(self.add(f.SizeValue(size.expr)), dtype, rounds=False))
            if isinstance(size, Sym)
            else self._scalar(size, dtype)
            for size in elements
        )
        for number, other in enumerate(others, 1):
            result = self._where(self.add(f.Within(offset - number, 1, None)), other, result)
        return result

    def _within(self, position: Term, extent: Term, mask: int | None) -> int | None:
        if algebra.is_nonnegative(position) and algebra.is_below(position, extent):
            return mask
        return self.add(f.Within(position, extent, mask))

    def _pad(
        self, value: Value, pad: p.Pad, position: Position, mask: int | None, operand: bool
    ) -> int:
        x, fill = value.inputs
        inner, inside = list(position), mask
        for axis, (before, after) in enumerate(map(terms, pad.widths)):
            if (before, after) != (0, 0):
                inner[axis] -= before
                inside = self._within(inner[axis], term(x.shape[axis]), inside)
        result = self.load(x, tuple(inner), inside, operand=operand)
        if inside is None or inside == mask:
            return result
        padding, steps = self.load(fill, (), mask), list(self._steps)
        is_zero = isinstance(zero := steps[padding], f.Literal) and not any(zero.data)
        if isinstance(read := steps[result], f.Load) and read.fill is None:
            if is_zero:
                return result
            if operand and value.dtype == INT8 and read.mask == inside and mask is None:
                return self.add(replace(read, fill=padding))  # its bytes then stay in their words
        return self._where(inside, result, padding)

    def _concat(self, value: Value, axis: int, position: Position, mask: int | None) -> int:
        result, at = None, position[axis]
        for part in value.inputs:
            inside = self._within(at, length := term(part.shape[axis]), mask)
            inner = (*position[:axis], 0 if length == 1 else at, *position[axis + 1 :])
            step = self.load(part, inner, inside)
            result = step if result is None or inside is None else self._where(inside, step, result)
            at -= length
        assert result is not None
        return result

    def _gather(self, value: Value, axis: int, position: Position, mask: int | None) -> int:
        x, *indices = value.inputs
        inner = self.looked_up(value, axis, indices, position, mask)
        result = self.load(x, inner, mask)
        needed = self.finish(()).behind(result)
        for at in inner[axis : axis + len(indices)]:
            # A broadcast ignores its index. Only a step that the result needs is ever run.
            if any(index.name not in needed for index in algebra.indices(at)):
                result = self._where(self.add(f.Within(at, 1, mask)), result, result)
        return result

    def looked_up(
        self,
        value: Value,
        axis: int,
        indices: Sequence[Value],
        position: Position,
        mask: int | None,
    ) -> Position:
        """Where `indices` lead in the first input of `value`, a gather or a scatter."""
        stop, picked = axis + indices[0].ndim, []
        for index, extent in zip(indices, terms(value.inputs[0].shape[axis:]), strict=False):
            raw = self.load(index, position[axis:stop], mask)
            is_safe = index.dtype == UINT8 and algebra.is_below(255, extent)
            flag = None if is_safe else self.slot(Flag(value, self._group.number))
            picked.append(algebra.of(Index(self.add(f.Checked(raw, extent, mask, flag)), extent)))
        return (*position[:axis], *picked, *position[stop:])


def _changes_nothing(cast: p.Cast, source: DType) -> bool:
    """A kernel computes 16-bit floats in float32."""
    is_single = dtypes.working(source) == dtypes.working(cast.dtype) == FLOAT32
    return is_single and (cast.dtype == FLOAT32 or not cast.rounds)


def _table(value: Value) -> tuple[int, ...]:
    array = at_hand(value) if value.folds and value.dtype in (UINT8, UINT32, INT32) else None
    is_short = array is not None and array.size <= _LONGEST_TABLE
    return tuple(array.reshape(-1).tolist()) if array is not None and is_short else ()


def _beneath(view: Value, position: Position) -> Position:
    """Where in its input `view` finds the element at `position`."""
    shape = terms(view.inputs[0].shape)
    inner = list(position[: len(shape)])
    match view.primitive:
        case p.Permute(axes):
            inner = [position[axes.index(axis)] for axis in range(len(axes))]
        case p.Broadcast():
            inner = [0 if size == 1 else at for size, at in zip(shape, position, strict=True)]
        case p.Stretch(axis, times):
            inner[axis] = algebra.divide(inner[axis], term(times))[0]
        case p.Slice(axis, start, step):
            inner[axis] = term(start) + inner[axis] * step
        case p.Window(axes, _, strides, dilations):
            for axis, stride, dilation, tap in zip(
                axes, strides, dilations, position[len(shape) :], strict=True
            ):
                inner[axis] = inner[axis] * stride + tap * dilation
    return tuple(inner)
