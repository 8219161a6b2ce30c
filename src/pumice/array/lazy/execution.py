"""Computes recorded nodes, and reads their values."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from pumice.array.lazy import offload, ownership, running, tracing
from pumice.array.lazy.compiling import Compiled, compiled, executor_of, is_number, leaf_of
from pumice.array.lazy.floats import concrete
from pumice.array.lazy.materialization import to_store
from pumice.array.lazy.programs import Structure, structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, common_device, from_stored
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import TracingError
from pumice.execution.executor.segments import BoundSegment
from pumice.runtime import discovery
from pumice.runtime.arrays import Data, DeviceArray, concatenate

_HOLDERS_OF_REPLACED = 3  # `replace`'s `olds`, `_run`'s `replaced`, and the array


@dataclass(frozen=True)
class Run:
    """How a node got its data."""

    choice: offload.DeviceChoice
    bound: BoundSegment | None = None
    """None for the work of a library on the host."""
    notes: tuple[str, ...] = ()
    """The reasons for such work, where it gave an input."""


def compute(nodes: Iterable[Node]) -> None:
    by_device: dict[str, list[Node]] = {}
    for node in nodes:
        if node.data is None:
            by_device.setdefault(node.device, []).append(node)
    for roots in by_device.values():
        _run(roots)


def compute_checked(nodes: Sequence[Node]) -> None:
    """As `compute`, but it waits for any checks, and raises if one fails."""
    compute(nodes)
    running.require_all([node.data for node in nodes])


def data_of(node: Node, *, is_read: bool = False) -> Data:
    with running.lock:  # a step may be writing over it
        data = node.data
    return _run([node], is_read=is_read)[node] if data is None else data


def value_of(node: Node, *, is_read: bool = False, is_shown: bool = False) -> Data:
    """As `data_of`, for a use that a trace cannot record, and so has to know of.

    What `is_shown` only becomes text, and no gradient is lost by it.
    """
    if trace := tracing.outermost():
        if not is_shown and _has_gradient(node, tracing.sources()):
            raise TracingError(
                "under `grad` this array cannot go to Python, NumPy or another device, since its "
                "gradient would be lost; to use it as a constant, pass it through `stop_gradient`"
            )
        trace.depend_on(walk([node], trace.is_leaf)[0])
    return data_of(node, is_read=is_read)


def _has_gradient(node: Node, sources: set[Node]) -> bool:
    def is_end(x: Node) -> bool:
        has_slope = x.picks or x.dtype.kind == "c" or dtypes.is_float(x.dtype)
        return x in sources or x.op is None or x.op.name == tracing.STOP or not has_slope

    return bool(sources) and not sources.isdisjoint(walk([node], is_end)[0])


def read(node: Node, *, is_shown: bool = False) -> NDArray:
    """A new array on the host."""
    data = value_of(node, is_read=True, is_shown=is_shown)
    return from_stored(data.numpy() if isinstance(data, DeviceArray) else data.copy(), node.dtype)


def joined(nodes: Sequence[Node]) -> Node:
    """Along the first axis. Each is computed by itself, and so like the one before it."""
    label = reduce(partial(common_device, "concat"), (node.device for node in nodes))
    shape = (sum(node.shape[0] for node in nodes), *nodes[0].shape[1:])
    parts = [data_of(node) for node in nodes]
    homes = (x.device for x in parts if isinstance(x, DeviceArray))
    home = discovery.resolve(next(homes, "cpu") if label == AUTO else label)
    return Node(shape, nodes[0].dtype, label).settle(concatenate(parts, executor_of(home).device))


def replace(olds: Mapping[int, Node], news: Sequence[Node], commit: Callable[[], None]) -> None:
    """Compute `news` in one step, in the place of the nodes that `olds` has for some positions.

    Besides `olds`, one array holds each of those. `commit` must give it its new node.
    """
    _run(news, replaced={news[position]: old for position, old in olds.items()}, commit=commit)


def _work_behind(roots: list[Node]) -> tuple[list[Node], list[Node], list[Node]]:
    """The roots, with the other results of their operations; the leaves; and the steps."""
    leaves, steps = walk(roots)
    if picks := [x for node in steps for pick in node.picks if (x := pick()) and x.op]:
        needed = set(steps)
        if siblings := [x for x in picks if x not in needed]:
            leaves, steps = walk(roots := list(dict.fromkeys([*roots, *siblings])))
    if any(leaf.data is None for leaf in leaves):
        raise TracingError(
            "under `jit`, `loop` or `cond` this array has no value, but Python needs one: for "
            "an `if`, a number, a count, a slice, a NumPy array or its index, or the shape "
            "that a mask selects. Use `where`, `cond`, or an index array on an array of ours."
        )
    return roots, leaves, steps


def _run(
    wanted: Sequence[Node],
    *,
    is_read: bool = False,
    replaced: Mapping[Node, Node] | None = None,
    commit: Callable[[], None] | None = None,
) -> dict[Node, Data]:
    replaced = replaced or {}
    with running.lock:
        known = {node: node.data for node in wanted if node.data is not None}
        if not (roots := [node for node in wanted if node not in known]):
            if commit:
                commit()
            return known
        roots, leaves, steps = _work_behind(roots)
        leaves = list(dict.fromkeys([*leaves, *replaced.values()])) if replaced else leaves
        choice = offload.choose(roots, leaves, steps)
        outputs = to_store(
            roots,
            steps,
            ownership.held(leaves, steps),
            fuses=choice.compiles,
        )
        structure, sizes = structure_of(leaves, steps, outputs)
    updates = _positions(replaced, outputs, leaves)
    program = program_for(choice, structure, leaves, updates)
    notes = tuple(
        dict.fromkeys([x.ran.choice.reason for x in leaves if x.ran and x.ran.bound is None])
    )
    trace = tracing.outermost()

    def settle(results: list[Data], bound: BoundSegment) -> None:
        run = Run(choice, bound, notes)
        with running.lock:
            for node, result in zip(outputs, results, strict=True):
                known[node] = result
                # A trace must see how its nodes were made.
                if not trace or node.serial < trace.start:
                    node.settle(result).ran = run
            if commit:
                commit()

    def unneeded() -> list[bool]:
        going = [*set(map(id, replaced.values()))] * _HOLDERS_OF_REPLACED
        return ownership.unneeded(leaves, steps, outputs, going)

    sizes = concrete(sizes) if trace else sizes
    is_small = is_read and outputs[0].nbytes <= running.MOST_ON_HOST
    running.run(program, leaves, sizes, settle, None if trace else unneeded, reads_first=is_small)
    return known


def _positions(
    replaced: Mapping[Node, Node], outputs: Sequence[Node], leaves: Sequence[Node]
) -> tuple[tuple[int, int], ...]:
    places = {leaf: position for position, leaf in enumerate(leaves)} if replaced else {}
    return tuple([(i, places[replaced[x]]) for i, x in enumerate(outputs) if x in replaced])


def program_for(
    choice: offload.DeviceChoice,
    structure: Structure,
    leaves: Sequence[Node],
    updates: tuple[tuple[int, int], ...],
) -> Compiled:
    olds = {old for _, old in updates}
    ranks = (None if is_number(x) and i not in olds else len(x.shape) for i, x in enumerate(leaves))
    kinds = tuple([leaf_of(x.dtype, rank) for x, rank in zip(leaves, ranks, strict=True)])
    return compiled(choice.device, choice.compiles, structure, kinds, updates)
