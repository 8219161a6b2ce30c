"""Turns ONNX's graphs into checked ones: every operator known, every name defined, no cycle."""

from __future__ import annotations

import copy
import graphlib
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx
from onnx import AttributeProto

from pumice.core.caching import cached_property
from pumice.core.errors import ModelError, UnsupportedError
from pumice.core.text import printable
from pumice.graph.value import SMALL, Value, constant
from pumice.onnx import (
    operators,  # noqa
    registry,
)
from pumice.onnx.attributes import misfit
from pumice.onnx.contents import WeightFiles
from pumice.onnx.loading import functions
from pumice.onnx.names import text
from pumice.onnx.tensors import location_of, read_sparse, read_tensor


@dataclass(frozen=True)
class OnnxNode:
    operator: str
    label: str
    handler: Callable[..., Any]
    """It returns the node's results, or a graph that computes them from the node's inputs."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def needs(self) -> list[str]:
        """Its inputs, and what its subgraphs use from around them."""
        inner = (
            value.captures for value in self.attributes.values() if isinstance(value, OnnxGraph)
        )
        return [name for names in (self.inputs, *inner) for name in names if name]

    @cached_property
    def is_random(self) -> bool:
        inner = (value for value in self.attributes.values() if isinstance(value, OnnxGraph))
        return registry.STREAM in self.attributes or any(graph.is_random for graph in inner)


@dataclass(frozen=True)
class OnnxGraph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    initializers: dict[str, Value]
    nodes: tuple[OnnxNode, ...]
    """Each after those that it needs."""
    captures: tuple[str, ...]
    types: dict[str, onnx.TypeProto]
    """What it says of its inputs and outputs, which may be nothing."""

    @cached_property
    def is_random(self) -> bool:
        return any(node.is_random for node in self.nodes)

    def needed(self, selection: Iterable[str]) -> set[str]:
        """`selection`, and the names of all that it takes to compute them."""
        names = set(selection)
        for node in reversed(self.nodes):
            if not names.isdisjoint(node.outputs):
                names.update(node.needs)
        return names


def _label(node: onnx.NodeProto) -> str:
    return f"node {node.name or next(iter(node.output), '')!r}"


def _changed_since(operator: str, opset: int) -> bool:
    oldest = registry.OLDEST_OPSET
    if operator not in registry.HANDLERS or not onnx.defs.has(operator, oldest):
        return False
    return bool(onnx.defs.get_schema(operator, oldest).since_version > opset)


@dataclass(frozen=True)
class GraphReader:
    opsets: Mapping[str, int]
    files: WeightFiles
    stand_ins: Iterator[Value] | None = None
    """For a model that was opened from its outline, the weights that it has had since."""
    weights: list[Value] = field(default_factory=list)
    """The large constants that it has read, in order."""
    operators: Counter[str] = field(default_factory=Counter)

    @property
    def opset(self) -> int:
        return self.opsets[""]

    def _handler(self, node: onnx.NodeProto) -> registry.Handler | None:
        name = registry.qualified(node.domain, node.op_type)
        # The model reached no user's handler when it was opened, and later ones do not count.
        built_in = self.stand_ins is not None
        return registry.find(name, self.opsets.get(node.domain, 1), built_in=built_in)

    def read(self, graph: onnx.GraphProto) -> OnnxGraph:
        self._require_operators(functions.all_nodes(graph.node))
        return self._graph(graph, outer=())

    def _require_operators(self, nodes: Iterator[onnx.NodeProto]) -> None:
        missing: dict[str, str] = {}
        for node in nodes:
            name = registry.qualified(text(node.domain), text(node.op_type))
            self.operators[name] += 1
            is_default = node.domain in registry.DEFAULT_DOMAINS
            if is_default and not self.opset:
                raise ModelError("it does not say which opset it uses")
            if (
                is_default
                and self.opset < registry.OLDEST_OPSET
                and _changed_since(node.op_type, self.opset)
            ):
                raise UnsupportedError(
                    f"it uses {node.op_type} as it was in opset {self.opset}, and Pumice needs "
                    f"{registry.OLDEST_OPSET} or later: onnx.version_converter can upgrade it"
                )
            has_body = is_default and functions.has_body(node.op_type, self.opset)
            if not has_body and self._handler(node) is None:
                missing.setdefault(printable(name), _label(node))
        if missing:
            count = "1 operator" if len(missing) == 1 else f"{len(missing)} operators"
            listed = ", ".join(f"{kind} ({label})" for kind, label in missing.items())
            raise UnsupportedError(f"it needs {count} that Pumice lacks: {listed}")

    def _graph(self, graph: onnx.GraphProto, outer: Sequence[Container[str]]) -> OnnxGraph:
        for declared in (graph.initializer, graph.input):
            for name, times in Counter(item.name for item in declared).items():
                if times > 1:
                    raise ModelError(f"{name!r} is defined {times} times")
        initializers = {t.name: self._constant(t) for t in graph.initializer}
        for sparse in graph.sparse_initializer:
            initializers[sparse.values.name] = self._constant(sparse)
        inputs = tuple(info.name for info in graph.input if info.name not in initializers)
        outputs = tuple(info.name for info in graph.output)

        makers: dict[str, int | None] = dict.fromkeys([*initializers, *inputs])
        for number, proto in enumerate(graph.node):
            for name in filter(None, proto.output):
                if name in makers:
                    raise ModelError(f"{_label(proto)} defines {name!r} a second time")
                makers[name] = number
        scopes = (makers, *outer)
        nodes = [self._node(proto, scopes) for proto in graph.node]
        readers = {name: node.label for node in nodes for name in node.needs}
        captures = tuple(name for name in dict.fromkeys([*readers, *outputs]) if name not in makers)
        for name in captures:
            if not any(name in scope for scope in outer):
                if name in readers:
                    raise ModelError(f"{readers[name]} reads {name!r}, which nothing defines")
                raise ModelError(f"nothing computes the output {name!r}")
        types = {x.name: copy.deepcopy(x.type) for x in (*graph.output, *graph.input)}
        return OnnxGraph(inputs, outputs, initializers, _sorted(nodes, makers), captures, types)

    def _constant(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        if isinstance(tensor, onnx.SparseTensorProto):
            array, verify = read_sparse(tensor, self.files), None
        else:
            array = read_tensor(tensor, self.files)
            verify = self.files.verifier(location_of(tensor))
        value = constant(array, verify=verify)
        if array.size > SMALL:
            if self.stand_ins is not None:
                # Plans and their buffers know the old node. It lets go of the model's file.
                primitive, value = value.primitive, next(self.stand_ins)
                value.primitive = primitive
            self.weights.append(value)
        return value

    def _node(self, node: onnx.NodeProto, scopes: Sequence[Container[str]]) -> OnnxNode:
        label = f"{node.op_type} {_label(node)}"
        inputs, outputs = _trimmed(node.input), _trimmed(node.output)
        handler = self._handler(node)
        if handler is None:
            # A copy, since a part of a message keeps all of it in memory.
            body = partial(self._body, node.SerializeToString())
            return OnnxNode(node.op_type, label, body, inputs, outputs, {})
        attributes = {text(a.name): self._attribute(a, label, scopes) for a in node.attribute}
        if problem := misfit(node.attribute, handler.signature):
            raise ModelError(f"{label}: {problem}")
        if registry.OUTPUT_COUNT in handler.signature.parameters:
            attributes[registry.OUTPUT_COUNT] = len(outputs)
        if registry.STREAM in handler.signature.parameters:
            attributes[registry.STREAM] = None
        try:
            handler.signature.bind(*inputs, **attributes)
        except TypeError as error:
            raise ModelError(f"{label} has the wrong inputs or attributes: {error}") from None
        return OnnxNode(node.op_type, label, handler.function, inputs, outputs, attributes)

    def _body(self, node: bytes, *operands: Value | None) -> OnnxGraph:
        graph, opsets = functions.body(onnx.NodeProto.FromString(node), self.opset, operands)
        return GraphReader(opsets, self.files).read(graph)

    def _attribute(
        self, attribute: AttributeProto, label: str, scopes: Sequence[Container[str]]
    ) -> Any:
        if attribute.ref_attr_name:
            raise ModelError(f"{label} refers to an attribute of a function, but is in none")
        match attribute.type:
            case AttributeProto.INT | AttributeProto.FLOAT:
                return onnx.helper.get_attribute_value(attribute)
            case AttributeProto.INTS | AttributeProto.FLOATS:
                return tuple(onnx.helper.get_attribute_value(attribute))
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return tuple(item.decode(errors="replace") for item in attribute.strings)
            case AttributeProto.TENSOR:
                return self._constant(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self._constant(attribute.sparse_tensor)
            case AttributeProto.TYPE_PROTO:
                return onnx.TypeProto.FromString(attribute.tp.SerializeToString())
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, scopes)
        raise UnsupportedError(
            f"{label} has an attribute of a kind not supported: {attribute.name!r}"
        )


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    """Without the omitted optional ones at the end."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _sorted(nodes: list[OnnxNode], makers: dict[str, int | None]) -> tuple[OnnxNode, ...]:
    needs = {
        number: [maker for name in node.needs if (maker := makers.get(name)) is not None]
        for number, node in enumerate(nodes)
    }
    try:
        return tuple(nodes[number] for number in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"{nodes[error.args[1][0]].label} is part of a cycle") from None
