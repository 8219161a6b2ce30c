"""Turns a model's nodes into the graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pumice import ops
from pumice.core.dtypes import INT64, UINT32, is_16_bit_float
from pumice.core.errors import Error, ModelError, OutOfMemoryError, UnsupportedError
from pumice.graph.host import keeping
from pumice.graph.value import Value, originating
from pumice.onnx import registry
from pumice.onnx.containers import Nothing, Object, Tensors, tensors_in
from pumice.onnx.decisions import decides, decisive_tensors
from pumice.onnx.feeds import NOTHING, TENSOR, Count, gathered
from pumice.onnx.loading import limits
from pumice.onnx.loading.graphs import OnnxGraph, OnnxNode
from pumice.onnx.loading.model import Model
from pumice.onnx.ports import Port
from pumice.ops.indexing import unstack
from pumice.ops.random import Stream
from pumice.ops.rounding import as_stored

_MALFORMED = (
    AttributeError,
    IndexError,
    KeyError,
    OverflowError,
    TypeError,
    ValueError,
    ZeroDivisionError,
)


def translate(
    model: Model, given: Mapping[Port, Count], selection: tuple[str, ...], inputs: list[Value]
) -> list[Value]:
    """The tensors of the outputs that `selection` names.

    If the model has outputs other than tensors, the `Count` of each follows.
    """
    stream = None
    if model.is_random:
        low, high, call, _ = unstack(inputs[-1])
        stream = Stream((low, high), call, ops.constant(0, UINT32))
    feeds: dict[str, Object] = {
        port.name: Tensors(tuple(item)) if isinstance(item, list) else item or Nothing()
        for port, item in zip(given, gathered([*given.values()], iter(inputs)), strict=True)
    }
    results, ports = run(model.graph, selection, feeds, stream), {x.name: x for x in model.outputs}
    results = [Tensors(x.items) if isinstance(x, Tensors) else x for x in results]
    counts = [_count(ports[name], item) for name, item in zip(selection, results, strict=True)]
    tensors = [tensor for result in results for tensor in tensors_in(result)]
    return tensors if model.gives_tensors else [*tensors, ops.constant(counts, INT64)]


def _count(port: Port, result: Object) -> Count:
    for tensor in tensors_in(result):
        if tensor.dtype != port.dtype:
            raise ModelError(
                f"output {port.name!r} is declared {port.dtype}, but is {tensor.dtype}"
            )
    match result:
        case Value() if not port.is_sequence:
            return TENSOR
        case Tensors(items) if port.is_sequence:
            return len(items)
        case Nothing() if port.is_optional:
            return NOTHING
    raise ModelError(f"output {port.name!r} is not the {port.describe().type} that it is declared")


def run(
    graph: OnnxGraph,
    selection: Sequence[str],
    given: Mapping[str, Object],
    stream: Stream | None,
    within: str = "",
) -> list[Object]:
    """Nodes that `selection` does not need are passed over. `within` labels them all."""
    values: dict[str, Object] = {**graph.initializers, **given}
    last_use, nodes = dict.fromkeys(selection, len(graph.nodes)), []
    for number, node in reversed(list(enumerate(graph.nodes))):
        if not last_use.keys().isdisjoint(node.outputs):
            last_use.update((name, number) for name in node.needs if name not in last_use)
            nodes.append((number, node))

    decisive = decisive_tensors(graph)

    def still_needed() -> Iterator[Value]:
        return (tensor for item in values.values() for tensor in tensors_in(item))

    with keeping(still_needed):
        for number, node in reversed(nodes):
            own = stream.branch(number) if stream and node.is_random else None
            results = _call(node, values, own, within or node.label)
            if not last_use.keys().isdisjoint(node.outputs[len(results) :]):
                raise UnsupportedError(f"{node.label}: output {len(results)} is not supported")
            for name, result in zip(node.outputs, results, strict=False):
                if name in last_use:
                    if result is None:
                        raise ModelError(f"{node.label} has no output {name!r} with these inputs")
                    values[name] = _rounded(result) if name in decisive else result
            for name in node.needs:
                if last_use[name] == number:
                    values.pop(name, None)
    return [values[name] for name in selection]


def _rounded(item: Object) -> Object:
    return as_stored(item) if isinstance(item, Value) and is_16_bit_float(item.dtype) else item


def _call(
    node: OnnxNode, values: dict[str, Object], stream: Stream | None, origin: str
) -> list[Object | None]:
    operands = [values[name] if name else None for name in node.inputs]
    if decides(node):
        operands = [as_stored(x) if isinstance(x, Value) else x for x in operands]
    attributes = dict(node.attributes)
    for name, graph in node.attributes.items():
        if isinstance(graph, OnnxGraph):
            captured = {name: values[name] for name in graph.captures}
            attributes[name] = _Subgraph(graph, captured, stream if graph.is_random else None)
    if registry.STREAM in attributes:
        attributes[registry.STREAM] = stream
    try:
        with originating(origin):
            results = node.handler(*operands, **attributes)
        if isinstance(results, Value):
            limits.check_constant(results)
        elif isinstance(results, OnnxGraph):
            given = dict(zip(results.inputs, filter(None, operands), strict=True))
            inner = iter(run(results, results.outputs, given, stream, within=origin))
            return [next(inner) if name else None for name in node.outputs]
    except Error as error:
        raise type(error)(f"{node.label}: {error}") from None
    except MemoryError as error:
        raise OutOfMemoryError(f"{node.label}: {error}") from None
    except _MALFORMED as error:  # handlers trust the specification, and a file need not follow it
        raise ModelError(f"{node.label} has invalid inputs or attributes: {error}") from error
    return [results] if isinstance(results, Object) else list(results)


@dataclass(frozen=True)
class _Subgraph:
    """See `containers.Subgraph`."""

    graph: OnnxGraph
    captured: dict[str, Object]
    stream: Stream | None

    def __call__(self, *inputs: Object) -> list[Any]:
        if len(inputs) != len(self.graph.inputs):
            raise ModelError(f"its graph takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        given = {**self.captured, **dict(zip(self.graph.inputs, inputs, strict=True))}
        return run(self.graph, self.graph.outputs, given, self.stream)

    @property
    def input_types(self) -> Sequence[Any]:
        return [self.graph.types[name] for name in self.graph.inputs]

    @property
    def output_types(self) -> Sequence[Any]:
        return [self.graph.types[name] for name in self.graph.outputs]

    def inputs_of(self, output: int) -> set[int]:
        needed = self.graph.needed([self.graph.outputs[output]])
        return {i for i, name in enumerate(self.graph.inputs) if name in needed or self.stream}

    @property
    def context(self) -> list[Object]:
        words = (*self.stream.key, self.stream.call, self.stream.path) if self.stream else ()
        return [*self.captured.values(), *words]

    def within(self, context: Sequence[Any]) -> _Subgraph:
        captured, words = dict(zip(self.captured, context, strict=False)), context[-4:]
        return _Subgraph(
            self.graph, captured, self.stream and Stream((words[0], words[1]), *words[2:])
        )

    def at(self, step: Value | int) -> _Subgraph:
        return replace(self, stream=self.stream and self.stream.branch(step))
