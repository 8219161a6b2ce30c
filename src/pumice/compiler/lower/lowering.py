"""Turns each fused group into a template with its formula."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from pumice import ops
from pumice.compiler.lower import recurrences
from pumice.compiler.lower.formulas import Flag, FormulaWriter, Position, StoredTensor
from pumice.compiler.lower.fusion import UPDATES, Group
from pumice.compiler.lower.nodes import base, blocks_of, has_small_groups, is_thin
from pumice.compiler.lower.storage import Storage
from pumice.compiler.lower.strips import in_strips
from pumice.compiler.lower.transposes import transposed
from pumice.core import algebra, dtypes, sizes
from pumice.core.algebra import Index, Term, ravel, unravel
from pumice.core.sizes import terms
from pumice.graph import primitives as p
from pumice.graph.loops import Pick, Repeat
from pumice.graph.rewrite import substitute
from pumice.graph.value import Value, apply, identity, in_order
from pumice.kernels import depthwise
from pumice.kernels import formula as f
from pumice.kernels.attention.template import FlashAttentionTemplate
from pumice.kernels.fourier import FftTemplate
from pumice.kernels.map import MapTemplate
from pumice.kernels.matmul.matvec import MatvecTemplate
from pumice.kernels.matmul.template import MatmulTemplate
from pumice.kernels.recurrence import LoopTemplate, State
from pumice.kernels.rows import RowsTemplate
from pumice.kernels.scan import ScanTemplate
from pumice.kernels.sort import SortTemplate
from pumice.kernels.template import Template
from pumice.kernels.totals import Fold
from pumice.kernels.users import KernelOperand, ParameterRole, UserKernel, UserTemplate, domains
from pumice.lang.mma.tiles import Method
from pumice.ops.nn.windows import patches

_LEAST_TILED_WINDOW = 256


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


def _axes(**extents: Term) -> tuple[list[Index], list[Term]]:
    """A domain, and the position in it. An axis of extent 1 has none but 0."""
    domain = [Index(name, extent) for name, extent in extents.items()]
    return domain, [0 if index.extent == 1 else algebra.of(index) for index in domain]


def _rows_of(x: Value, axes: Sequence[int]) -> tuple[list[Index], Term, Position]:
    """The domain of rows that run along `axes`, the row, and the position in `x`."""
    shape = terms(x.shape)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    folded = tuple(size if axis in axes else 1 for axis, size in enumerate(shape))
    domain, (row, element) = _axes(row=algebra.product(kept), element=algebra.product(folded))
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
        self.group, self.home, self.storage, self.needed = group, home, storage, needed
        self.writer, self.lanes = FormulaWriter(group, home, storage), lanes
        self.steps: dict[Value, int] = {}
        self.folds: list[Fold] = []

    def template(self) -> Template:
        anchor = self.group.anchor
        match anchor.primitive:
            case p.Attention() as attention:
                return self._attention(anchor, attention)
            case p.Convolution() as conv if has_small_groups(anchor, self.lanes):
                return self._depthwise(anchor, conv)
            case p.Matmul() if blocks := blocks_of(anchor):
                return self._matvec(anchor, blocks)
            case p.Matmul() | p.Convolution():
                return self._matmul(anchor)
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
        domain, (element,) = _axes(element=algebra.product(terms(source.shape)))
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
        is_checked = (
            kernel.is_checked or self.lanes > 0
        )  # on a CPU, a bad index could end the process
        flags = (writer.slot(Flag(anchor, self.group.number)),) if is_checked else ()
        reports = tuple(writer.slot(StoredTensor(x, x.dtype)) for _, x in outputs)
        threads = Index("thread", sizes.term(sizes.product((*launch.groups, *kernel.group))))
        return UserTemplate(
            writer.finish([threads]), kernel, tuple(operands), terms(launch.groups), flags + reports
        )

    def _map(self, source: Value) -> MapTemplate:
        shape = terms(source.shape)
        domain, (element,) = _axes(element=algebra.product(shape))
        if crossing := transposed(source, self.group, self.home):
            outer, lines, length = crossing.extents
            domain, position = _axes(outer=outer, line=lines, element=length)
            element = crossing.offset(position)
        self.steps[self.group.anchor] = self.writer.load(source, unravel(element, shape))
        writes = self._members(lambda _: element)
        return MapTemplate(self.writer.finish(domain), tuple(writes.values()))

    def _recurrence(self, anchor: Value, loop: Repeat) -> LoopTemplate:
        writer, count = self.writer, sizes.term(recurrences.elements(loop))
        domain, (element, _) = _axes(element=count, step=sizes.term(loop.count))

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
        domain, (element,) = _axes(element=algebra.product(shape))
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
        domain, (element,) = _axes(element=algebra.product(terms(update.shape)))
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
        domain, position = _axes(row=sizes.term(shape[0]), element=length, part=2)
        value = writer.load(ops.reshape(anchor.inputs[0], shape), tuple(position))
        circle = np.exp(-2j * np.pi * np.arange(length) / length)
        roots = writer.slot(
            StoredTensor(ops.constant(circle.view(np.float64).astype(dtype)), dtype)
        )
        write = writer.write(anchor, ravel(position, terms(shape)), writer.add(f.Accumulator(0)))
        return FftTemplate(writer.finish(domain), value, roots, length, (write,))

    def _members(self, offset_of: Callable[[Value], Term]) -> dict[Value, f.Write]:
        """Compute every member at its row-major offset, and write those that are needed."""
        for member in self.group.members:
            if member in self.steps:
                continue
            folded = isinstance(member.primitive, p.Reduce)
            spot = member.inputs[0] if folded else member
            position = unravel(offset_of(base(spot)), terms(spot.shape))
            operands = [self._operand(operand, position) for operand in member.inputs]
            if isinstance(member.primitive, p.Reduce):
                self.steps[member] = self._fold(member, member.primitive.function, *operands)
            else:
                self.steps[member] = self.writer.operation(member.primitive, operands)
        stored = (member for member in self.group.members if member in self.needed)
        return {m: self.writer.write(m, offset_of(m), self.steps[m]) for m in stored}

    def _operand(self, operand: Value, position: Position) -> int:
        member = base(operand)
        if isinstance(member.primitive, p.Broadcast) and member not in self.steps:
            member = base(member.inputs[0])  # fusion lets only a row's result spread like this
        return self.steps[member] if member in self.steps else self.writer.load(operand, position)

    def _fold(self, value: Value, function: str, step: int) -> int:
        dtype = dtypes.working(value.dtype)
        is_sum = value.primitive.name in ("sum", "deviations") and dtypes.is_float(dtype)
        is_compensated = is_sum and self.storage.is_exact
        fold = Fold(function, step, identity(function, dtype), dtype, is_compensated)
        self.folds.append(replace(fold, is_variance=isinstance(value.primitive, p.Deviations)))
        return self.writer.add(f.Accumulator(len(self.folds) - 1))

    def _scan(self, anchor: Value, scan: p.Scan) -> ScanTemplate:
        domain, _, position = _rows_of(anchor, [scan.axis])
        value, *starts = (self.writer.load(x, position) for x in anchor.inputs)
        self.steps[anchor] = self._fold(anchor, scan.function, value)
        writes = tuple(self._members(lambda _: ravel(position, terms(anchor.shape))).values())
        return ScanTemplate(
            self.writer.finish(domain), self.folds[0], next(iter(starts), None), writes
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
            self.steps[value] = self._fold(value, function, element)
        offset = ravel(position, terms(x.shape))

        def offset_of(value: Value) -> Term:
            is_row = value in group.members and value not in group.per_element
            return row if is_row else offset

        writes = self._members(offset_of)
        return RowsTemplate(
            self.writer.finish(domain),
            tuple(self.folds),
            tuple(write for member, write in writes.items() if member not in group.per_element),
            tuple(write for member, write in writes.items() if member in group.per_element),
            name="rows" if group.per_element else "reduce",
        )

    def _attention(self, anchor: Value, attention: p.Attention) -> FlashAttentionTemplate:
        writer, ((*factors, values), further, ends) = self.writer, attention.split(anchor.inputs)
        *leading, rows, k_size = terms(factors[0].shape)
        count, features = terms((factors[1].shape[-1], values.shape[-1]))
        extents = {"row": rows, "column": count, "k": k_size, "feature": features}
        domain, (b, m, n, k, feature) = _axes(batch=algebra.product(leading), **extents)
        *outer, head = batch = unravel(b, tuple(leading))
        places = zip(
            (*factors, values), [*[(m, k), (k, n)] * attention.products, (n, feature)], strict=True
        )
        *multiplied, value = (writer.load(x, (*batch, *at), operand=True) for x, at in places)
        ranges = tuple(writer.load(x, (*batch, m, 0)) for x in ends)
        leaves = [writer.add(f.Accumulator(i)) for i in range(attention.products)]
        leaves += [writer.load(x, (*batch, m, n)) for x in further]

        def written(score: p.Steps) -> int:
            known = list(leaves)
            for primitive, operands in score.steps:
                known.append(writer.operation(primitive, [known[i] for i in operands]))
            return known[score.result]

        score, plain = (
            written(attention.score),
            written(attention.plain) if attention.plain else None,
        )
        saved = [x for x in self.group.members if isinstance(x.primitive, p.RowStatistics)]
        self.steps |= dict.fromkeys([anchor, *saved], leaves[0])
        middle = (m, head) if attention.joins_heads else (head, m)
        writes = self._members(lambda _: ravel((*outer, *middle, feature), terms(anchor.shape)))
        statistics = tuple(
            writer.write(x, ravel((*batch, m, i), terms(x.shape)), writer.add(f.Accumulator(i)))
            for x, i in itertools.product([x for x in saved if writes.pop(x, None)], (0, 1))
        )
        method = self.storage.method(*(x.dtype for x in (*factors, values)))
        rounds = method is Method.FP16 and self.storage.is_half(anchor.dtype)
        return FlashAttentionTemplate(
            writer.finish(domain),
            tuple(multiplied),
            value,
            score,
            plain,
            tuple(writes.values()),
            method,
            Method.FP16 if rounds else Method.BF16X3,
            attention.zeros,
            ranges,
            statistics,
        )

    def _widened(self, pair: tuple[int, int], product: Value) -> tuple[int, int]:
        """Its operands in the dtype of its sums."""
        if product.dtype == product.inputs[0].dtype:
            return pair
        left, right = (self.writer.add(f.Convert(x, product.dtype, rounds=False)) for x in pair)
        return left, right

    def _depthwise(self, anchor: Value, conv: p.Convolution) -> depthwise.DepthwiseTemplate:
        (x, weights), window, writer = anchor.inputs, conv.window, self.writer
        (*lines, columns, channels), (*rows, taps) = terms(anchor.shape), window.extents
        depth, features = int(weights.shape[-2]), int(anchor.shape[-1]) // conv.groups
        extents = {"line": algebra.product(lines), "column": columns, "row": algebra.product(rows)}
        domain, (line, column, row, tap, k, n) = _axes(**extents, tap=taps, k=depth, n=channels)
        place, offset = (*unravel(line, (*lines,)), column), (*unravel(row, (*rows,)), tap)
        channel = algebra.divide(n, features)[0] * depth + k
        picture = writer.load(apply(window, x), (*place, channel, *offset), operand=True)
        weight = writer.load(weights, (*offset, k, n), operand=True)
        pair = self._widened((picture, weight), anchor)
        self.steps[anchor] = writer.add(f.Accumulator(0))
        writes = tuple(self._members(lambda _: ravel((*place, n), terms(anchor.shape))).values())
        along = window.strides[-1], window.dilations[-1]
        return depthwise.DepthwiseTemplate(
            writer.finish(domain), *pair, writes, dtypes.working(anchor.dtype), *along, features
        )

    def _matvec(self, anchor: Value, blocks: p.Unpack) -> MatvecTemplate:
        (left, right), writer, squared = _as_matrices(anchor), self.writer, None
        (batch, rows, _), (_, k_size, columns) = terms(left.shape), terms(right.shape)
        domain, (b, m, n, k) = _axes(batch=batch, row=rows, column=columns, k=k_size)
        pair = writer.load(left, (b, m, k)), writer.load(right, (b, k, n))
        self.steps[anchor] = writer.add(f.Accumulator(0))
        for member in self.group.members:
            if isinstance(member.primitive, p.RowSquares):
                squared = writer.load(ops.reshape(member.inputs[0], left.shape), (b, m, k))
                self.steps[member] = writer.add(f.Accumulator(1))
        writes = tuple(self._members(lambda _: ravel((b, m, n), (batch, rows, columns))).values())
        is_coarse = blocks.is_coarse and not self.storage.is_exact
        return MatvecTemplate(writer.finish(domain), *pair, squared, writes, is_coarse)

    def _matmul(self, anchor: Value) -> MatmulTemplate | RowsTemplate:
        left, right = _as_matrices(anchor)
        (batch, rows, k_size), columns = terms(left.shape), sizes.term(right.shape[-1])
        is_conv = isinstance(anchor.primitive, p.Convolution)
        order = (1, 0, 2) if is_conv else (0, 1, 2)  # a convolution's groups lie inside its rows
        shape = tuple((batch, rows, columns)[axis] for axis in order)
        depth = 4 if self.storage.method(left.dtype) is Method.INT8 else 1
        strips = in_strips(right, self.lanes, depth) if self.lanes and right.folds else None
        is_packed = strips is not None and strips.folds  # it does not if padding makes up most
        few_rows, few_columns = is_thin(rows) and not is_packed, is_thin(columns)
        method, dtype = self.storage.method(left.dtype), dtypes.working(anchor.dtype)

        def operands(b: Term, m: Term, n: Term, k: Term, k_major: bool) -> tuple[int, int]:
            def load_left() -> int:
                return self.writer.load(left, (b, m, k), operand=True)

            def load_right() -> int:
                if k_major and right.folds:  # weights are packed as the kernel walks them
                    return self.writer.load(ops.transpose(right), (b, n, k), operand=True)
                if is_conv and right.folds:  # the filters of neighbouring groups, side by side
                    return self.writer.load(ops.permute(right, (1, 0, 2)), (k, b, n), operand=True)
                return self.writer.load(right, (b, k, n), operand=True)

            # The larger one is read first, since the first read decides how threads are laid out.
            return (load_right(), load_left()) if few_rows else (load_left(), load_right())

        if is_conv and batch == 1 and method in (Method.FP16, Method.INT8):
            # Each column would read every window again, which takes longer than a padded tile.
            few_columns &= columns == 1 or not algebra.is_below(_LEAST_TILED_WINDOW, k_size)
        if few_rows or few_columns or dtype.itemsize < 4 or dtype.kind == "u":
            domain, (row, k) = _axes(row=algebra.product(shape), element=k_size)
            b, m, n = (unravel(row, shape)[axis] for axis in order)
            pair = self._widened(operands(b, m, n, k, k_major=batch == 1), anchor)
            self.steps[anchor] = self._fold(
                anchor, "add", self.writer.add(f.Apply("multiply", pair))
            )
            writes = tuple(self._members(lambda _: row).values())
            return RowsTemplate(self.writer.finish(domain), tuple(self.folds), writes, (), "matvec")

        domain, (b, m, n, k) = _axes(batch=batch, row=rows, column=columns, k=k_size)
        if strips and is_packed:
            (strip, lane), (step, byte) = algebra.divide(n, self.lanes), algebra.divide(k, depth)
            own = (left, (b, m, k)), (strips, (b, strip, step, lane, byte))
            pair = self.writer.load(*own[0], operand=True), self.writer.load(*own[1], operand=True)
        else:
            pair = operands(b, m, n, k, k_major=method is not Method.REGISTERS)
        self.steps[anchor] = self.writer.add(f.Accumulator(0))
        offset = ravel([(b, m, n)[axis] for axis in order], shape)
        writes = tuple(self._members(lambda _: offset).values())
        return MatmulTemplate(
            self.writer.finish(domain),
            *pair,
            writes,
            dtype,
            method,
            anchor.primitive.name,
            is_packed,
        )


def _as_matrices(matmul: Value) -> tuple[Value, Value]:
    """Views of the operands as [batch, rows, K] and [batch, K, columns]."""
    left, right = matmul.inputs
    if not isinstance(matmul.primitive, p.Convolution):
        batch = (sizes.product(left.shape[:-2]),)
        return ops.reshape(left, batch + left.shape[-2:]), ops.reshape(
            right, batch + right.shape[-2:]
        )
    groups, k_size = matmul.primitive.groups, sizes.product(right.shape[:-1])
    filters = ops.reshape(right, (k_size, groups, right.shape[-1] // groups))
    return patches(left, matmul.primitive), ops.permute(filters, (1, 0, 2))
