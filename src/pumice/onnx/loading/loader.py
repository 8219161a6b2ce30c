"""Reads an ONNX file."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from pumice.core.errors import (
    InputError,
    MissingFileError,
    ModelError,
    OutOfMemoryError,
    UnsupportedError,
)
from pumice.core.text import printable
from pumice.onnx.contents import Checksums, checksums
from pumice.onnx.loading import functions, limits
from pumice.onnx.loading.graphs import GraphReader, OnnxGraph
from pumice.onnx.loading.phases import with_exact_phases
from pumice.onnx.names import prose
from pumice.onnx.ports import Port, read_port
from pumice.onnx.tensors import WeightFiles

_LFS_POINTER = b"version https://git-lfs"
_LARGEST_FILE = 2**31  # protobuf's own limit; larger models keep their weights in other files
_NOT_INFERRED = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    LookupError,  # this and the next two are what C++'s exceptions become
    RuntimeError,
    ValueError,
)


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
    inputs: tuple[Port, ...]
    overridable: tuple[Port, ...]
    """The inputs that have an initialiser, and need no feed."""
    outputs: tuple[Port, ...]
    graph: OnnxGraph
    metadata: Metadata
    files: WeightFiles
    checksums: Checksums
    """Of its own file, if it came from one."""

    @cached_property
    def input_names(self) -> set[str]:
        return {port.name for port in self.inputs}

    @cached_property
    def gives_tensors(self) -> bool:
        return all(port.is_tensor for port in self.outputs)


def load(source: str | os.PathLike[str] | bytes) -> Model:
    if isinstance(source, bytes | bytearray | memoryview):
        name, folder, data = "the model", None, memoryview(bytes(source))
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        name, folder, data = printable(str(path)), path.parent, _read(path)
    else:
        raise InputError(f"a model is a path or bytes, got {type(source).__name__}")
    try:
        proto = _parse(name, data)
        sums = () if folder is None else checksums(data)
        del data
        with _naming(name):
            return _model(proto, WeightFiles(folder), sums)
    except MemoryError as error:
        raise OutOfMemoryError(f"{name} does not fit in memory: {error}") from None


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None


def _model(proto: onnx.ModelProto, files: WeightFiles, sums: Checksums) -> Model:
    own = functions.by_key(proto.functions)
    limits.check_graph(proto.graph, own)
    functions.inline(proto.graph, own)
    graph = GraphReader(functions.opsets(proto.opset_import), files).read(proto.graph)
    files.verify()
    inputs = [info for info in proto.graph.input if info.name not in graph.initializers]
    # Before version 4 of the format, every initialiser had to be listed as an input.
    defaults = [info for info in proto.graph.input if info.name in graph.initializers]
    declared = inputs, defaults if proto.ir_version >= 4 else [], _outputs(proto)
    required, overridable, outputs = (tuple(map(read_port, infos)) for infos in declared)
    graph = with_exact_phases(graph)
    return Model(required, overridable, outputs, graph, _metadata(proto), files, sums)


def _metadata(proto: onnx.ModelProto) -> Metadata:
    return Metadata(
        prose(proto.producer_name),
        prose(proto.graph.name),
        prose(proto.domain),
        prose(proto.doc_string),
        prose(proto.graph.doc_string),
        proto.model_version,
        {prose(entry.key): prose(entry.value) for entry in proto.metadata_props},
    )


def _read(path: Path) -> memoryview:
    try:
        if not path.is_file():
            return memoryview(path.read_bytes())  # a pipe
        if path.stat().st_size < _LARGEST_FILE:
            return np.fromfile(path, np.uint8).data  # NumPy asks for huge pages, which fill sooner
    except FileNotFoundError:
        raise MissingFileError(f"the model file {str(path)!r} does not exist") from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read the model {str(path)!r}: {reason}") from None
    raise ModelError(f"{str(path)!r} is not an ONNX file: those are under 2 GiB")


def _parse(name: str, data: memoryview) -> onnx.ModelProto:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{name} is a Git LFS pointer, not the model itself: run `git lfs pull`")
    if not data:
        raise ModelError(f"{name} is empty")
    with _naming(name):
        limits.check_file(data)
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)  # type: ignore[arg-type]
    except (DecodeError, UnicodeDecodeError) as error:
        if "MaxDepth" in str(error):
            raise UnsupportedError(f"{name}: {limits.NESTED_TOO_DEEP}") from None
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        raise ModelError(f"{name} is not an ONNX model, or is truncated or damaged")
    return proto


def _outputs(proto: onnx.ModelProto) -> Sequence[onnx.ValueInfoProto]:
    """People add outputs by name alone, to look inside a model."""
    if not all(info.type.WhichOneof("value") for info in proto.graph.output):
        with contextlib.suppress(*_NOT_INFERRED):
            inferred = onnx.shape_inference.infer_shapes(proto).graph
            known = {x.name: x for x in (*inferred.output, *inferred.value_info, *inferred.input)}
            return [x if x.type.WhichOneof("value") else known[x.name] for x in proto.graph.output]
    return proto.graph.output
