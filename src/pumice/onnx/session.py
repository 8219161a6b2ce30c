"""`InferenceSession`: a loaded model, on one device."""

import copy
import itertools
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from pumice.compiler import Function, Options, Parameter, Precision, Report, runner
from pumice.core import dtypes
from pumice.core.dtypes import NDArray
from pumice.core.errors import Error, InputError, UnsupportedError
from pumice.onnx.loader import Metadata, load
from pumice.onnx.tensors import type_name
from pumice.onnx.translate import ENTROPY, entropy, translate
from pumice.runtime import discovery
from pumice.runtime.arrays import Data, DeviceArray, held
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
    and bounds the error of float32 products. Without `optimize`, nothing is fused. With a
    `seed`, the n-th call of every session draws the same random numbers.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        /,
        *,
        device: str = "auto",
        precision: Precision = "high",
        optimize: bool = True,
        seed: int | None = None,
    ) -> None:
        options = Options(precision, optimize)
        if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
            raise InputError(f"a seed is an integer from 0 to 2**64 - 1, got {seed!r}")
        self._seed = secrets.randbits(64) if seed is None else int(seed)
        self._calls = itertools.count()
        self._model = load(model)
        self._device = discovery.resolve(device, warn=True)
        self._names = tuple(output.name for output in self._model.outputs)
        self._runner = runner(discovery.open_device(self._device), options)
        self._functions: dict[tuple[Parameter, ...], Function] = {}
        """By the initialisers that the feed overrides."""

    @property
    def device(self) -> DeviceInfo:
        """Where the model runs."""
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        return [_describe(parameter) for parameter in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_describe(parameter) for parameter in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return [_describe(parameter) for parameter in self._model.overridable]

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._model.metadata)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[NDArray]:
        """The named outputs, or all of them for None, as new arrays."""
        if run_options is not None:
            raise UnsupportedError("run_options must be None")
        function, arrays = self._bind(input_feed)
        return cast(list[NDArray], function(self._select(output_names), arrays))

    def run_on_device(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        download: Sequence[str] = (),
    ) -> list[Any]:
        """Like `run`, but each output is a `DeviceArray`, unless `download` names it."""
        selection, wanted = self._select(output_names), self._select(download) if download else ()
        function, arrays = self._bind(input_feed)
        resident = frozenset(i for i, name in enumerate(selection) if name not in wanted)
        results, device = function(selection, arrays, resident), self._runner.device
        return [held(x, device) if i in resident else x for i, x in enumerate(results)]

    def _report(self, input_feed: Mapping[str, Any]) -> Report:
        function, arrays = self._bind(input_feed)
        return function.report(self._names, arrays)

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

    def _bind(self, feed: Mapping[str, Any]) -> tuple[Function, list[Data]]:
        model = self._model
        if not isinstance(feed, Mapping):
            raise InputError(
                f"inputs must be a dict of names and arrays, got {type(feed).__name__}"
            )
        overridden = tuple(parameter for parameter in model.overridable if parameter.name in feed)
        parameters = (*model.inputs, *overridden)
        if len(feed) != len(parameters) or any(p.name not in feed for p in parameters):
            raise self._mismatch(feed, parameters)
        arrays = [_checked(parameter, feed[parameter.name]) for parameter in parameters]
        if self._runner.device is None:  # a GPU has its own copy of the weights
            model.files.verify()
        if model.graph.is_random:
            arrays.append(entropy(self._seed, next(self._calls)))
        if overridden not in self._functions:
            build = partial(translate, model, [parameter.name for parameter in parameters])
            everything = [*parameters, ENTROPY][: len(arrays)]
            self._functions.setdefault(overridden, Function(build, everything, self._runner))
        return self._functions[overridden], arrays

    def _mismatch(self, feed: Mapping[str, Any], parameters: Sequence[Parameter]) -> Error:
        names = [parameter.name for parameter in parameters]
        if unknown := [name for name in feed if name not in names]:
            if unknown[0] in self._model.graph.initializers:
                return UnsupportedError(
                    f"{unknown[0]!r} is a weight that the model does not offer as an input, "
                    "so a feed cannot override it"
                )
            return InputError(f"the model has no input {unknown[0]!r}; it has {_listed(names)}")
        missing = ", ".join(f"{p.name!r} ({p})" for p in parameters if p.name not in feed)
        return InputError(f"no value was given for input {missing}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _describe(parameter: Parameter) -> NodeArg:
    return NodeArg(parameter.name, type_name(parameter.dtype), list(parameter.shape or ()))


def _checked(parameter: Parameter, given: Any) -> Data:
    array: Data = given if type(given) in (np.ndarray, DeviceArray) else _as_array(parameter, given)
    if not array.dtype.isnative:
        array = np.asarray(array, array.dtype.newbyteorder("="))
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
