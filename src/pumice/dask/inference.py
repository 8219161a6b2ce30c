"""`run`: the graph that takes Dask's arrays or bags through a model."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from operator import getitem
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.bag import Bag
from dask.base import is_dask_collection, tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

import pumice.array as xp
from pumice.core.errors import ArgumentError, InputError, UnsupportedError
from pumice.dask.batches import Job
from pumice.dask.chunks import holds_ours
from pumice.dask.serialization import SerializedSession, serialize
from pumice.execution import Parameter
from pumice.onnx import InferenceSession
from pumice.onnx.ports import Port

_STRIDE = 0x9E3779B9  # 2**32 over the golden ratio: its multiples stay far apart in 32 bits


def run(
    session: InferenceSession,
    output_names: Sequence[str] | None,
    input_feed: Mapping[str, Any],
    *,
    batch_size: int | None = None,
) -> list[Any]:
    """As `session.run`, but lazily, along the first axis of Dask arrays or over the items of bags.

    It returns a Dask array, or a bag, for each output. Any other input goes whole to every call.
    A call takes at most `batch_size` rows, and by default a block. Each worker opens the session on
    its own device.
    """
    if not isinstance(session, InferenceSession):
        raise ArgumentError(f"run: needs a pumice.InferenceSession, got {type(session).__name__}")
    ports, outputs = session._ports(input_feed), _outputs(session, output_names)
    inputs = {x: input_feed[x.name] for x in ports if is_dask_collection(input_feed.get(x.name))}
    are_bags = _are_bags(inputs)
    fixed = _fixed_batch_size(list(inputs))
    batch_size = _batch_size(batch_size, fixed)
    constants = {
        port.name: _constant(port, input_feed.get(port.name), list(inputs), batch_size)
        for port in ports
        if port not in inputs
    }
    if not are_bags:
        inputs = _aligned({port: _in_rows(port, x) for port, x in inputs.items()})
    job = Job(
        inputs=tuple(port.name for port in inputs),
        outputs=tuple(
            Parameter(x.name, x.dtype, None) if are_bags else _promised(x, inputs) for x in outputs
        ),
        batch_size=batch_size,
        is_padded=fixed is not None,
        block_count=_block_count(inputs),
        seed=session._seed,
        first_call=(next(session._calls) + 1) * _STRIDE if session._model.is_random else 0,
    )
    name, graph = _graph(job, serialize(session), constants, list(inputs.values()))
    make = _bag if are_bags else partial(_array, inputs=list(inputs.values()))
    return [make(job, position, name, graph) for position in range(len(outputs))]


# What was asked for


def _outputs(session: InferenceSession, names: Sequence[str] | None) -> list[Port]:
    by_name = {port.name: port for port in session._model.outputs}
    outputs = [by_name[name] for name in session._select(names)]
    for port in outputs:
        _require_rows("output", port)
    return outputs


def _require_rows(role: str, port: Port) -> None:
    if not port.is_tensor:
        raise UnsupportedError(f"run: {role} {port.name!r} is {port.describe().type}, not a tensor")
    if port.shape == ():
        raise InputError(f"run: {role} {port.name!r} has no axes, and so no rows")


def _are_bags(inputs: Mapping[Port, Any]) -> bool:
    if not inputs:
        raise InputError("run: no input is a Dask array or a bag; for NumPy's, call `session.run`")
    for port in inputs:
        _require_rows("input", port)
    for kind in (da.Array, Bag):
        if all(isinstance(x, kind) for x in inputs.values()):
            return kind is Bag
    found = ", ".join(f"{type(x).__name__} for {port.name!r}" for port, x in inputs.items())
    raise ArgumentError(f"run: Dask's inputs must be all arrays or all bags, got {found}")


def _fixed_batch_size(ports: Sequence[Port]) -> int | None:
    fixed = {x.name: x.shape[0] for x in ports if x.shape and isinstance(x.shape[0], int)}
    if len(set(fixed.values())) > 1:
        raise InputError(
            f"run: the model fixes the first axes of inputs at different sizes, {fixed}; "
            "give those that are no batch as NumPy arrays"
        )
    return next(iter(fixed.values()), None)


def _batch_size(given: Any, fixed: int | None) -> int | None:
    if given is None:
        return fixed
    if isinstance(given, bool) or not isinstance(given, int | np.integer) or given < 1:
        raise InputError(f"run: batch_size must be a positive integer or None, got {given!r}")
    if fixed not in (None, given):
        raise InputError(f"run: the model takes batches of {fixed} only, but batch_size is {given}")
    return int(given)


def _constant(port: Port, given: Any, batched: Sequence[Port], batch_size: int | None) -> Any:
    """Checked, and copied to the host: it is read later, and may pass through a scheduler."""
    taken: list[Any] = []
    port.take(given, taken)
    arrays = [np.array(x) for x in taken]
    if port.is_sequence or given is None:
        return None if given is None else arrays
    batch_axes = {x.shape[0] for x in batched if x.shape and isinstance(x.shape[0], str)}
    if port.shape and port.shape[0] in batch_axes and len(arrays[0]) != batch_size:
        raise InputError(
            f"run: input {port.name!r} ({port}) has a row for each sample, so it must be a Dask "
            "collection too; `dask.array.from_array` makes one"
        )
    return arrays[0]


# Blocks


def _in_rows(port: Port, x: da.Array) -> da.Array:
    """Checked, and with whole rows in each block."""
    if not x.ndim:
        raise InputError(f"run: the array for input {port.name!r} has no axes, and so no rows")
    declared = (None,) * x.ndim if port.shape is None else port.shape
    sizes = zip(declared[1:], x.shape[1:], strict=False)
    differ = any(isinstance(a, int) and a != b and not math.isnan(b) for a, b in sizes)
    if x.dtype.newbyteorder("=") != port.dtype or len(declared) != x.ndim or differ:
        raise InputError(f"run: input {port.name!r} must be {port}, got {x.dtype} {list(x.shape)}")
    split = [axis for axis in range(1, x.ndim) if x.numblocks[axis] > 1]
    if any(math.isnan(x.shape[axis]) for axis in split):
        raise InputError(
            f"run: the rows of input {port.name!r} are split into chunks of unknown sizes; "
            "call its `compute_chunk_sizes()`"
        )
    return cast(da.Array, x.rechunk(dict.fromkeys(split, -1)))


def _aligned(inputs: Mapping[Port, da.Array]) -> dict[Port, da.Array]:
    """In the blocks of the first. Where sizes are unknown, each task checks its own."""
    lengths = {port.name: x.shape[0] for port, x in inputs.items()}
    if any(map(math.isnan, lengths.values())):
        return dict(inputs)
    if len(set(lengths.values())) > 1:
        raise InputError(f"run: the inputs have different numbers of rows: {lengths}")
    rows = next(iter(inputs.values())).chunks[0]
    return {port: x.rechunk({0: rows}) for port, x in inputs.items()}


def _block_count(inputs: Mapping[Port, Any]) -> int:
    counts = {port.name: x.npartitions for port, x in inputs.items()}
    if len(set(counts.values())) > 1:
        raise InputError(
            f"run: the inputs have different numbers of blocks, {counts}, and their sizes are "
            "unknown; call an array's `compute_chunk_sizes()`, or partition bags alike"
        )
    return int(next(iter(counts.values())))


def _promised(output: Port, inputs: Mapping[Port, da.Array]) -> Parameter:
    """A size is known if the model fixes it, or names it as it does a size of an input."""
    if output.shape is None:
        raise UnsupportedError(
            f"run: the model does not say how many axes output {output.name!r} has, and a Dask "
            "array must know; declare its shape, or use bags"
        )
    named = {
        name: size
        for port, x in inputs.items()
        for name, size in zip((port.shape or ())[1:], x.shape[1:], strict=False)
        if isinstance(name, str) and not math.isnan(size)
    }
    sizes = [named.get(size) if isinstance(size, str) else size for size in output.shape[1:]]
    return Parameter(output.name, output.dtype, (None, *sizes))


# The graph


def _graph(
    job: Job, serialized: SerializedSession, constants: Mapping[str, Any], inputs: Sequence[Any]
) -> tuple[str, HighLevelGraph]:
    """The model and the constants have keys of their own, so each travels once."""
    name, given = (
        f"run-{tokenize(job, serialized, constants, inputs)}",
        f"feed-{tokenize(constants)}",
    )
    tasks: dict[Any, Any] = {
        serialized.name: Task(serialized.name, SerializedSession.duplicate, serialized),
        given: DataNode(given, constants),
    }
    function = job.lists if isinstance(inputs[0], Bag) else job.arrays
    for index in range(job.block_count):
        keys: list[Any] = [serialized.name, given]
        keys += [_key(x.name, index, getattr(x, "ndim", 1)) for x in inputs]
        tasks[name, index] = Task((name, index), function, index, *map(TaskRef, keys))
    return name, HighLevelGraph.from_collections(name, tasks, inputs)


def _key(name: str, index: int, ndim: int) -> tuple[Any, ...]:
    return name, index, *[0] * (ndim - 1)


def _picked(
    job: Job, position: int, source: str, graph: HighLevelGraph, ndim: int
) -> tuple[HighLevelGraph, str]:
    """The graph and the name of one output."""
    name = f"output-{tokenize(source, position)}"
    keys = [_key(name, index, ndim) for index in range(job.block_count)]
    layer = {key: Task(key, getitem, TaskRef((source, key[1])), position) for key in keys}
    layers: dict[str, Any] = {**graph.layers, name: layer}
    return HighLevelGraph(layers, {**graph.dependencies, name: {source}}), name


def _bag(job: Job, position: int, source: str, graph: HighLevelGraph) -> Bag:
    return Bag(*_picked(job, position, source, graph, 1), job.block_count)


def _array(
    job: Job, position: int, source: str, graph: HighLevelGraph, inputs: Sequence[da.Array]
) -> da.Array:
    output = job.outputs[position]
    rest = [(np.nan if size is None else size,) for size in (output.shape or ())[1:]]
    chunks = (inputs[0].chunks[0], *rest)
    meta = (xp if any(map(holds_ours, inputs)) else np).empty((0,) * len(chunks), output.dtype)
    return da.Array(*_picked(job, position, source, graph, len(chunks)), chunks, meta=meta)
