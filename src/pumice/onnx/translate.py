"""Turns a model's nodes into the graph."""

from functools import partial

from pumice.core.errors import Error, ModelError, UnsupportedError
from pumice.graph.value import Value, originating
from pumice.onnx.graphs import Graph, Node
from pumice.onnx.loader import Model

_MALFORMED = (
    AttributeError,
    IndexError,
    KeyError,
    OverflowError,
    TypeError,
    ValueError,
    ZeroDivisionError,
)


def translate(model: Model, selection: tuple[str, ...], inputs: list[Value]) -> list[Value]:
    """The outputs that `selection` names."""
    results = _run(model.graph, selection, {}, *inputs)
    declared = {output.name: output.dtype for output in model.outputs}
    for name, result in zip(selection, results, strict=True):
        if result.dtype != declared[name]:
            raise ModelError(f"output {name!r} is declared {declared[name]}, but is {result.dtype}")
    return results


def _run(
    graph: Graph,
    selection: tuple[str, ...],
    outer: dict[str, Value],
    *inputs: Value,
    within: str = "",
) -> list[Value]:
    """Nodes that `selection` does not need are passed over. `within` labels them all."""
    values = {name: outer[name] for name in graph.captures} | graph.initializers
    values.update(zip(graph.inputs, inputs, strict=True))
    needed, nodes = set(selection), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.needs)
            nodes.append(node)
    for node in reversed(nodes):
        results = _call(node, values, within or node.label)
        if not needed.isdisjoint(node.outputs[len(results) :]):
            raise UnsupportedError(f"{node.label}: output {len(results)} is not supported")
        values.update(
            (name, x) for name, x in zip(node.outputs, results, strict=False) if x is not None
        )
    return [values[name] for name in selection]


def _call(node: Node, values: dict[str, Value], origin: str) -> list[Value | None]:
    operands = [values[name] if name else None for name in node.inputs]
    attributes = {
        name: partial(_run, value, value.outputs, values) if isinstance(value, Graph) else value
        for name, value in node.attributes.items()
    }
    try:
        with originating(origin):
            results = node.handler(*operands, **attributes)
        if isinstance(results, Graph):
            inner = iter(_run(results, results.outputs, {}, *filter(None, operands), within=origin))
            return [next(inner) if name else None for name in node.outputs]
    except Error as error:
        raise type(error)(f"{node.label}: {error}") from None
    except _MALFORMED as error:  # handlers trust the specification, and a file need not follow it
        raise ModelError(f"{node.label} has invalid inputs or attributes: {error}") from error
    return [results] if isinstance(results, Value) else list(results)
