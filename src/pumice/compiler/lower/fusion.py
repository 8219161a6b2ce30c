"""Groups the nodes of a graph into kernels.

A node that combines many elements anchors a group. An elementwise node joins the epilogue of the
latest group that it depends on, if it needs that group's values only at its own position. Any other
node is inlined: each kernel that uses it computes it while loading. An inlined node that would be
too costly to repeat is materialised, as the anchor of a group of its own. Groups are numbered as
they are made, and depend only on earlier ones, so there are no cycles to look for.

Weights that are decoded from a smaller form are always inlined, so that they stay small.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from pumice.compiler.lower import recurrences
from pumice.compiler.lower.nodes import (
    base,
    blocks_of,
    factors,
    has_small_groups,
    is_matmul,
    is_scalar,
    is_stored,
    is_thin,
    matvec_weights,
    source,
)
from pumice.compiler.options import Options
from pumice.core import algebra, sizes
from pumice.core.dtypes import FLOAT16, FLOAT32
from pumice.core.features import Features
from pumice.graph import primitives as p
from pumice.graph.loops import Pick, Repeat
from pumice.graph.rewrite import nodes
from pumice.graph.value import Value, is_plain_view

UPDATES = p.Scatter | p.UpdateSlice
"""These store over their first input, or over a copy of it."""
_CLOSED = p.Sort | p.Fourier | UPDATES | p.Launch | Repeat  # anchors that nothing joins
_MOST_INLINED = 40  # nodes in one load
_MOST_IN_GROUP = 160
_MOST_IN_PASSES = 240  # each reduction of a kernel computes again all that comes before it
_MOST_REPEATED = 4  # operations that several consumers may each compute
_MOST_RESHAPES = 4  # each can multiply the size of an index expression
_MOST_BESIDE = 1 << 14  # elements, which take less time to read than a dispatch
_FEW_QUERIES = 16
_RECENT = 4  # the groups among which a reduction looks for its like
LONGEST_ROW = 16384  # a longer row is not left to one workgroup, unless there are many
_LONGEST_COLUMN = 1024  # the same, where rows lie side by side in memory


def _scales(value: Value) -> dict[Value, Value]:
    """A thin matmul's operands that are a constant multiple, each with what it is one of.

    Such a matmul waits for memory, and multiplies meanwhile.
    """
    sides = sizes.terms(value.shape[-2:]) if isinstance(value.primitive, p.Matmul) else ()
    found = {}
    for operand in map(source, value.inputs if any(map(is_thin, sides)) else ()):
        others = [x for x in operand.inputs if not is_scalar(source(x))]
        if operand.primitive == p.Elementwise("multiply") and len(others) == 1:
            found[operand] = others[0]
    return found


def _reread(matmul: Value) -> Sequence[Value]:
    """The operands that each tile reads again. Attention reads a few queries only once."""
    own, rows = matmul.primitive, sizes.term(matmul.inputs[0].shape[-2])
    is_one_tile = isinstance(own, p.Attention) and isinstance(rows, int) and rows <= _FEW_QUERIES
    return factors(matmul)[is_one_tile:]


def _used(value: Value) -> Sequence[Value]:
    """Its inputs, but for those that only say which kernel computes it."""
    if isinstance(value.primitive, p.RowSquares):
        return value.inputs[:1]
    return () if isinstance(value.primitive, p.RowStatistics) else value.inputs


def _is_elementwise(value: Value) -> bool:
    return isinstance(value.primitive, p.Elementwise | p.Cast | p.Bitcast)


def _widens(value: Value) -> bool:
    is_cast = isinstance(value.primitive, p.Cast)
    return is_cast and (value.inputs[0].dtype, value.dtype) == (FLOAT16, FLOAT32)


def _operations(value: Value) -> int:
    if isinstance(value.primitive, p.Random):
        return _MOST_REPEATED
    return int(not (is_plain_view(value) or isinstance(value.primitive, p.Sizes)))


@dataclass(eq=False)
class Group:
    number: int
    anchor: Value
    members: list[Value]
    reads: set[Value]
    size: int
    open_uses: dict[Value, int]
    """For each member that may have to be stored, its uses from outside the group."""
    per_element: set[Value] = field(default_factory=set)
    """The members of a reduction's group that have the size of its input, not of its result."""
    only_reduced: set[Value] = field(default_factory=set)
    """The members that feed nothing but reductions."""
    beside: list[Value] = field(default_factory=list)
    """The reductions among the members that, like the anchor, need no other member."""
    repeated: int = 0
    """The nodes that its later reductions compute again."""
    is_one_kernel: bool = True
    """Otherwise it is a loop whose body is a plan of its own."""


@dataclass
class _Load:
    """What it takes to compute some values where they are used."""

    reads: set[Value] = field(default_factory=set)
    latest: int = -1
    size: int = 0
    operations: int = 0
    reshapes: int = 0


def fuse(outputs: Sequence[Value], device: Features, options: Options) -> list[Group]:
    """Without `optimize`, only views are fused."""
    return _Fuser(outputs, device, options).groups


class _Fuser:
    def __init__(self, outputs: Sequence[Value], device: Features, options: Options) -> None:
        self.device, self.optimize, self.general = device, options.optimize, options.general
        self.budget = device.max_bindings - 1  # one is kept for the scratch of a split
        self.groups: list[Group] = []
        self.home: dict[Value, Group] = {}
        self.outputs = {base(output) for output in outputs}
        order = [v for v in nodes(outputs) if base(v) is v and not is_stored(v) and not v.folds]
        users: dict[Value, list[Value]] = defaultdict(list)
        for value in order:
            for operand in _used(value):
                users[base(operand)].append(value)
        self.uses = {value: len(users[value]) + (value in self.outputs) for value in order}
        self.only_reduced: set[Value] = set()
        for value in reversed(order):
            if value not in self.outputs and all(map(self._only_reduces, users[value])):
                self.only_reduced.add(value)
        self.late_casts = {
            value
            for value in filter(_widens, order)
            if any(x in self.only_reduced or not _is_elementwise(x) for x in users[value])
        }
        """Those whose results would be stored. Their narrower inputs are, in their place."""
        self.ends: dict[Value, Value] = {}
        """For each node, where all its uses have met again, if only elementwise ones lead there."""
        for value in reversed(order):
            ends = {self.ends[x] if _is_elementwise(x) else value for x in users[value]}
            self.ends[value] = ends.pop() if len(ends) == 1 and value not in self.outputs else value
        self.scales = {
            scaled: plain
            for value in order
            for scaled, plain in _scales(value).items()
            if self.uses.get(scaled) == 1
        }
        self.saving = {x.inputs[-1] for x in order if isinstance(x.primitive, p.RowStatistics)}
        self.squared = {
            x.inputs[1]: x.inputs[0] for x in order if isinstance(x.primitive, p.RowSquares)
        }
        self.decoded: set[Value] = set()
        self.overwritten: set[Value] = set()
        for value in order:
            self._visit(value)
        for group in self.groups:
            group.only_reduced = self.only_reduced.intersection(group.members)

    def _only_reduces(self, user: Value) -> bool:
        reduces = isinstance(user.primitive, p.Reduce)
        return reduces or (_is_elementwise(user) and user in self.only_reduced)

    def _visit(self, value: Value) -> None:
        if isinstance(value.primitive, Pick | p.RowStatistics | p.RowSquares):
            self.home[value] = self.home[value.inputs[-1]]
            self.home[value].members.append(value)
            return
        self._read_before_updates(value)
        if self._decodes(value):
            self.decoded.add(value)
            if matvec_weights(value):
                return
        elif isinstance(value.primitive, Repeat):
            self._add_loop(value, value.primitive)
            return
        elif isinstance(value.primitive, p.Launch):
            self._add_launch(value, value.primitive)
            return
        elif blocks_of(value):  # a workgroup computes the rows once, whatever leads to them
            if value in self.squared:
                self._materialize_source(self.squared[value], unless_below=0)
        elif is_matmul(value):
            for operand in _reread(value):
                self._materialize_source(operand, unless_below=0)
            if self._reads_in_place(value) and self._is_turned(value.inputs[0]):
                self._materialize(base(value.inputs[0]))
            if isinstance(value.primitive, p.Convolution) and self._is_scattered(
                base(value.inputs[1])
            ):
                self._materialize(base(value.inputs[1]))
        elif isinstance(value.primitive, p.Broadcast | p.Stretch | p.Window | p.Gather):
            self._materialize_source(value.inputs[0], unless_below=2)
        if self.optimize and self._join(value):
            return
        groups, load = len(self.groups), self._fit(value)
        if self.optimize and len(self.groups) > groups and self._join(value):
            return
        if self.optimize and isinstance(value.primitive, p.Reduce) and self._fold_beside(value):
            return
        is_shared = self.uses[value] > 1 and self.ends[value] is value
        is_costly = is_shared and load.operations >= _MOST_REPEATED
        if (
            is_matmul(value)
            or isinstance(value.primitive, p.Reduce | p.Scan | _CLOSED)
            or value in self.outputs
            or (is_costly and value not in self.decoded)
            or not (self.optimize or is_plain_view(value))
        ):
            self._materialize(value)

    def _read_before_updates(self, value: Value) -> None:
        """What reads a tensor's old elements gets a kernel of its own, which can run first."""
        operands = value.inputs
        if isinstance(value.primitive, UPDATES):
            old, *_ = operands
            if not self._is_inlined(base(old)) and not old.folds:
                self.overwritten.add(base(old))
                operands = operands[1:]
        if not self.overwritten or is_plain_view(value):
            return
        for operand in map(base, operands):
            if isinstance(operand.primitive, p.Broadcast):
                operand = base(operand.inputs[0])
            is_inlined = self._is_inlined(operand) and operand not in self.decoded
            if is_inlined and not self.overwritten.isdisjoint(self._load([operand]).reads):
                self._materialize(operand)

    def _add_loop(self, value: Value, loop: Repeat) -> None:
        def materialize(operands: Iterable[Value]) -> None:
            for operand in map(base, operands):
                if self._is_inlined(operand):
                    self._materialize(operand)

        materialize(
            x for i, x in enumerate(value.inputs) if i >= loop.states or self._load([x]).operations
        )
        own = recurrences.own_buffers(loop) if self.optimize else None
        is_one_kernel = own is not None and own + len(self._load(value.inputs).reads) < self.budget
        materialize(() if is_one_kernel else value.inputs)
        self._materialize(value)
        self.home[value].is_one_kernel = is_one_kernel

    def _add_launch(self, value: Value, launch: p.Launch) -> None:
        """A user's kernel may read an element many times, and so takes what a matmul does."""
        inputs = launch.split(value.inputs)[0]
        for operand in inputs:
            self._materialize_source(operand, unless_below=0)
        for operand in map(base, inputs):
            is_crowded = len(self._load(inputs).reads) + len(launch.results) > self.budget
            if is_crowded and self._is_inlined(operand) and len(self._load([operand]).reads) > 1:
                self._materialize(operand)
        self._materialize(value)

    def _decodes(self, value: Value) -> bool:
        if isinstance(value.primitive, p.Unpack):
            if self._is_inlined(base(value.inputs[0])):
                self._materialize(base(value.inputs[0]))
            return True
        if isinstance(value.primitive, p.OptimizationBarrier):
            if value.primitive.is_coded:
                self._materialize_source(value.inputs[0], unless_below=0)
            return value.primitive.is_coded or value.inputs[0].footprint is not None
        if isinstance(value.primitive, p.Gather) and base(value.inputs[0]) in self.decoded:
            for index in value.inputs[1:]:
                self._materialize_source(index, unless_below=0)
            return True
        others = [operand for operand in value.inputs if base(operand) not in self.decoded]
        is_cheap = _is_elementwise(value) or isinstance(value.primitive, p.View)
        are_fixed = all(source(operand).footprint is not None for operand in others)
        return is_cheap and len(others) < len(value.inputs) and are_fixed

    # Inlined nodes

    def _is_inlined(self, value: Value) -> bool:
        return value not in self.home and not is_stored(value) and not is_scalar(value)

    def _is_scattered(self, filters: Value) -> bool:
        """Filters that change between calls lie as the user has them, with their taps innermost."""
        return self._is_inlined(filters) and filters not in self.decoded and is_plain_view(filters)

    def _reads_in_place(self, conv: Value) -> bool:
        """Whether a CPU takes vectors of its channels straight from its input."""
        if not (self.device.lanes and isinstance(conv.primitive, p.Convolution)):
            return False
        channels, features = sizes.terms(conv.inputs[1].shape[-2:])
        is_narrow = is_thin(features) and not is_thin(channels)
        return is_narrow or has_small_groups(conv, self.device.lanes)

    def _is_turned(self, x: Value) -> bool:
        """Whether neighbours along its last axis lie apart. A CPU would gather each of them."""
        while self._is_inlined(x := base(x)) and is_plain_view(x):
            if isinstance(x.primitive, p.Permute):
                return x.primitive.axes[-1] != x.ndim - 1
            x = x.inputs[0]
        return False

    def _is_stored_number(self, value: Value) -> bool:
        """Whether `value` is, or repeats, one element of memory. That costs a kernel nothing."""
        if isinstance(value.primitive, p.Broadcast):
            value = base(value.inputs[0])
        source = base(value.inputs[0]) if isinstance(value.primitive, p.Slice) else value
        return sizes.fixed_count(value.shape) == 1 and not self._is_inlined(source)

    def _load(self, values: Iterable[Value]) -> _Load:
        """A node counts once for each way through views that leads to it."""
        load, seen = _Load(), set[tuple[Value, Hashable]]()
        pending: list[tuple[Value, Hashable, int]] = [(value, None, 0) for value in values]
        while pending:
            view, way, reshapes = pending.pop()
            value = base(view)
            if (view, way) in seen:
                continue
            seen.add((view, way))
            if not self._is_inlined(value):
                load.reads.update(() if is_scalar(value) else (value,))
                if value in self.home:
                    load.latest = max(load.latest, self.home[value].number)
                continue
            reshapes += value is not view
            if not self._is_stored_number(value):
                load.size += 1
                load.reshapes = max(load.reshapes, reshapes)
            load.operations += _operations(value)
            if isinstance(value.primitive, p.Gather):
                load.reads.add(value)  # stands for its out-of-range flag
            way = way if value is view and _is_elementwise(value) else (way, view)
            pending += ((operand, way, reshapes) for operand in value.inputs)
        return load

    def _fit(self, value: Value) -> _Load:
        """Materialise inputs of `value`, the largest first, until it fits into one load."""
        while True:
            load = self._load(value.inputs)
            operands = value.inputs[:1] if blocks_of(value) else value.inputs
            inlined = [v for v in map(base, operands) if self._is_inlined(v)]
            if not inlined or (
                len(load.reads) + 2 <= self.budget
                and load.size < _MOST_INLINED
                and load.reshapes < _MOST_RESHAPES
            ):
                return load
            self._materialize(max(inlined, key=lambda operand: self._load([operand]).size))

    def _materialize_source(self, value: Value, unless_below: int) -> None:
        while self._is_inlined(value := base(value)) and (
            is_plain_view(value) or _widens(value) or value in self.scales
        ):
            value = self.scales.get(value, value.inputs[0])
        if not self._is_inlined(value) or value in self.decoded:
            return
        if self._load([value]).operations >= unless_below:
            self._materialize(value)

    def _materialize(self, value: Value) -> None:
        self._fit(value)  # what it is made of may have been materialised since, as a buffer
        load = self._load([value, self.squared.get(value, value)])
        load.reads |= self.saving & {value}  # which stands for its statistics
        group = Group(
            len(self.groups), value, [value], load.reads, load.size, {value: self.uses[value]}
        )
        self.groups.append(group)
        self.home[value] = group

    # Members

    def _join(self, value: Value) -> bool:
        is_reduce = isinstance(value.primitive, p.Reduce)
        if isinstance(value.primitive, p.Deviations) or not (is_reduce or _is_elementwise(value)):
            return False
        if value in self.scales and base(self.scales[value]) in self.outputs:
            return False  # or both would be stored
        latest = self._load(value.inputs).latest
        if latest < 0 or isinstance(self.groups[latest].anchor.primitive, _CLOSED):
            return False
        group = self.groups[latest]
        if value in self.late_casts and is_matmul(group.anchor):
            return False
        found = {operand: self._member(group, operand) for operand in value.inputs}
        inside = [member for operand in value.inputs if (member := found[operand]) is not None]
        load = self._load(operand for operand in value.inputs if found[operand] is None)
        if load.latest == latest or group.size + load.size >= _MOST_IN_GROUP:
            return False

        per_element = any(
            member in group.per_element or member is not base(operand)
            for operand, member in found.items()
            if member is not None
        )
        if is_reduce:
            is_long = group.repeated + group.size >= _MOST_IN_PASSES
            if is_long or not per_element or not self._folds_same_rows(group, value):
                return False
        elif per_element:
            if not self._has_short_rows(group):
                return False
        elif value in self.only_reduced and not self.only_reduced.issuperset(inside):
            return False  # its input is stored anyway, and the reduction can start from that

        open_uses = Counter({**group.open_uses, value: self.uses[value]})
        open_uses.subtract(self._closed_uses(value, found))
        open_uses = +open_uses
        if len(group.reads | load.reads) + len(open_uses) > self.budget:
            return False
        group.members.append(value)
        group.reads |= load.reads
        group.repeated += group.size * is_reduce
        group.size += load.size + 1
        group.open_uses = open_uses
        if per_element and not is_reduce:
            group.per_element.add(value)
        self.home[value] = group
        return True

    def _fold_beside(self, value: Value) -> bool:
        """Join a recent reduction of the same tensor, which is then read once, or a small one."""
        load, count = self._load(value.inputs), sizes.term(sizes.product(value.inputs[0].shape))
        is_small = isinstance(count, int) and count <= _MOST_BESIDE
        for group in self.groups[load.latest + 1 :][-_RECENT:]:
            reads = group.reads | load.reads | {value}  # which stands for its scratch
            common = (sizes.term(sizes.product(x.shape)) for x in group.reads & load.reads)
            if (
                isinstance(group.anchor.primitive, p.Reduce)
                and self._folds_same_rows(group, value)
                and (is_small or any(algebra.is_multiple(size, count) for size in common))
                and len(reads) + len(group.open_uses) < self.budget
                and group.size + load.size < _MOST_IN_GROUP
            ):
                group.members.append(value)
                group.beside.append(value)
                group.reads, group.size = reads, group.size + load.size + 1
                group.open_uses[value] = self.uses[value]
                self.home[value] = group
                return True
        return False

    def _closed_uses(self, value: Value, found: dict[Value, Value | None]) -> Iterable[Value]:
        for operand in value.inputs:
            member = found[operand]
            if member is not None and (member is base(operand) or self.uses[base(operand)] == 1):
                yield member

    def _member(self, group: Group, operand: Value) -> Value | None:
        """The member of `group` that `operand` is, position for position."""
        operand = base(operand)
        if self.home.get(operand) is group:
            return operand
        if isinstance(operand.primitive, p.Broadcast) and self._is_inlined(operand):
            row = operand.inputs[0]
            if (
                isinstance(group.anchor.primitive, p.Reduce)
                and self.home.get(base(row)) is group
                and _same_shape(row, group.anchor)
                and _same_shape(operand, group.anchor.inputs[0])
            ):
                return base(row)
        return None

    @staticmethod
    def _folds_same_rows(group: Group, value: Value) -> bool:
        first, second = group.anchor.primitive, value.primitive
        assert isinstance(first, p.Reduce) and isinstance(second, p.Reduce)
        return first.axes == second.axes and _same_shape(value.inputs[0], group.anchor.inputs[0])

    def _has_short_rows(self, group: Group) -> bool:
        assert isinstance(group.anchor.primitive, p.Reduce)
        shape = group.anchor.inputs[0].shape
        length = sizes.product(shape[axis] for axis in group.anchor.primitive.axes)
        rows = sizes.product(group.anchor.shape)
        if self.general and isinstance(rows, int) and not isinstance(length, int):
            return False  # it may grow long, and should need no other kernels then
        last = max(axis for axis, size in enumerate(sizes.terms(shape)) if size != 1)
        if last not in group.anchor.primitive.axes:  # a workgroup then takes many rows at once
            return length <= _LONGEST_COLUMN or rows >= 256 * self.device.performance.cores
        return length <= LONGEST_ROW or rows >= 4 * self.device.performance.cores


def _same_shape(a: Value, b: Value) -> bool:
    return sizes.terms(a.shape) == sizes.terms(b.shape)
