"""Turns a model's nodes into the graph."""

from pumice.core.errors import Error, ModelError, UnsupportedError
from pumice.graph.value import Value, originating
from pumice.onnx.loader import Model, Node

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
    """The outputs that `selection` names. Nodes that they do not need are passed over."""
    values = dict(model.initializers)
    values.update((p.name, value) for p, value in zip(model.inputs, inputs, strict=True))
    needed, nodes = set(selection), []
    for node in reversed(model.nodes):
        if not needed.isdisjoint(filter(None, node.outputs)):
            needed.update(node.inputs)
            nodes.append(node)
    for node in reversed(nodes):
        results = _call(node, [values[name] if name else None for name in node.inputs])
        if any(name and name in needed for name in node.outputs[len(results) :]):
            raise UnsupportedError(f"{node.label}: output {len(results)} is not supported")
        values.update(zip(node.outputs, results, strict=False))
    for output in model.outputs:
        if output.name in selection and (found := values[output.name].dtype) != output.dtype:
            raise ModelError(f"output {output.name!r} is declared {output.dtype}, but is {found}")
    return [values[name] for name in selection]


def _call(node: Node, operands: list[Value | None]) -> list[Value]:
    try:
        with originating(node.label):
            results = node.handler.function(*operands, **node.attributes)
    except Error as error:
        raise type(error)(f"{node.label}: {error}") from None
    except _MALFORMED as error:  # handlers trust the specification, and a file need not follow it
        raise ModelError(f"{node.label} has invalid inputs or attributes: {error}") from error
    return [results] if isinstance(results, Value) else list(results)
