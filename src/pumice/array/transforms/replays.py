"""One trace of a function under `jit`. A call that fits it is recorded as one node."""

import copy
import gc
import operator
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pumice.array.core import views
from pumice.array.core.conversion import number, to_array
from pumice.array.core.defaults import is_narrow
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import picks_of, tracer
from pumice.array.lazy import execution, offload, running, tracing
from pumice.array.lazy.compiling import Compiled, is_number
from pumice.array.lazy.floats import NumberTracer
from pumice.array.lazy.programs import as_op, structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, as_stored, common_device, serials
from pumice.array.transforms import trees
from pumice.array.transforms.guards import ATOMS, PythonGuard
from pumice.array.transforms.open_sizes import Axis, OpenSizes
from pumice.array.transforms.substitution import put
from pumice.array.transforms.watching import Watcher, watching
from pumice.core.dtypes import BOOL, DType
from pumice.core.errors import ArgumentError, TracingError
from pumice.core.sizes import Bindings
from pumice.execution.executor.segments import BoundSegment
from pumice.runtime import ownership
from pumice.runtime.arrays import Data, DeviceArray

_LONGEST_COLLECTION = 5.0  # seconds
_view_of = operator.attrgetter("_view")
_DATA = (Array, np.ndarray, np.inexact, DeviceArray)


class JitCall(NamedTuple):
    leaves: list[Any]
    tree: trees.Tree | None
    arrays: list[Array]
    floats: list[Any]
    key: tuple[Any, ...]

    @property
    def kind(self) -> Hashable:
        """Its key without the arrays' sizes."""
        return tuple([x._replace(shape=len(x.shape)) if type(x) is _Kind else x for x in self.key])


class _Kind(NamedTuple):
    shape: Any
    dtype: DType
    device: str
    is_ours: bool
    is_scalar: bool


class _Found(NamedTuple):
    """Where a call finds a result: among its "arguments", its "outputs" or its "floats"."""

    among: str
    position: int


def take_apart(arguments: Any) -> JitCall:
    (leaves, tree), arrays, floats, key = trees.flatten(arguments), [], [], list[Hashable]()
    if narrow := is_narrow():  # as arrays they would be rounded, even on their way to float64
        leaves = [x.item() if type(x) in (np.float64, np.complex128) else x for x in leaves]
    for leaf in leaves:
        if isinstance(leaf, _DATA):
            arrays.append(x := to_array(leaf))
            key.append(_Kind(x.shape, x.dtype, x.device, x is leaf, x._is_scalar))
        elif type(leaf) is float:
            floats.append(leaf)
            key.append(float)
        elif isinstance(leaf, Hashable):  # a module too, whose arrays count as closed over
            key.append((type(leaf), leaf))
        else:
            raise ArgumentError(f"jit: a {type(leaf).__name__} is no array, and has no hash")
    return JitCall(leaves, tree, arrays, floats, (tree, narrow, *key))


class NeedsRealNumbers(Exception):
    """Some code may have refused the tracer of a number, as `json` does."""


class Replay:
    def __init__(
        self,
        function: Callable[..., Any],
        call: JitCall,
        axes: Collection[Axis] = (),
        *,
        varies: bool = True,
    ) -> None:
        """It leaves `axes` open. Unless it `varies`, the floats from outside are constants."""
        self.sizes = OpenSizes(call.floats, [x.shape for x in call.arrays], axes)
        self.tape = tape = self.sizes.tape
        leaves = enumerate(call.leaves)
        self._objects = [(i, x) for i, x in leaves if not isinstance(x, (*ATOMS, *_DATA))]
        watcher = Watcher(tape if varies else None)
        may_retry = False
        try:
            with tracing.traced() as trace:
                tape.trace, trace.compared = trace, watcher.reads.compared
                trace.sizes = tape if axes else None
                try:
                    with watching("jit", watcher, [function, *(x for _, x in self._objects)]):
                        inputs, outputs = self._run(function, call, trace)
                    watcher.fix_hidden([x for x in self._results if type(x) is not _Found], trace)
                finally:
                    tape.trace = None
                    watcher.remove_tracers(tape)
                    may_retry = bool(watcher.floats or axes) and not watcher.reads.iterators
                    numbers = [x for x in watcher.reads.overwritten() if _is_number(x.value)]
            if axes and may_retry and watcher.needs_ints:
                raise NeedsRealNumbers
            self._written = [array for array, _ in trace.changed.values()]
            self._guards, self._is_urgent = trace.guards, trace.is_urgent
            watcher.reads.join_aliases()
            self.advanced = watcher.reads.advanced()
            """What the function both uses and changes. A replay would not change it again."""
            self.is_reusable = watcher.is_complete and not self.advanced
            self.guard = self._new_guard(watcher, trace)
            del watcher  # which may hold arrays that the function has let go
            _require_nothing_kept(trace)
        except Exception as error:
            self.sizes.settle(trace)
            if not may_retry:
                raise
            for node, position in trace.late.items():  # a cache may have kept what came of them
                node.settle(as_stored(np.array(tape.values[position], node.dtype)))
            for read in numbers:  # the next run advances them again
                put((read.get, read.owner, read.key), read.value)
            raise NeedsRealNumbers from error
        outputs += [node for _, node in trace.changed.values()]
        ends, steps = walk(outputs, trace.is_leaf)
        _require_current(trace, steps)
        self._draws = [(counter, x.count) for counter, x in trace.draws.items()]
        inputs += [word.node for x in trace.draws.values() for word in (x.low, x.high)]
        self._late = [(position, node.dtype) for node, position in trace.late.items()]
        self._numbers = [_input(self.tape.values[i], dtype) for i, dtype in self._late]
        known = set(inputs := [*inputs, *trace.late])
        closed_over = [node for node in ends if node not in known]
        holders = map(trace.holder_of, closed_over)
        self._closed_over = [
            a if b is None else b for a, b in zip(closed_over, holders, strict=True)
        ]
        structure, sizes = structure_of([*inputs, *closed_over], steps, outputs)
        self.sizes.close((sizes, tuple(x.shape for x in outputs)), [x.work for x in steps])
        self._dtypes = [node.dtype for node in outputs]
        self._op = as_op(getattr(function, "__name__", "jit"), structure)
        self._device = AUTO
        for node in outputs:
            self._device = common_device("jit", self._device, node.device)
        self._structure, self._written_ids = structure, set(map(id, self._written))
        self._take(self.sizes.bindings)
        self.sizes.settle(trace)

    @property
    def writes_outside(self) -> bool:
        """Whether it assigns to an array that it closes over."""
        return bool(self._written)

    def _take(self, bindings: Bindings) -> None:
        (self._sizes, shapes), self._work = self.sizes.evaluate(bindings)
        self._typed = list(zip(shapes, self._dtypes, strict=True))
        self._bindings = [bindings] if bindings else []
        self._last_step: tuple[object, Compiled, offload.DeviceChoice, str] | None = None

    def resized(self, call: JitCall) -> "Replay | None":
        """The replay for the shapes of `call`, or None if the trace does not hold for those."""
        if (bindings := self.sizes.bind([x.shape for x in call.arrays])) is None:
            return None
        replay = copy.copy(self)
        replay._take(bindings)
        return replay

    def _new_guard(self, watcher: Watcher, trace: tracing.TapeTrace) -> PythonGuard:
        reads = watcher.reads
        fixed = reads.fixed | trace.inspected
        arrays = [x for x in reads.outside.values() if type(x) is Array]
        if self._written:  # a view is assigned to through its base
            fixed |= {id(x) for x in arrays if x._view}
        own = {id(x) for x in arrays if not trace.closes_over(x)}
        lasting = [x for x in reads.lasting() if id(x.value) not in own]
        return PythonGuard(lasting, list(watcher.floats), set(map(id, arrays)) - fixed)

    def _run(
        self, function: Callable[..., Any], call: JitCall, trace: tracing.TapeTrace
    ) -> tuple[list[Node], list[Node]]:
        """The nodes of its parameters; and of its results and the parameters that it changed."""
        parameters = [*map(tracer, call.arrays, self.sizes.traced_shapes())]
        inputs, arrays = [x.node for x in parameters], iter(parameters)
        floats = map(self.tape.tracer, range(len(call.floats)))
        leaves = [
            next(arrays) if isinstance(x, _DATA) else next(floats) if type(x) is float else x
            for x in call.leaves
        ]
        args, kwargs = trees.unflatten(call.tree, leaves)
        results, self._tree = trees.flatten(function(*args, **kwargs))
        after, tree = trees.flatten((args, kwargs))
        if tree != call.tree or any(map(operator.is_not, leaves, after)):
            raise TracingError(
                "jit: the function changes a list, dict or data class that it was given; "
                "return a new one, or assign to the elements of its arrays"
            )
        outputs: list[Node] = []
        self._results = [_found(x, parameters, outputs, trace) for x in results]
        self._in_place = [
            found.position
            for x, found in zip(results, self._results, strict=True)
            if type(found) is _Found and found.among == "outputs" and not (x.shape or x._is_scalar)
        ]
        self._assigned = [i for i, x in enumerate(parameters) if x.node is not inputs[i]]
        originals = [leaf for leaf in call.leaves if isinstance(leaf, _DATA)]
        if any(originals[i] is not call.arrays[i] for i in self._assigned):
            raise TracingError("jit: the function assigns to a NumPy array; pass it `asarray(x)`")
        self._first_assigned = len(outputs)
        return inputs, outputs + [parameters[i].node for i in self._assigned]

    def fitted(self, call: JitCall) -> "tuple[Replay, list[Any]] | None":
        """The replay for `call` and its floats, or None if the trace does not hold for that."""
        replaced = None
        if self._objects:  # an equal argument may be another object
            replaced = {id(x): call.leaves[i] for i, x in self._objects if call.leaves[i] is not x}
        if (changes := self.guard.changes(replaced)) is None:
            return None
        for guard in self._guards:
            if not guard():
                return None
        if changes is self.guard.unchanged and not call.floats and not self.tape.follows_inputs:
            return self, self.tape.values
        floats = self.tape.again(call.floats + self._bindings, changes.floats)
        replay = self._with(changes.objects) if changes.objects else self
        return None if floats is None or replay is None else (replay, floats)

    def _with(self, objects: Mapping[int, Any]) -> "Replay | None":
        """With other arrays, by the ids of those that were traced."""
        replay = copy.copy(self)
        replay._closed_over, replay._written, replay._results = (
            [objects.get(id(x), x) for x in own]
            for own in (self._closed_over, self._written, self._results)
        )
        replay._written_ids = set(map(id, replay._written))
        if self._written:
            arrays = {id(x): x for x in (*self._closed_over, *self._written) if type(x) is Array}
            bases = Counter(id(views.base_of(objects.get(key, x))) for key, x in arrays.items())
            if any(x._view is not None or bases[id(x)] > 1 for x in replay._written):
                return None
        return replay

    def __call__(self, call: JitCall, floats: Sequence[Any]) -> Any:
        arrays = (
            self._step(call, floats)
            if self._written or self._assigned
            else self._record(call, floats)
        )
        for position in self._in_place:
            arrays[position]._as_array()
        lists: dict[str, Any] = {"arguments": call.arrays, "outputs": arrays, "floats": floats}
        found = (lists[x.among][x.position] if type(x) is _Found else x for x in self._results)
        return trees.unflatten(self._tree, found)

    def _operands(self, call: JitCall, floats: Sequence[Any]) -> list[Node]:
        inputs, closed_over = (
            [x if isinstance(x, Node) else x.node if x._view else x._node for x in arrays]
            for arrays in (call.arrays, self._closed_over)
        )
        execution.compute([*inputs, *closed_over])  # so that each call is the same program
        inputs += [word.node for counter, count in self._draws for word in counter.take(count)]
        traced = self.tape.values
        if floats is traced:
            return inputs + self._numbers + closed_over
        for (i, dtype), node in zip(self._late, self._numbers, strict=True):
            inputs.append(node if floats[i] is traced[i] else _input(floats[i], dtype))
        return inputs + closed_over

    def _node(self, operands: Sequence[Node]) -> Node:
        return Node((), BOOL, self._device, self._op, (*operands,), self._sizes, self._work, False)

    def _record(self, call: JitCall, floats: Sequence[Any]) -> Sequence[Array]:
        arrays = picks_of(self._node(self._operands(call, floats)), self._typed)
        if self._is_urgent:
            execution.compute_checked([x.node for x in arrays])
        return arrays

    def _step(self, call: JitCall, floats: Sequence[Any]) -> Sequence[Array]:
        """A call that assigns runs at once."""
        assigned = [call.arrays[i] for i in self._assigned]
        self._require_apart(call.arrays)
        targets, first = assigned + self._written, self._first_assigned
        if any(map(_view_of, targets)):
            arrays = self._record(call, floats)
            views.assign_all([*zip(targets, arrays[first:], strict=True)])
            return arrays[:first]
        nodes: list[Node] = []

        def commit(results: list[Data], bound: BoundSegment) -> None:
            run = execution.Run(choice, bound)
            for position, result in enumerate(results):
                target = targets[position - first] if position >= first else None
                if target is not None and (node := target._node).data is result:
                    node.serial = next(serials)  # nothing else holds it, so it may pass for new
                else:
                    node = Node(*self._typed[position], label).settle(result)
                    (nodes.append if target is None else target._own)(node)
                node.ran = run

        def unneeded() -> list[bool]:
            counts, dies = ownership.others(leaves), [False] * len(leaves)
            for old in olds:
                dies[old] = counts[old] == 1
            return dies

        with views.assigning:
            leaves, olds, program, choice, label = self._program(
                self._operands(call, floats), targets
            )
            running.run(program, leaves, self._sizes, commit, unneeded)
        return [*map(Array, nodes)]

    def _program(
        self, operands: list[Node], targets: Sequence[Array]
    ) -> tuple[list[Node], list[int], Compiled, offload.DeviceChoice, str]:
        """A target that is never read joins the leaves too, since a failed step keeps it."""
        places = {node: position for position, node in enumerate(operands)}
        if unread := [x._node for x in targets if x._node not in places]:
            execution.compute(unread)
            places.update((node, position) for position, node in enumerate(unread, len(operands)))
        olds, leaves = [places[x._node] for x in targets], operands + unread
        key = olds, [x for x, leaf in enumerate(leaves) if not leaf.shape and is_number(leaf)]
        if self._last_step is None or self._last_step[0] != key:
            whole = self._node(operands)
            outputs = [Node(shape, dtype, whole.device) for shape, dtype in self._typed]
            choice = offload.choose([whole], operands, [whole, *outputs])
            structure = self._structure.with_leaves(len(operands), len(unread))
            updates = tuple(enumerate(olds, self._first_assigned))
            program = execution.program_for(choice, structure, leaves, updates)
            self._last_step = key, program, choice, whole.device
        return leaves, olds, *self._last_step[1:]

    def _require_apart(self, arguments: Sequence[Array]) -> None:
        bases = [id(views.base_of(x)) for x in arguments]
        is_shared = not self._written_ids.isdisjoint(bases)
        if self._assigned:
            others = [*arguments, *(x for x in self._closed_over if type(x) is Array)]
            by_base = defaultdict(list)
            for position, x in enumerate(others):
                by_base[id(views.base_of(x))].append(position)
            pairs = ((i, j) for i in self._assigned for j in by_base[bases[i]] if i != j)
            is_shared |= any(views.overlap(others[i], others[j]) for i, j in pairs)
        if is_shared:
            raise TracingError("jit: the function assigns to an array that it gets twice")


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | np.number) and type(x) is not bool


def _input(value: Any, dtype: DType) -> Node:
    return to_array(value).node if type(value) is np.ndarray else number(value, dtype)


def _found(
    result: Any, parameters: Sequence[Array], outputs: list[Node], trace: tracing.TapeTrace
) -> Any:
    """What has to be computed for `result` joins `outputs`."""
    if isinstance(result, NumberTracer):
        return _Found("floats", result.position) if result.sums.is_recording else result.concrete()
    if not isinstance(result, Array) or trace.closes_over(result):
        return result
    if (given := next((i for i, x in enumerate(parameters) if x is result), None)) is not None:
        return _Found("arguments", given)
    outputs.append(result.node)
    return _Found("outputs", len(outputs) - 1)


class _Cycle:
    def __init__(self) -> None:
        self.itself = self


def _collect() -> None:
    """`gc.collect` does nothing while another thread collects, so this waits for a turn."""
    deadline = time.monotonic() + _LONGEST_COLLECTION  # a finaliser of this thread never gets one
    while time.monotonic() < deadline:
        witness = weakref.ref(_Cycle())
        gc.collect()
        if witness() is None:
            return
        time.sleep(0.001)


def _require_current(trace: tracing.TapeTrace, steps: Sequence[Node]) -> None:
    """Only another thread can record work on what an array held before it was assigned to."""
    olds = trace.replaced
    if any(x in olds and step.serial > olds[x] for step in steps for x in step.inputs):
        raise TracingError(
            "jit: the function assigns to an array and uses what another thread then computes from "
            "it, but that thread sees the old contents; compute it in the function's own thread"
        )


def _require_nothing_kept(trace: tracing.TapeTrace) -> None:
    """An array that outlives the trace would have to be a constant."""

    def is_any_kept() -> bool:
        alive = [(x, is_assigned) for made, is_assigned in trace.made if (x := made()) is not None]
        own = [(x._node, is_assigned) for x, is_assigned in alive if not trace.closes_over(x)]
        leaves = walk([node for node, _ in own], trace.is_leaf)[0]
        is_open = any(leaf.op is None and leaf.data is None for leaf in leaves)
        return is_open or any(is_assigned for _, is_assigned in own)

    if not is_any_kept():
        return
    _collect()
    if is_any_kept():
        raise TracingError(
            "jit: the function keeps an array that it has computed, in a variable or an object, "
            "and a replay would not renew that; return it, or make it before and assign to its "
            "elements"
        )
