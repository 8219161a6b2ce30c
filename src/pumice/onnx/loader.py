"""Reads an ONNX file."""

import os
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from pumice.compiler import Parameter
from pumice.core.errors import InputError, MissingFileError, ModelError, UnsupportedError
from pumice.core.text import printable
from pumice.onnx import functions
from pumice.onnx.graphs import Graph, Reader
from pumice.onnx.tensors import WeightFiles, dtype_of

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_FILE = 2**31  # protobuf's own limit; larger models keep their weights in other files


@dataclass(frozen=True)
class Metadata:
    """What a model says about itself, under onnxruntime's names."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(frozen=True)
class Model:
    inputs: tuple[Parameter, ...]
    overridable: tuple[Parameter, ...]
    """The inputs that have an initialiser, and need no feed."""
    outputs: tuple[Parameter, ...]
    graph: Graph
    metadata: Metadata
    files: WeightFiles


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
    try:
        functions.inline(proto.graph, proto.functions)
        files = WeightFiles(folder)
        graph = Reader(functions.opsets(proto.opset_import), files).read(proto.graph)
        inputs = [info for info in proto.graph.input if info.name not in graph.initializers]
        # Before version 4 of the format, every initialiser had to be listed as an input.
        defaults = [info for info in proto.graph.input if info.name in graph.initializers]
        declared = inputs, defaults if proto.ir_version >= 4 else [], proto.graph.output
        required, overridable, outputs = (tuple(map(_parameter, infos)) for infos in declared)
        return Model(required, overridable, outputs, graph, _metadata(proto), files)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None


def _metadata(proto: onnx.ModelProto) -> Metadata:
    return Metadata(
        proto.producer_name,
        proto.graph.name,
        proto.domain,
        proto.doc_string,
        proto.graph.doc_string,
        proto.model_version,
        {entry.key: entry.value for entry in proto.metadata_props},
    )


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
