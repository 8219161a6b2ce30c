"""Computes recorded nodes, and reads their values."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import cast

import numpy as np

from pumice.array.lazy import offload, tracing
from pumice.array.lazy.compiling import compiled, executor_of, is_number, leaf_of
from pumice.array.lazy.materialization import to_store
from pumice.array.lazy.programs import structure_of, walk
from pumice.array.lazy.tape import AUTO, Node, common_device, from_stored
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import TracingError
from pumice.execution.executor.segments import BoundSegment
from pumice.execution.trace.progress import Progress
from pumice.runtime import discovery
from pumice.runtime.arrays import Data, DeviceArray, concatenate, on_device
from pumice.runtime.device import DeviceInfo

MOST_ON_HOST = 256
"""The bytes up to which data travels with each call, and is not worth memory on a device."""

_lock = threading.RLock()  # over the nodes' fields, never over a run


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
        _run(roots, is_read=False)


def data_of(node: Node, *, is_read: bool = False) -> Data:
    return _run([node], is_read=is_read)[node] if node.data is None else node.data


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


def move(data: Data, device: DeviceInfo) -> Data:
    """`data` as `device` keeps it."""
    if isinstance(data, np.ndarray) and data.nbytes <= MOST_ON_HOST:
        return data
    return on_device(data, executor_of(device).device)


def joined(nodes: Sequence[Node]) -> Node:
    """Along the first axis. Each is computed by itself, and so like the one before it."""
    label = reduce(partial(common_device, "concat"), (node.device for node in nodes))
    shape = (sum(node.shape[0] for node in nodes), *nodes[0].shape[1:])
    parts = [data_of(node) for node in nodes]
    homes = (x.device for x in parts if isinstance(x, DeviceArray))
    home = discovery.resolve(next(homes, "cpu") if label == AUTO else label)
    return Node(shape, nodes[0].dtype, label).settle(concatenate(parts, executor_of(home).device))


def _run(wanted: Sequence[Node], *, is_read: bool) -> dict[Node, Data]:
    with _lock:
        known = {node: node.data for node in wanted if node.data is not None}
        if not (roots := [node for node in wanted if node not in known]):
            return known
        leaves, steps = walk(roots)
        if siblings := [x for node in steps for pick in node.picks if (x := pick()) and x.op]:
            leaves, steps = walk(roots := list(dict.fromkeys([*roots, *siblings])))
        if any(leaf.data is None for leaf in leaves):
            raise TracingError(
                "under `jit`, `loop` or `cond` this array has no value, but Python needs one: for "
                "an `if`, a number, a count, a slice, a NumPy array or its index, or the shape "
                "that a mask selects. Use `where`, `cond`, or an index array on an array of ours."
            )
        choice = offload.choose(roots, leaves, steps)
        outputs = to_store(roots, steps, fuses=choice.device.kind != "cpu")
        structure, sizes = structure_of(leaves, steps, outputs)

    device, data = choice.device, [cast(Data, leaf.data) for leaf in leaves]
    kinds = tuple([leaf_of(x.dtype, None if is_number(x) else len(x.shape)) for x in leaves])
    if device.kind != "cpu":
        for position, leaf in enumerate(leaves):
            if leaf.shape:
                leaf.data = data[position] = move(data[position], device)
    function, inputs = compiled(device, structure, kinds).bind(data, sizes)
    progress = Progress(function.executor, inputs)
    bound = function.last_segment((), progress)
    is_small = is_read and outputs[0].nbytes <= MOST_ON_HOST
    results = function.executor.run(bound, progress.data, frozenset(range(is_small, len(outputs))))

    notes = (x.ran.choice.reason for x in leaves if x.ran and x.ran.bound is None)
    run, trace = Run(choice, bound, tuple(dict.fromkeys(notes))), tracing.outermost()
    with _lock:
        for node, result in zip(outputs, results, strict=True):
            if not trace or node.serial < trace.start:  # a trace must see how its nodes were made
                node.settle(result).ran = run
    return known | dict(zip(outputs, results, strict=True))
