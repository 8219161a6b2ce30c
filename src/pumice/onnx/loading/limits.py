"""Refuses models that are too large, from what they would come to and before that is made."""

import graphlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx

from pumice.core import sizes
from pumice.core.errors import ModelError, UnsupportedError
from pumice.core.sizes import describe
from pumice.graph import primitives as p
from pumice.graph.value import Value, in_order
from pumice.onnx.loading import wire
from pumice.onnx.loading.functions import Key, all_nodes, callee

MOST_NODES = 1_000_000
MOST_NESTED_FUNCTIONS = 100
MOST_NESTED_GRAPHS = 30  # protobuf parses 100 levels of messages, and each graph takes three
MOST_COPIED_BYTES = 2**31  # as much as a file without functions can hold
MOST_CONSTANT_ELEMENTS = 2**32
_MOST_DECODED = 16  # elements from one that is stored

NESTED_TOO_DEEP = f"its subgraphs nest more than {MOST_NESTED_GRAPHS} deep"
_TOO_MANY_NODES = f"it comes to more than {MOST_NODES:,} nodes"


def check_file(data: memoryview) -> None:
    if wire.has_more_nodes(data, MOST_NODES):
        raise UnsupportedError(_TOO_MANY_NODES)


def check_graph(graph: onnx.GraphProto, functions: Mapping[Key, onnx.FunctionProto]) -> None:
    """As it will be when its functions are expanded, which can double it at each level."""
    extent = _Survey(functions).extent(graph.node)
    if extent.graphs > MOST_NESTED_GRAPHS:
        raise UnsupportedError(NESTED_TOO_DEEP)
    if extent.nodes > MOST_NODES:
        raise UnsupportedError(_TOO_MANY_NODES)
    if extent.copied > MOST_COPIED_BYTES:
        raise UnsupportedError(f"its functions expand to more than {MOST_COPIED_BYTES >> 30} GiB")


def check_constant(value: Value) -> None:
    """Weights of any size may be rearranged and decoded."""
    if value.footprint is None or (count := sizes.product(value.shape)) <= MOST_CONSTANT_ELEMENTS:
        return
    stored = (x for x in in_order([value]) if isinstance(x.primitive, p.Constant))
    if count > _MOST_DECODED * sum(sizes.product(x.shape) for x in stored):
        raise UnsupportedError(
            f"a computed constant may have {MOST_CONSTANT_ELEMENTS:,} elements, "
            f"and this one is {describe(value.shape)}"
        )


@dataclass
class _Extent:
    """What some nodes expand to, apart from the attributes that a call has yet to give them."""

    nodes: int = 0
    copied: int = 0
    """The bytes that expansion adds."""
    calls: int = 0
    graphs: int = 0
    """Like `calls`, how deep they nest."""
    uses: Counter[str] = field(default_factory=Counter)
    """How often each of those attributes is copied."""
    depths: dict[str, int] = field(default_factory=dict)
    """Inside how many subgraphs, at most."""

    def add(self, other: "_Extent", times: int = 1, depth: int = 0) -> None:
        self.nodes += times * other.nodes
        self.copied += times * other.copied
        self.calls = max(self.calls, other.calls)
        self.graphs = max(self.graphs, depth + other.graphs)
        for name, uses in other.uses.items():
            self.uses[name] += times * uses
            self.depths[name] = max(self.depths.get(name, 0), depth + other.depths[name])


class _Survey:
    def __init__(self, functions: Mapping[Key, onnx.FunctionProto]) -> None:
        self._functions = functions
        self._bodies: dict[Key, _Extent] = {}
        self._defaults: dict[Key, dict[str, _Extent]] = {}
        for key in self._callees_first():
            function = functions[key]
            self._defaults[key] = {a.name: self._argument(a) for a in function.attribute_proto}
            self._bodies[key] = body = self.extent(function.node)
            body.copied += function.ByteSize()
            body.calls += 1
            if body.calls > MOST_NESTED_FUNCTIONS:
                raise UnsupportedError(f"its functions nest more than {MOST_NESTED_FUNCTIONS} deep")

    def _callees_first(self) -> list[Key]:
        def callees(function: onnx.FunctionProto) -> set[Key]:
            defaults = (node for a in function.attribute_proto for node in a.g.node)
            return {*map(callee, all_nodes([*function.node, *defaults]))} & self._functions.keys()

        calls = {key: callees(function) for key, function in self._functions.items()}
        try:
            return list(graphlib.TopologicalSorter(calls).static_order())
        except graphlib.CycleError as error:
            raise ModelError(f"function {error.args[1][0][1]!r} calls itself") from None

    def extent(self, nodes: Iterable[onnx.NodeProto]) -> _Extent:
        total = _Extent()
        for node in nodes:
            total.nodes += 1
            if self._functions and callee(node) in self._functions:
                total.add(self._call(node))
                continue
            for attribute in node.attribute:
                if attribute.ref_attr_name or attribute.type == attribute.GRAPH:
                    total.add(self._attribute(attribute))
        return total

    def _call(self, node: onnx.NodeProto) -> _Extent:
        body, defaults = self._bodies[callee(node)], self._defaults[callee(node)]
        total = _Extent(body.nodes, body.copied, body.calls, body.graphs)
        given = {a.name: a for a in node.attribute}
        for name, times in body.uses.items():
            if name in given:
                total.add(self._argument(given[name]), times, body.depths[name])
            if name in defaults and (name not in given or given[name].ref_attr_name):
                total.add(defaults[name], times, body.depths[name])
        return total

    def _argument(self, attribute: onnx.AttributeProto) -> _Extent:
        total = self._attribute(attribute)
        total.copied += attribute.ByteSize()
        return total

    def _attribute(self, attribute: onnx.AttributeProto) -> _Extent:
        if name := attribute.ref_attr_name:
            return _Extent(uses=Counter([name]), depths={name: 0})
        total = _Extent()
        if attribute.type == attribute.GRAPH:
            total.add(self.extent(attribute.g.node), depth=1)
        return total
