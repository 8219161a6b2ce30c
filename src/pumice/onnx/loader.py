"""Reads an ONNX file into a checked model: every operator known, every name defined."""

import graphlib
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto

from pumice.compiler import Parameter
from pumice.core.errors import InputError, MissingFileError, ModelError, UnsupportedError
from pumice.core.text import printable
from pumice.graph.value import Value, constant
from pumice.onnx import operators, registry  # noqa: F401 (importing registers them)
from pumice.onnx.tensors import dtype_of, read_tensor

_DEFAULT_DOMAINS = ("", "ai.onnx")
_LFS_POINTER = b"version https://git-lfs"
_LARGEST_FILE = 2**31  # protobuf's own limit; larger models keep their weights in other files


@dataclass(frozen=True)
class Node:
    label: str
    handler: registry.Handler
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Model:
    name: str
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    initializers: dict[str, Value]
    nodes: tuple[Node, ...]
    """Each after those that it needs."""


def load(source: str | os.PathLike[str] | bytes) -> Model:
    if isinstance(source, bytes | bytearray | memoryview):
        name, folder, data = "the model", None, bytes(source)
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        name, folder, data = printable(str(path)), path.parent, _read(path)
    else:
        raise InputError(f"a model is a path or bytes, got {type(source).__name__}")
    proto = _parse(name, data)
    del data
    handlers = _find_handlers(name, proto)
    try:
        return _convert(name, proto.graph, handlers, folder)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size < _LARGEST_FILE:
            return path.read_bytes()
    except FileNotFoundError:
        raise MissingFileError(f"the model file {str(path)!r} does not exist") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read the model {str(path)!r}: {reason}") from None
    raise ModelError(f"{str(path)!r} is not an ONNX file: those are under 2 GiB")


def _parse(name: str, data: bytes) -> onnx.ModelProto:
    if data.startswith(_LFS_POINTER):
        raise ModelError(f"{name} is a Git LFS pointer, not the model itself: run `git lfs pull`")
    if not data:
        raise ModelError(f"{name} is empty")
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{name} is not an ONNX model, or is truncated or damaged")
    return proto


def _label(node: onnx.NodeProto) -> str:
    return f"node {node.name or next(iter(node.output), '')!r}"


def _changed_since(operator: str, opset: int) -> bool:
    oldest = registry.OLDEST_OPSET
    if operator not in registry.HANDLERS or not onnx.defs.has(operator, oldest):
        return False
    return bool(onnx.defs.get_schema(operator, oldest).since_version > opset)


def _find_handlers(name: str, proto: onnx.ModelProto) -> list[registry.Handler]:
    opset = max((o.version for o in proto.opset_import if o.domain in _DEFAULT_DOMAINS), default=0)
    handlers, missing = [], dict[str, str]()
    for node in proto.graph.node:
        is_default = node.domain in _DEFAULT_DOMAINS
        if is_default and not opset:
            raise ModelError(f"{name} does not say which opset it uses")
        if is_default and opset < registry.OLDEST_OPSET and _changed_since(node.op_type, opset):
            raise UnsupportedError(
                f"{name} uses {node.op_type} as it was in opset {opset}, and Pumice needs "
                f"{registry.OLDEST_OPSET} or later: onnx.version_converter can upgrade it"
            )
        if is_default and (handler := registry.find(node.op_type, opset)):
            handlers.append(handler)
        else:
            kind = f"{node.op_type}" if is_default else f"{node.domain}.{node.op_type}"
            missing.setdefault(printable(kind), _label(node))
    if missing:
        count = "1 operator" if len(missing) == 1 else f"{len(missing)} operators"
        listed = ", ".join(f"{kind} ({label})" for kind, label in missing.items())
        raise UnsupportedError(f"{name} needs {count} that Pumice lacks: {listed}")
    return handlers


def _convert(
    name: str, graph: onnx.GraphProto, handlers: list[registry.Handler], folder: Path | None
) -> Model:
    if graph.sparse_initializer:
        raise UnsupportedError("sparse initialisers are not supported")
    for declared in (graph.initializer, graph.input):
        for tensor_name, times in Counter(item.name for item in declared).items():
            if times > 1:
                raise ModelError(f"{tensor_name!r} is defined {times} times")
    initializers = {t.name: constant(read_tensor(t, folder)) for t in graph.initializer}
    inputs = tuple(_parameter(info) for info in graph.input if info.name not in initializers)
    outputs = tuple(map(_parameter, graph.output))
    nodes = [
        _node(node, handler, folder) for node, handler in zip(graph.node, handlers, strict=True)
    ]
    given = [*initializers, *(parameter.name for parameter in inputs)]
    return Model(name, inputs, outputs, initializers, _sorted(nodes, given, outputs))


def _parameter(info: onnx.ValueInfoProto) -> Parameter:
    if not isinstance(info.name, str):  # protobuf gives bytes for what is not UTF-8
        raise ModelError(f"the name {info.name!r} is damaged")
    if not info.type.HasField("tensor_type"):
        kind = info.type.WhichOneof("value")
        if kind is None:
            raise ModelError(f"{info.name!r} has no type")
        raise UnsupportedError(f"{info.name!r} is a {kind.removesuffix('_type')}, not a tensor")
    tensor = info.type.tensor_type

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return None if dim.dim_param in ("", "?") else str(dim.dim_param)

    shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Parameter(info.name, dtype_of(tensor.elem_type), shape)


def _node(node: onnx.NodeProto, handler: registry.Handler, folder: Path | None) -> Node:
    label = f"{node.op_type} {_label(node)}"
    inputs, outputs = _trimmed(node.input), _trimmed(node.output)
    attributes = {a.name: _attribute(a, label, folder) for a in node.attribute}
    if registry.OUTPUT_COUNT in handler.signature.parameters:
        attributes[registry.OUTPUT_COUNT] = len(outputs)
    try:
        handler.signature.bind(*inputs, **attributes)
    except TypeError as error:
        raise ModelError(f"{label} has the wrong inputs or attributes: {error}") from None
    return Node(label, handler, inputs, outputs, attributes)


def _trimmed(names: Iterable[str]) -> tuple[str, ...]:
    """Without the omitted optional ones at the end."""
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return tuple(kept)


def _attribute(attribute: AttributeProto, label: str, folder: Path | None) -> Any:
    if attribute.ref_attr_name:
        raise ModelError(f"{label} refers to an attribute of a function, but is in none")
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT:
            return onnx.helper.get_attribute_value(attribute)
        case AttributeProto.INTS | AttributeProto.FLOATS:
            return tuple(onnx.helper.get_attribute_value(attribute))
        case AttributeProto.STRING:
            return attribute.s.decode(errors="replace")
        case AttributeProto.TENSOR:
            return constant(read_tensor(attribute.t, folder))
    raise UnsupportedError(f"{label} has an attribute of a kind not supported: {attribute.name!r}")


def _sorted(nodes: list[Node], given: list[str], outputs: Iterable[Parameter]) -> tuple[Node, ...]:
    makers: dict[str, int | None] = dict.fromkeys(given)
    for number, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers:
                raise ModelError(f"{node.label} defines {name!r} a second time")
            makers[name] = number
    for output in outputs:
        if output.name not in makers:
            raise ModelError(f"nothing computes the output {output.name!r}")
    needs: dict[int, list[int]] = {}
    for number, node in enumerate(nodes):
        if undefined := [name for name in node.inputs if name and name not in makers]:
            raise ModelError(f"{node.label} reads {undefined[0]!r}, which nothing defines")
        needs[number] = [maker for name in node.inputs if (maker := makers.get(name)) is not None]
    try:
        return tuple(nodes[number] for number in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"{nodes[error.args[1][0]].label} is part of a cycle") from None
