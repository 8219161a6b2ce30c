"""Expands functions: those that a model defines, and the bodies that define some operators."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from pumice.core.errors import ModelError
from pumice.graph.value import Value
from pumice.onnx.names import text
from pumice.onnx.registry import DEFAULT_DOMAINS

Key = tuple[str, str, str]

_LONGEST_PREFIX = 200  # each level of calls adds to the names of all nodes beneath it

BY_BODY = frozenset(
    {
        "BlackmanWindow",
        "HammingWindow",
        "HannWindow",
        "NegativeLogLikelihoodLoss",
        "SoftmaxCrossEntropyLoss",
        "GeGLU",
        "SwiGLU",
        "GroupedMatMul",
        "CausalConvWithState",
        "Pack",
        "Unpack",
    }
)
"""The operators that fuse as well from ONNX's own definition as they would from a handler."""


def has_body(operator: str, opset: int) -> bool:
    return operator in BY_BODY and onnx.defs.has(
        operator, min(opset, onnx.defs.onnx_opset_version())
    )


def opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """By domain. The default one has both of its names."""
    found = {entry.domain: entry.version for entry in sorted(imports, key=lambda e: e.version)}
    return found | dict.fromkeys(DEFAULT_DOMAINS, max(found.get(d, 0) for d in DEFAULT_DOMAINS))


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of subgraphs, which protobuf lets nest only some thirty deep."""
    for node in nodes:
        yield node
        for inner in _subgraphs(node):
            yield from all_nodes(inner.node)


def by_key(functions: Iterable[onnx.FunctionProto]) -> dict[Key, onnx.FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in functions}


def inline(graph: onnx.GraphProto, functions: Mapping[Key, onnx.FunctionProto]) -> None:
    """Replace each call of one of `functions` by its nodes.

    onnx's own inliner drops the defaults of attributes.
    """
    if functions:
        _Inliner(functions).expand(graph)


def callee(node: onnx.NodeProto) -> Key:
    return node.domain, node.op_type, node.overload


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (
        a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH and not a.ref_attr_name
    )


class _Inliner:
    def __init__(self, table: Mapping[Key, onnx.FunctionProto]) -> None:
        self._table, self._serial = table, itertools.count()

    def expand(self, graph: onnx.GraphProto) -> None:
        pending, done = list(reversed(graph.node)), []
        while pending:
            node = pending.pop()
            if callee(node) in self._table:
                pending += reversed(self._instance(node).node)
                continue
            for inner in _subgraphs(node):
                self.expand(inner)
            done.append(node)
        flat = onnx.GraphProto(node=done)
        del graph.node[:]
        graph.node.extend(flat.node)

    def _instance(self, call: onnx.NodeProto) -> onnx.GraphProto:
        """The function's nodes, with the call's operands and attributes, and names of their own."""
        function = self._table[callee(call)]
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ModelError(f"a call of {function.name!r} has too many inputs or outputs")
        prefix = f"{call.name or function.name}#{next(self._serial)}/"[-_LONGEST_PREFIX:]
        names = {"": "", **dict(itertools.zip_longest(function.input, call.input, fillvalue=""))}
        given = {a.name: a for a in (*function.attribute_proto, *call.attribute)}

        def rename(name: str) -> str:
            return text(names.get(name, f"{prefix}{name}"))

        body = onnx.GraphProto(node=function.node)
        for node in list(all_nodes(body.node)):
            node.name = f"{prefix}{node.name or node.op_type}"
            node.input[:], node.output[:] = (
                map(rename, list(node.input)),
                map(rename, list(node.output)),
            )
            for inner in _subgraphs(node):
                items: list[Any] = [*inner.input, *inner.output, *inner.initializer]
                for item in items:
                    item.name = rename(item.name)
            for attribute in [a for a in node.attribute if a.ref_attr_name]:
                if (value := given.get(attribute.ref_attr_name)) is None:
                    node.attribute.remove(attribute)
                else:
                    name = text(attribute.name)
                    attribute.CopyFrom(value)
                    attribute.name = name
        for inner_name, outer_name in zip(function.output, call.output, strict=False):
            if outer_name:
                body.node.append(
                    helper.make_node("Identity", [rename(inner_name)], [text(outer_name)])
                )
        return body


def body(
    node: onnx.NodeProto, opset: int, operands: Sequence[Value | None]
) -> tuple[onnx.GraphProto, dict[str, int]]:
    """The graph that defines `node`, with an input for each operand given, and its opsets."""
    schema: Any = onnx.defs.get_schema(node.op_type, min(opset, onnx.defs.onnx_opset_version()))
    given = {attribute.name for attribute in node.attribute}
    defaults = (a.default_value for name, a in schema.attributes.items() if name not in given)
    node.attribute.extend(default for default in defaults if default.name)
    if schema.has_context_dependent_function:
        types = [onnx.TypeProto() if x is None else _type_of(x) for x in operands]
        try:
            data = schema.get_context_dependent_function(
                node.SerializeToString(), [type_.SerializeToString() for type_ in types]
            )
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ModelError(f"ONNX's definition refuses it: {error}") from None
        function = onnx.FunctionProto.FromString(data)
    else:
        function = schema.function_body
    if not function or not function.node:
        raise ModelError("ONNX's definition does not cover these inputs and attributes")

    node.domain = function.domain = "operator"
    node.input[:] = [f"input{i}" if name else "" for i, name in enumerate(node.input)]
    inputs, outputs = (
        [onnx.ValueInfoProto(name=n) for n in names if n] for names in (node.input, node.output)
    )
    graph = helper.make_graph([node], node.op_type, inputs, outputs)
    inline(graph, by_key([function]))
    return graph, opsets(function.opset_import)


def _type_of(value: Value) -> onnx.TypeProto:
    """Symbolic sizes are left open, so that the body does not depend on this call's."""
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)
