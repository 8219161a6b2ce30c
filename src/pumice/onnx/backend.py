"""ONNX's standard backend interface. This module is what `onnx.backend.test.BackendTest` takes.

That interface knows two devices. "CPU", its default, stands for Pumice's default device, and so
does "CUDA" unless that is `cpu`. Pumice's own ids are taken too.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from pumice.core.errors import (
    DeviceError,
    InputError,
    ModelError,
    UnknownDeviceError,
    UnsupportedError,
)
from pumice.onnx.loading.loader import load
from pumice.onnx.registry import DEFAULT_DOMAINS
from pumice.onnx.session import InferenceSession
from pumice.runtime import discovery

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_Model: TypeAlias = onnx.ModelProto | str | os.PathLike[str] | bytes
_OF_THE_TESTS = ("rtol", "atol")  # BackendTest hands its own options to `prepare`


class _Prepared(BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._inputs = [argument.name for argument in session.get_inputs()]
        self._outputs = namedtupledict("Outputs", [x.name for x in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs can be looked up by position or by name."""
        return self._outputs(*self._session.run(None, _feed(self._inputs, inputs)))


def supports_device(device: str) -> bool:
    try:
        _resolve(device)
    except DeviceError:
        return False
    return True


def is_compatible(model: _Model, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether it loads. A part of an operator that is missing shows only when it runs."""
    try:
        load(_source(model))
    except (ModelError, UnsupportedError):
        return False
    return supports_device(device)


def prepare(model: _Model, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """The keywords are those of `pumice.InferenceSession`."""
    options = {name: value for name, value in kwargs.items() if name not in _OF_THE_TESTS}
    return _Prepared(InferenceSession(_source(model), device=_resolve(device), **options))


def run_model(model: _Model, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[tuple[Any, Sequence[int]]] | None = None,
    *,
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """`outputs_info` gives each output's dtype and shape, where ONNX cannot infer the dtype."""
    feed = {name: np.asarray(x) for name, x in _feed([*filter(None, node.input)], inputs).items()}
    versions = {"": onnx.defs.onnx_opset_version()}
    domain = "" if node.domain in DEFAULT_DOMAINS else node.domain
    versions[domain] = opset_version or versions.get(domain, 1)
    graph = helper.make_graph(
        [node],
        node.op_type,
        [_declared(name, x.dtype, x.shape) for name, x in feed.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
    )
    if outputs_info is not None:
        if len(outputs_info) != len(graph.output):
            raise InputError(f"outputs_info must describe {len(graph.output)} outputs")
        for output, (dtype, _) in zip(graph.output, outputs_info, strict=True):
            output.CopyFrom(_declared(output.name, dtype, None))
    imports = [helper.make_opsetid(*entry) for entry in versions.items()]
    model = helper.make_model(graph, opset_imports=imports)
    return run_model(model, feed, device, **kwargs)


def _declared(name: str, dtype: Any, shape: Sequence[int] | None) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype).newbyteorder("="))
    return helper.make_tensor_value_info(name, element_type, shape)


def _feed(names: Sequence[str], inputs: Any) -> Mapping[str, Any]:
    """From arrays by name, arrays in order, or one array."""
    if isinstance(inputs, Mapping):
        return inputs
    arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(arrays) != len(names):
        raise InputError(f"the inputs are {list(names)}, but {len(arrays)} were given")
    return dict(zip(names, arrays, strict=True))


def _source(model: _Model) -> str | os.PathLike[str] | bytes:
    return model.SerializeToString() if isinstance(model, onnx.ModelProto) else model


def _resolve(device: str) -> str:
    kind = device.partition(":")[0]
    if kind not in ("CPU", "CUDA"):
        discovery.resolve(device)
        return device
    if discovery.resolve("auto") is discovery.CPU and kind == "CUDA":
        raise UnknownDeviceError(f"{device!r} stands for a GPU, and the default device is 'cpu'")
    return "auto"
