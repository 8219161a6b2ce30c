"""Parses and checks an ONNX file."""

import contextlib
from collections.abc import Iterator, Sequence

import onnx
from google.protobuf.message import DecodeError

from pumice.core.errors import (
    ModelError,
    UnsupportedError,
)
from pumice.graph.value import Value
from pumice.onnx.contents import OWN_FILE, WeightFiles
from pumice.onnx.descriptions import Metadata
from pumice.onnx.loading import functions, limits, wire
from pumice.onnx.loading.graphs import GraphReader, OnnxGraph
from pumice.onnx.loading.model import Outline
from pumice.onnx.loading.phases import with_exact_phases
from pumice.onnx.names import prose, text
from pumice.onnx.ports import Port
from pumice.onnx.tensors import dtype_of

_LFS_POINTER = b"version https://git-lfs"
_NOT_INFERRED = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    LookupError,  # this and the next two are what C++'s exceptions become
    RuntimeError,
    ValueError,
)


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{name}: {error}") from None


def read(
    name: str, proto: onnx.ModelProto, files: WeightFiles, stand_ins: Sequence[Value] | None = None
) -> tuple[Outline, list[Value], OnnxGraph]:
    """The model's outline, weights and graph. See `GraphReader` for `stand_ins`."""
    with _naming(name):
        own = functions.by_key(proto.functions)
        limits.check_graph(proto.graph, own)
        functions.inline(proto.graph, own)
        opsets = functions.opsets(proto.opset_import)
        reader = GraphReader(opsets, files, None if stand_ins is None else iter(stand_ins))
        graph = reader.read(proto.graph)
        files.verify()
        inputs = [info for info in proto.graph.input if info.name not in graph.initializers]
        # Before version 4 of the format, every initialiser had to be listed as an input.
        defaults = [info for info in proto.graph.input if info.name in graph.initializers]
        declared = inputs, defaults if proto.ir_version >= 4 else [], _outputs(proto)
        required, overridable, outputs = (tuple(map(_port, infos)) for infos in declared)
        outline = Outline(
            required,
            overridable,
            outputs,
            _metadata(proto),
            dict(reader.operators),
            graph.is_random,
        )
        return outline, reader.weights, with_exact_phases(graph)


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


def parse(name: str, data: memoryview) -> onnx.ModelProto:
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise ModelError(f"{name} is a Git LFS pointer, not the model itself: run `git lfs pull`")
    if not data:
        raise ModelError(f"{name} is empty")
    with _naming(name):
        limits.check_file(data)
    try:
        light = wire.detached(data, OWN_FILE)
        proto: onnx.ModelProto = onnx.ModelProto.FromString(light)  # type: ignore[arg-type]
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


def _port(info: onnx.ValueInfoProto) -> Port:
    type_ = info.type
    if is_optional := type_.HasField("optional_type"):
        type_ = type_.optional_type.elem_type
    if is_sequence := type_.HasField("sequence_type"):
        type_ = type_.sequence_type.elem_type
    if not type_.HasField("tensor_type"):
        if (kind := type_.WhichOneof("value")) is None:
            raise ModelError(f"{info.name!r} has no type, and ONNX cannot infer one")
        raise UnsupportedError(f"{info.name!r} holds a {kind.removesuffix('_type')}, not tensors")
    tensor = type_.tensor_type

    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return None if dim.dim_param in ("", "?") else prose(dim.dim_param)

    shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(text(info.name), dtype_of(tensor.elem_type), shape, is_sequence, is_optional)
