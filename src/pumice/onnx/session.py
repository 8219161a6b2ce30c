"""`InferenceSession`: a loaded model, on one device."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pumice.compiler import Function, Options, Parameter, Precision, Report
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import InputError, UnsupportedError
from pumice.onnx.loader import load
from pumice.onnx.tensors import type_name
from pumice.onnx.translate import translate
from pumice.runtime import discovery
from pumice.runtime.device import DeviceInfo


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as onnxruntime describes one."""

    name: str
    type: str
    shape: list[int | str | None]
    """A size that varies is its name, or None. A shape of unknown rank is empty."""


class InferenceSession:
    """Runs an ONNX model, given as a path or as bytes. Calls may come from several threads.

    `device` is "auto" or an id from `pumice.devices()`. `precision` is "exact", "high" or "half",
    and bounds the error of float32 products. Without `optimize`, nothing is fused.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        /,
        *,
        device: str = "auto",
        precision: Precision = "high",
        optimize: bool = True,
    ) -> None:
        options = Options(precision, optimize)
        self._model = load(model)
        self._device = discovery.resolve(device, warn=True)
        self._names = tuple(output.name for output in self._model.outputs)
        gpu = discovery.open_device(self._device)
        self._function = Function(partial(translate, self._model), self._model.inputs, gpu, options)

    @property
    def device(self) -> DeviceInfo:
        """Where the model runs."""
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(parameter) for parameter in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(parameter) for parameter in self._model.outputs]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[NDArray]:
        """The named outputs, or all of them for None, as new arrays."""
        if run_options is not None:
            raise UnsupportedError("run_options must be None")
        return self._function(self._select(output_names), self._arrays(input_feed))

    def _report(self, input_feed: Mapping[str, Any]) -> Report:
        return self._function.report(self._names, self._arrays(input_feed))

    def _select(self, names: Sequence[str] | None) -> tuple[str, ...]:
        if names is None:
            return self._names
        if isinstance(names, str | Mapping) or not isinstance(names, Iterable):
            raise InputError(f"output names must be a list or None, got {type(names).__name__}")
        selection = tuple(names)
        for name in selection:
            if name not in self._names:
                raise InputError(f"the model has no output {name!r}; it has {_listed(self._names)}")
        return selection or self._names

    def _arrays(self, feed: Mapping[str, Any]) -> list[NDArray]:
        parameters = self._model.inputs
        if not isinstance(feed, Mapping):
            raise InputError(
                f"inputs must be a dict of names and arrays, got {type(feed).__name__}"
            )
        names = [parameter.name for parameter in parameters]
        if unknown := [name for name in feed if name not in names]:
            if unknown[0] in self._model.graph.initializers:
                raise UnsupportedError(f"{unknown[0]!r} is a weight, which a feed cannot override")
            raise InputError(f"the model has no input {unknown[0]!r}; it has {_listed(names)}")
        if len(feed) < len(names):
            missing = ", ".join(f"{p.name!r} ({p})" for p in parameters if p.name not in feed)
            raise InputError(f"no value was given for input {missing}")
        return [_checked(parameter, feed[parameter.name]) for parameter in parameters]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _describe(parameter: Parameter) -> NodeArg:
    return NodeArg(parameter.name, type_name(parameter.dtype), list(parameter.shape or ()))


def _checked(parameter: Parameter, given: Any) -> NDArray:
    array = given if type(given) is np.ndarray else _as_array(parameter, given)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    declared = array.shape if parameter.shape is None else parameter.shape
    fits = declared == array.shape or (
        len(declared) == array.ndim
        and all(a == b for a, b in zip(declared, array.shape, strict=True) if isinstance(a, int))
    )
    if array.dtype != parameter.dtype or not fits:
        found = f"{array.dtype} {list(array.shape)}"
        raise InputError(f"input {parameter.name!r} must be {parameter}, got {found}")
    return array


def _as_array(parameter: Parameter, given: Any) -> NDArray:
    """Python's own numbers have no dtype, so they take the input's where it holds them."""
    try:
        array = np.asarray(given)
        if isinstance(given, list | tuple | int | float) and not isinstance(given, np.generic):
            kinds = "biuf" if dtypes.is_float(parameter.dtype) else "biu"
            if not array.size or array.dtype.kind in kinds:
                converted = array.astype(parameter.dtype)
                if dtypes.is_float(parameter.dtype) or np.array_equal(converted, array):
                    return converted
        return array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"input {parameter.name!r} is not an array: {error}") from None
