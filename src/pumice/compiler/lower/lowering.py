"""Turns each fused group into a template with its formula."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from pumice import ops
from pumice.compiler.lower import recurrences
from pumice.compiler.lower.formulas import Flag, FormulaWriter, Position, StoredTensor
from pumice.compiler.lower.fusion import UPDATES, Group
from pumice.compiler.lower.members import Members, domain_of
from pumice.compiler.lower.nodes import base, blocks_of, has_small_groups
from pumice.compiler.lower.products import Products
from pumice.compiler.lower.storage import Storage
from pumice.compiler.lower.transposes import transposed
from pumice.core import algebra, dtypes, sizes
from pumice.core.algebra import Index, Term, ravel, unravel
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.loops import Pick, Repeat
from pumice.graph.rewrite import substitute
from pumice.graph.value import Value, apply, in_order
from pumice.kernels import formula as f
from pumice.kernels.fourier import FftTemplate
from pumice.kernels.map import MapTemplate
from pumice.kernels.recurrence import LoopTemplate, State
from pumice.kernels.rows import RowsTemplate
from pumice.kernels.scan import ScanTemplate
from pumice.kernels.sort import SortTemplate
from pumice.kernels.template import Template
from pumice.kernels.users import KernelOperand, ParameterRole, UserKernel, UserTemplate, domains


@dataclass(frozen=True)
class Step:
    """One fused group, ready to build."""

    template: Template
    buffers: tuple[StoredTensor | Flag, ...]
    scalars: tuple[float, ...]
    nodes: tuple[Value, ...]
    """All that it computes, for reports."""
    writes: tuple[StoredTensor, ...]
    copies: StoredTensor | None = None
    """If it only copies a tensor for the next step to store over, that tensor."""
    extends: bool = False
    """Whether the copy is longer, and the next step fills the rest."""


@dataclass(frozen=True, eq=False)
class Loop:
    """A `Repeat`. Its buffers are its inputs, then the results at the positions in `picks`."""

    repeat: Repeat
    buffers: tuple[StoredTensor, ...]
    picks: tuple[int, ...]
    origin: str

    @property
    def writes(self) -> tuple[StoredTensor, ...]:
        return self.buffers[len(self.repeat.parameters) :]


def lower(
    groups: Sequence[Group], outputs: Sequence[Value], storage: Storage, lanes: int
) -> list[Step | Loop]:
    """Later groups go first, so that each stores only what is really read. `lanes` are a CPU's."""
    home = {member: group for group in groups for member in group.members}
    needed = {base(output) for output in outputs}
    templates: dict[Template, Template] = {}
    steps: list[Step | Loop] = []
    for group in reversed(groups):
        if needed.isdisjoint(group.members):
            continue
        primitive = group.anchor.primitive
        if isinstance(primitive, Repeat) and not group.is_one_kernel:
            steps.append(_loop(primitive, group))
            needed.update(map(base, group.anchor.inputs))
            continue
        results = _results(group.anchor) if isinstance(primitive, p.Launch) else group.members
        for old, new in [(None, None), *_overwritten(group.anchor)]:
            lowering, copied = _Lowering(group, home, storage, needed, lanes), None
            template = lowering.copy(old, new) if old and new else lowering.template()
            stored = {x.value: x for x in lowering.writer.slots if isinstance(x, StoredTensor)}
            if old and new and (whole := stored.get(base(_unextended(old, group.anchor)))):
                is_alike = whole.dtype == stored[new].dtype and not whole.value.folds
                copied = whole if is_alike else None
            needed.update(stored)
            steps.append(
                Step(
                    templates.setdefault(template, template),
                    tuple(lowering.writer.slots),
                    tuple(lowering.writer.scalars),
                    tuple({**lowering.writer.inlined, **dict.fromkeys(group.members)}),
                    tuple(stored[x] for x in results if x in stored),
                    copied,
                    bool(old and copied and _unextended(old, group.anchor) is not old),
                )
            )
    return steps[::-1]


def _results(launch: Value) -> list[Value]:
    """Those that nothing reads need memory too. An empty one gets one element."""
    results = enumerate(cast(p.Launch, launch.primitive).results)
    return [apply(Pick(i, () if 0 in x.shape else x.shape, x.dtype), launch) for i, x in results]


def _overwritten(anchor: Value) -> list[tuple[Value, Value]]:
    """An update or a user's kernel copies a tensor, and then stores over the copy."""
    if isinstance(anchor.primitive, p.Launch):
        pairs = zip(anchor.primitive.split(anchor.inputs)[1], _results(anchor), strict=True)
        return [(old, new) for old, new in pairs if old is not None]
    return [(anchor.inputs[0], anchor)] if isinstance(anchor.primitive, UPDATES) else []


def _unextended(old: Value, anchor: Value) -> Value:
    """The input that `anchor` appends to, along its first axis. If it does not, `old`."""
    match anchor.primitive, old.primitive:
        case p.UpdateSlice(starts), p.Pad(widths):
            x, tail = old.inputs[0], terms(anchor.inputs[1].shape)
            is_tail = terms(starts) == (*terms(x.shape[:1]), *[0] * (x.ndim - 1))
            wanted = [(0, tail[0]), *[(0, 0)] * (x.ndim - 1)]
            if is_tail and [*map(terms, widths)] == wanted and tail[1:] == terms(x.shape[1:]):
                return x if isinstance(base(x).primitive, p.Input) else old
    return old


def _loop(repeat: Repeat, group: Group) -> Loop:
    anchor, *picks = group.members
    tensors = (StoredTensor(base(value), value.dtype) for value in (*anchor.inputs, *picks))
    positions = (cast(Pick, pick.primitive).position for pick in picks)
    return Loop(repeat, tuple(tensors), tuple(positions), anchor.origin)


def _rows_of(x: Value, axes: Sequence[int]) -> tuple[list[Index], Term, Position]:
    """The domain of rows that run along `axes`, the row, and the position in `x`."""
    shape = terms(x.shape)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    folded = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    domain, (row, element) = domain_of(row=algebra.product(kept), element=algebra.product(folded))
    parts = zip(unravel(row, kept), unravel(element, folded), strict=True)
    return domain, row, tuple(outer + inner for outer, inner in parts)


class _Lowering:
    def __init__(
        self,
        group: Group,
        home: Mapping[Value, Group],
        storage: Storage,
        needed: set[Value],
        lanes: int,
    ) -> None:
        self.group, self.home, self.needed = group, home, needed
        self.writer, self.lanes = FormulaWriter(group, home, storage), lanes
        self.members = Members(group, self.writer, storage, needed)

    def template(self) -> Template:
        anchor, products = self.group.anchor, Products(self.members, self.lanes)
        match anchor.primitive:
            case p.Attention() as attention:
                return products.attention(anchor, attention)
            case p.Convolution() as conv if has_small_groups(anchor, self.lanes):
                return products.depthwise(anchor, conv)
            case p.Matmul() if blocks := blocks_of(anchor):
                return products.matvec(anchor, blocks)
            case p.Matmul() | p.Convolution():
                return products.matmul(anchor)
            case p.Reduce() as reduce:
                return self._rows(anchor, reduce)
            case p.Scan() as scan:
                return self._scan(anchor, scan)
            case p.Sort() as sort:
                return self._sort(anchor, sort)
            case p.Fourier():
                return self._fourier(anchor)
            case p.Scatter(axis, function):
                return self._scatter(anchor, axis, function)
            case p.UpdateSlice(starts):
                return self._update(anchor, terms(starts))
            case p.Launch() as launch:
                return self._launch(anchor, launch)
            case Repeat() as loop:
                return self._recurrence(anchor, loop)
        return self._map(anchor)

    def copy(self, source: Value, target: Value) -> Template:
        domain, (element,) = domain_of(element=algebra.product(terms(source.shape)))
        step = self.writer.load(source, unravel(element, terms(source.shape)))
        write = self.writer.write(target, element, step)
        return MapTemplate(self.writer.finish(domain), (write,))

    def _launch(self, anchor: Value, launch: p.Launch) -> UserTemplate:
        writer, kernel, operands = self.writer, cast(UserKernel, launch.kernel), []
        inputs, outputs = iter(anchor.inputs), zip(launch.results, _results(anchor), strict=True)
        for parameter in kernel.parameters:
            if parameter.role is ParameterRole.OUTPUT:
                result, value = next(outputs)
                slot = writer.slot(StoredTensor(value, value.dtype))
                operands.append(KernelOperand(terms(result.shape), (slot,)))
                continue
            shape = terms((x := next(inputs)).shape)
            axes, (flat,) = (
                [0 if i.extent in (0, 1) else algebra.of(i) for i in x] for x in domains(shape)
            )
            positions = tuple(axes), tuple(axes) if x.is_empty else unravel(flat, shape)
            operands.append(KernelOperand(shape, tuple(writer.load(x, at) for at in positions)))
        is_checked = kernel.is_checked or self.lanes > 0  # a bad index could end a CPU's process
        flags = (writer.slot(Flag(anchor, self.group.number)),) if is_checked else ()
        reports = tuple(writer.slot(StoredTensor(x, x.dtype)) for _, x in outputs)
        threads = Index("thread", sizes.term(sizes.product((*launch.groups, *kernel.group))))
        return UserTemplate(
            writer.finish([threads]), kernel, tuple(operands), terms(launch.groups), flags + reports
        )

    def _map(self, source: Value) -> MapTemplate:
        shape = terms(source.shape)
        domain, (element,) = domain_of(element=algebra.product(shape))
        if crossing := transposed(source, self.group, self.home):
            outer, lines, length = crossing.extents
            domain, position = domain_of(outer=outer, line=lines, element=length)
            element = crossing.offset(position)
        self.members.steps[self.group.anchor] = self.writer.load(source, unravel(element, shape))
        writes = self.members.write(lambda _: element)
        return MapTemplate(self.writer.finish(domain), tuple(writes.values()))

    def _recurrence(self, anchor: Value, loop: Repeat) -> LoopTemplate:
        writer, count = self.writer, sizes.term(recurrences.elements(loop))
        domain, (element, _) = domain_of(element=count, step=sizes.term(loop.count))

        def load(value: Value) -> int:
            offset = 0 if recurrences.is_uniform(value) else element
            return writer.load(value, unravel(offset, terms(value.shape)))

        given = list(zip(loop.parameters, anchor.inputs, strict=True))
        firsts = [load(first) for _, first in given[: loop.states]]
        carried = [state for state, _ in given[: loop.states]]
        writer.states = {state: writer.add(f.Accumulator(i)) for i, state in enumerate(carried)}
        results = substitute(loop.results, dict(given[loop.states :]))
        for value in in_order(results, lambda x: x.folds or x in self.home):
            if recurrences.is_pointwise(value, loop):  # in order, so that no load recurses far
                load(value)
        states = []
        for state, first, result in zip(carried, firsts, results, strict=True):
            following = writer.add(f.Convert(load(result), state.dtype, rounds=True))
            states.append(State(first, following, recurrences.is_uniform(state)))
        writes = []
        for pick in filter(self.needed.__contains__, self.group.members[1:]):
            position = cast(Pick, pick.primitive).position
            write = writer.write(pick, element, writer.states[carried[position]])
            if states[position].is_uniform:
                write = replace(write, offset=0, mask=writer.add(f.Within(element, 1, None)))
            writes.append(write)
        return LoopTemplate(writer.finish(domain), tuple(writes), states=tuple(states))

    def _scatter(self, anchor: Value, axis: int, function: str | None) -> MapTemplate:
        _, updates, chosen, *indices = anchor.inputs
        writer, shape = self.writer, terms(updates.shape)
        domain, (element,) = domain_of(element=algebra.product(shape))
        position = unravel(element, shape)
        mask = writer.load(chosen, position[axis : axis + chosen.ndim])
        target = ravel(writer.looked_up(anchor, axis, indices, position, mask), terms(anchor.shape))
        write = writer.write(anchor, target, writer.load(updates, position))
        if function:
            old = writer.add(f.Load(write.slot, target, mask))
            write = replace(write, value=writer.add(f.Apply(function, (old, write.value))))
        return MapTemplate(
            writer.finish(domain), (replace(write, mask=mask),), "scatter", bool(function)
        )

    def _update(self, anchor: Value, starts: Sequence[Term]) -> MapTemplate:
        update = anchor.inputs[1]
        domain, (element,) = domain_of(element=algebra.product(terms(update.shape)))
        position = unravel(element, terms(update.shape))
        target = ravel(map(operator.add, starts, position), terms(anchor.shape))
        write = self.writer.write(anchor, target, self.writer.load(update, position))
        return MapTemplate(self.writer.finish(domain), (write,), "update")

    def _sort(self, anchor: Value, sort: p.Sort) -> SortTemplate:
        (x,) = anchor.inputs
        domain, _, position = _rows_of(x, [sort.axis])
        value = self.writer.load(x, position)
        write = self.writer.write(
            anchor, ravel(position, terms(x.shape)), self.writer.add(f.Accumulator(0))
        )
        return SortTemplate(
            self.writer.finish(domain), value, x.dtype, sort.descending, sort.gives_values, (write,)
        )

    def _fourier(self, anchor: Value) -> FftTemplate:
        writer, length, dtype = self.writer, int(anchor.shape[-2]), dtypes.working(anchor.dtype)
        shape = (sizes.product(anchor.shape[:-2]), length, 2)
        domain, position = domain_of(row=sizes.term(shape[0]), element=length, part=2)
        value = writer.load(ops.reshape(anchor.inputs[0], shape), tuple(position))
        circle = np.exp(-2j * np.pi * np.arange(length) / length)
        roots = writer.slot(
            StoredTensor(ops.constant(circle.view(np.float64).astype(dtype)), dtype)
        )
        write = writer.write(anchor, ravel(position, terms(shape)), writer.add(f.Accumulator(0)))
        return FftTemplate(writer.finish(domain), value, roots, length, (write,))

    def _scan(self, anchor: Value, scan: p.Scan) -> ScanTemplate:
        domain, _, position = _rows_of(anchor, [scan.axis])
        value, *starts = (self.writer.load(x, position) for x in anchor.inputs)
        self.members.steps[anchor] = self.members.fold(anchor, scan.function, value)
        writes = tuple(self.members.write(lambda _: ravel(position, terms(anchor.shape))).values())
        return ScanTemplate(
            self.writer.finish(domain), self.members.folds[0], next(iter(starts), None), writes
        )

    def _rows(self, anchor: Value, reduce: p.Reduce) -> RowsTemplate:
        group, (x,) = self.group, anchor.inputs
        domain, row, position = _rows_of(x, reduce.axes)
        for value in (anchor, *group.beside):
            function = cast(p.Reduce, value.primitive).function
            element = self.writer.load(value.inputs[0], position)
            if isinstance(value.primitive, p.Deviations):  # a shift keeps a running mean precise
                start = tuple(0 if i in reduce.axes else at for i, at in enumerate(position))
                first = self.writer.load(value.inputs[0], start)
                element = self.writer.add(f.Apply("subtract", (element, first)))
            self.members.steps[value] = self.members.fold(value, function, element)
        offset = ravel(position, terms(x.shape))

        def offset_of(value: Value) -> Term:
            is_row = value in group.members and value not in group.per_element
            return row if is_row else offset

        writes = self.members.write(offset_of)
        return RowsTemplate(
            self.writer.finish(domain),
            tuple(self.members.folds),
            tuple(write for member, write in writes.items() if member not in group.per_element),
            tuple(write for member, write in writes.items() if member in group.per_element),
            name="rows" if group.per_element else "reduce",
        )
