"""`InferenceSession`: a loaded model, on one device."""

import copy
import itertools
import os
import secrets
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pumice.compiler import Function, Options, Parameter, Precision, Report, runner
from pumice.compiler.profiling import Ceilings, Timing, TimingRunner, measure_ceilings
from pumice.core.errors import InputError, UnsupportedError
from pumice.onnx.loader import Metadata, load
from pumice.onnx.ports import Count, NodeArg, Port, gathered, tensor_count
from pumice.onnx.translate import ENTROPY, entropy, translate
from pumice.runtime import discovery
from pumice.runtime.arrays import Data, Lazy, held
from pumice.runtime.device import DeviceInfo

if TYPE_CHECKING:
    from pumice.array.ndarray import Array
    from pumice.onnx.recording import Recorder

_MOST_FUNCTIONS = 16


class InferenceSession:
    """Runs an ONNX model, given as a path or as bytes. Calls may come from several threads.

    `device` is "auto" or an id from `pumice.devices()`. `precision` is "exact", "high" or "half",
    and bounds the error of float32 products. Without `optimize`, nothing is fused. With a
    `seed`, the n-th call of every session draws the same random numbers. With `tune`, the first
    call at each shape times several kernels, and stores the fastest for later sessions too.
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
        tune: bool = False,
    ) -> None:
        self._options = Options(precision, optimize, tune)
        if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
            raise InputError(f"a seed is an integer from 0 to 2**64 - 1, got {seed!r}")
        self._seed = secrets.randbits(64) if seed is None else int(seed)
        self._calls = itertools.count()
        with discovery.opening(device):
            self._model = load(model)
        self._device = discovery.resolve(device, warn=True)
        self._names = tuple(output.name for output in self._model.outputs)
        self._runner = runner(discovery.open_device(self._device), self._options)
        self._functions: dict[Hashable, Function] = {}
        """By the initialisers that the feed overrides, and the lengths of its sequences."""

    @property
    def device(self) -> DeviceInfo:
        """Where the model runs."""
        return self._device

    def get_inputs(self) -> list[NodeArg]:
        return [port.describe() for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [port.describe() for port in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return [port.describe() for port in self._model.overridable]

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._model.metadata)

    def get_weights(self) -> "dict[str, Array]":
        """Copies of its float initialisers, but for scalars, statistics and scales. See `run`."""
        return self._recorder.weights()

    @cached_property
    def _recorder(self) -> "Recorder":
        from pumice.onnx.recording import Recorder

        return Recorder(self._model, self._device.id, self._seed)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
        *,
        weights: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None, as new arrays. A sequence is a list.

        They are NumPy's, unless an input is a `pumice.array.Array`: then they are such arrays too.
        `weights` take the place of the model's own. With them, or under `jit` or `grad`, the model
        is recorded as array code is.
        """
        if run_options is not None:
            raise UnsupportedError("run_options must be None")
        ports, selection = self._ports(input_feed), self._select(output_names)
        lazy = next((x for x in input_feed.values() if isinstance(x, Lazy)), None)
        if weights is not None or (lazy is not None and lazy._is_traced()):
            feed = {port: input_feed.get(port.name) for port in ports}
            return self._recorder.run(selection, feed, {} if weights is None else weights)
        function, arrays = self._bind(input_feed, ports)
        if lazy is not None:
            return self._run_to_arrays(function, selection, arrays)
        results = function(selection, arrays)
        if self._model.gives_tensors:
            return results
        return gathered(np.asarray(results.pop()).tolist(), iter(results))

    def _run_to_arrays(
        self, function: Function, selection: tuple[str, ...], arrays: Sequence[Data]
    ) -> list[Any]:
        from pumice.array import asarray

        device, gives_tensors = self._runner.device, self._model.gives_tensors
        results = function(selection, arrays, frozenset(range(len(selection) * gives_tensors)))
        counts = None if gives_tensors else np.asarray(results.pop()).tolist()
        outputs = [asarray(held(x, device)) for x in results]
        return outputs if counts is None else gathered(counts, iter(outputs))

    def run_on_device(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        download: Sequence[str] = (),
    ) -> list[Any]:
        """Like `run`, but each output is a `DeviceArray`, unless `download` names it."""
        if not self._model.gives_tensors:
            raise UnsupportedError("sequences and optionals cannot stay on the device")
        selection, wanted = self._select(output_names), self._select(download) if download else ()
        function, arrays = self._bind(input_feed)
        resident = frozenset(i for i, name in enumerate(selection) if name not in wanted)
        results, device = function(selection, arrays, resident), self._runner.device
        return [held(x, device) if i in resident else x for i, x in enumerate(results)]

    def _report(self, input_feed: Mapping[str, Any]) -> Report:
        function, arrays = self._bind(input_feed)
        return function.report(self._names, arrays)

    def _profile(self, input_feed: Mapping[str, Any]) -> tuple[list[Timing], Ceilings]:
        if (device := self._runner.device) is None:
            raise UnsupportedError("cpu has no kernels to profile: choose a GPU with --device")
        twin, timer = copy.copy(self), TimingRunner(device, self._options)
        twin._runner, twin._functions = timer, {}
        twin.run(None, input_feed)
        reach = measure_ceilings(device)  # after compiling, so that it also warms the device up
        timer.timings = []
        twin.run(None, input_feed)
        return timer.timings, reach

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

    def _ports(self, feed: Mapping[str, Any]) -> tuple[Port, ...]:
        """The inputs, and then the initialisers that `feed` overrides."""
        if not isinstance(feed, Mapping):
            raise InputError(
                f"inputs must be a dict of names and arrays, got {type(feed).__name__}"
            )
        ports = (*self._model.inputs, *(x for x in self._model.overridable if x.name in feed))
        self._check_names(feed, ports)
        return ports

    def _bind(
        self, feed: Mapping[str, Any], ports: tuple[Port, ...] = ()
    ) -> tuple[Function, list[Data]]:
        model, ports = self._model, ports or self._ports(feed)
        overridden = ports[len(model.inputs) :]
        arrays: list[Data] = []
        counts = tuple([port.take(feed.get(port.name), arrays) for port in ports])
        if self._runner.device is None:  # cpu computes straight from mapped files
            model.files.verify()
        if model.graph.is_random:
            arrays.append(entropy(self._seed, next(self._calls)))
        function = self._functions.get((overridden, counts))
        return function or self._new_function(overridden, counts), arrays

    def _new_function(self, overridden: tuple[Port, ...], counts: tuple[Count, ...]) -> Function:
        given = dict(zip((*self._model.inputs, *overridden), counts, strict=True))
        parameters: list[Parameter] = [x for x, n in given.items() for _ in range(tensor_count(n))]
        parameters += [ENTROPY] * self._model.graph.is_random
        function = Function(partial(translate, self._model, given), parameters, self._runner)
        # A new dict, since other threads read this one.
        recent = list(self._functions.items())[1 - _MOST_FUNCTIONS :]
        self._functions = {**dict(recent), (overridden, counts): function}
        return function

    def _check_names(self, feed: Mapping[str, Any], ports: Sequence[Port]) -> None:
        absent = [port for port in ports if port.name not in feed]
        if len(feed) + len(absent) > len(ports):
            names = [port.name for port in ports]
            unknown = next(name for name in feed if name not in names)
            if unknown in self._model.graph.initializers:
                raise UnsupportedError(
                    f"{unknown!r} is a weight that the model does not offer as an input, "
                    "so a feed cannot override it"
                )
            raise InputError(f"the model has no input {unknown!r}; it has {_listed(names)}")
        if absent and (missing := [f"{x.name!r} ({x})" for x in absent if not x.is_optional]):
            raise InputError(f"no value was given for input {', '.join(missing)}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
