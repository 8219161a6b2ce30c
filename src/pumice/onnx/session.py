"""`InferenceSession`: a loaded model, on its devices.

This module imports little, so that a session can start the driver before the compiler is imported.
"""

from __future__ import annotations

import copy
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pumice.compiler.options import Options, Precision
from pumice.core.caching import cached_property
from pumice.core.errors import InputError, UnsupportedError
from pumice.core.gates import Gate
from pumice.onnx import replicas
from pumice.onnx.descriptions import BoundOutput, Metadata, NodeArg
from pumice.onnx.feeds import Count, entropy, gathered
from pumice.onnx.origins import Fingerprint, Origin
from pumice.onnx.replicas import Replica
from pumice.runtime import discovery
from pumice.runtime.arrays import Data, Lazy, held, wait_for
from pumice.runtime.device import DeviceInfo

if TYPE_CHECKING:
    from pumice.array.core.ndarray import Array
    from pumice.execution import CompiledFunction, Report
    from pumice.execution.executor.profiling import Ceilings, Timing
    from pumice.onnx.loading.model import Model
    from pumice.onnx.ports import Port
    from pumice.onnx.recording import ModelRecorder
    from pumice.onnx.shared_buffers import Pairs

_Kind = tuple[tuple["Port", ...], tuple[Count, ...]]
"""Of a feed: the initialisers that it overrides, and the lengths of its sequences."""

_MOST_FUNCTIONS = 16


class InferenceSession:
    """Runs an ONNX model, given as a path or as bytes. Calls may come from several threads.

    `device` is "auto", an id from `pumice.devices()`, or a list of ids. The model is then split
    over those or, with `replicate`, copied to each. `memory_limit` is in bytes for each device, or
    a dict of those by id. `precision` is "exact", "high" or "half", and bounds the error of float32
    products. Without `optimize`, nothing is fused. With a `seed`, the n-th call of every session
    draws the same random numbers. With `tune`, the first call at each shape times several kernels,
    and stores the fastest for later sessions too. `threads` limits those of `cpu`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        /,
        *,
        device: str | Sequence[str] = "auto",
        precision: Precision = "high",
        memory_limit: int | Mapping[str, int | None] | None = None,
        replicate: bool = False,
        optimize: bool = True,
        seed: int | None = None,
        tune: bool = False,
        threads: int | None = None,
    ) -> None:
        self._options = Options(precision, optimize, tune, threads=threads)
        if seed is not None and not (isinstance(seed, int | np.integer) and 0 <= seed < 2**64):
            raise InputError(f"a seed is an integer from 0 to 2**64 - 1, got {seed!r}")
        self._seed = int.from_bytes(os.urandom(8)) if seed is None else int(seed)
        self._calls, names = itertools.count(), discovery.device_names(device)
        with discovery.opening(names[0]):
            from pumice.onnx.compiling import open_replicas
            from pumice.onnx.loading.loader import load

            loaded = load(model)
        self._open: tuple[Model, Origin] | None = loaded, Origin(model, loaded)
        self._devices = tuple(discovery.resolve(name, warn=True) for name in names)
        self._names = tuple(output.name for output in self._model.outputs)
        self._replicas = open_replicas(self._devices, self._options, memory_limit, replicate)
        self._has_cpu = discovery.CPU in self._devices
        self._is_split = len(self._replicas) < len(self._devices)
        # DLPack lends the memory of an array that names a CUDA device, which NumPy cannot take.
        self._hides_device = names[0] == "auto" and self.device.id.startswith("cuda")
        self._is_limited, self._gate = memory_limit is not None, Gate()
        limit = None if self._is_split or isinstance(memory_limit, Mapping) else memory_limit
        self._reopen = partial(
            type(self),
            precision=precision,
            memory_limit=limit,
            optimize=optimize,
            seed=seed,
            tune=tune,
            threads=threads,
        )

    @property
    def _parts(self) -> tuple[Model, Origin]:
        if (parts := self._open) is None:
            raise InputError("the session is closed")
        return parts

    @property
    def _model(self) -> Model:
        return self._parts[0]

    @property
    def device(self) -> DeviceInfo:
        """Where the model runs. Of several, the first."""
        return self._devices[0]

    @property
    def devices(self) -> tuple[DeviceInfo, ...]:
        return self._devices

    def close(self) -> None:
        """Give its memory back, once the calls under way have ended. Results stay valid."""
        self._open = None
        if not self._gate.has_this_thread:  # otherwise its call closes it, when that ends
            self._gate.alone(self._give_back)

    def _give_back(self) -> None:
        if recorder := vars(self).pop("_recorder", None):
            recorder.close()
        for replica in self._replicas:
            replica.functions = {}
            replica.executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """It opens again on "auto", since ids belong to a machine."""
        _, origin = self._parts
        return self._reopen, (origin.portable(),), origin.fingerprint()

    def __setstate__(self, pickled: Fingerprint) -> None:
        self._parts[1].require(pickled)

    def get_inputs(self) -> list[NodeArg]:
        return [port.describe() for port in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [port.describe() for port in self._model.outputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a feed may leave out."""
        return [port.describe() for port in self._model.overridable]

    def get_modelmeta(self) -> Metadata:
        return copy.deepcopy(self._model.outline.metadata)

    def get_weights(self) -> dict[str, Array]:
        """Copies of its float initialisers, but for scalars, statistics and scales. See `run`."""
        return self._recorder.weights()

    @cached_property
    def _recorder(self) -> ModelRecorder:
        from pumice.onnx.recording import ModelRecorder

        return ModelRecorder(self._model, self.device.id, self._seed, owner=self)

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
        lazy = None
        for given in input_feed.values():
            lazy = given if isinstance(given, Lazy) else lazy
        if weights is not None or (lazy is not None and lazy._is_traced()):
            if self._is_split or self._is_limited:
                raise UnsupportedError(
                    "with `weights`, `jit` or `grad`, a model runs as array code, on one device "
                    "and with no `memory_limit`: open a session without those"
                )
            feed = {port: input_feed.get(port.name) for port in ports}
            return self._recorder.run(selection, feed, {} if weights is None else weights)
        gives_tensors = self._model.gives_tensors
        device_outputs = frozenset(
            range(len(selection) if lazy is not None and gives_tensors else 0)
        )
        results = self._run(selection, input_feed, ports, device_outputs)
        counts = None if gives_tensors else np.asarray(results.pop()).tolist()
        if lazy is not None:
            from pumice.array import asarray

            wait_for(results)
            home = None if gives_tensors else self.device.id
            home = "auto" if self._is_split or self._hides_device else home
            results = [asarray(x, device=home) for x in results]
        return results if counts is None else gathered(counts, iter(results))

    def _run(
        self,
        selection: tuple[str, ...],
        feed: Mapping[str, Any],
        ports: tuple[Port, ...],
        device_outputs: frozenset[int],
    ) -> list[Any]:
        def call() -> list[Any]:
            arrays, kind = self._take(feed, ports)
            replica = self._replicas[0]
            try:
                replica = (
                    replicas.enter(self._replicas, arrays) if len(self._replicas) > 1 else replica
                )
                results = self._function(replica, *kind)(selection, arrays, device_outputs)
            finally:
                replica.calls.discard(threading.get_ident())
            for position in device_outputs:
                results[position] = held(results[position], replica.executor.device)
            return results

        return self._entered(call)

    def _entered(self, call: Callable[[], list[Any]]) -> list[Any]:
        try:
            return self._gate.beside_others(call)
        finally:
            if self._open is None:
                self.close()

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
        is_none = download is None or (isinstance(download, Sized) and not len(download))
        selection, wanted = self._select(output_names), () if is_none else self._select(download)
        device_outputs = frozenset(i for i, name in enumerate(selection) if name not in wanted)
        return self._run(selection, input_feed, self._ports(input_feed), device_outputs)

    def _run_over(
        self, names: Sequence[str], feed: Mapping[str, Any], bound: Sequence[BoundOutput]
    ) -> list[Data] | None:
        """As `run_on_device`. Inputs stay as they were if it fails, or an output does not fit.

        It gives None, and does nothing, for a session that is not on one GPU or takes sequences.
        """
        selection, ports = self._select(names), self._ports(feed)
        is_plain = self._model.gives_tensors and all(port.is_tensor for port in ports)
        if not is_plain or self._has_cpu or len(self._devices) > 1:
            return None
        inputs = [port.name for port in ports]
        targets = {selection.index(x.name): x for x in bound}
        pairs = tuple([(i, inputs.index(x.input)) for i, x in targets.items() if x.input])
        own = {new: old for new, old in pairs if targets[new].is_own}
        expected = {i: (x.shape, x.dtype) for i, x in targets.items()}

        def call() -> list[Data]:
            arrays, kind = self._take(feed, ports)
            function = self._function(self._replicas[0], *kind, pairs)
            results = function.step(selection, arrays, own, expected)
            return [held(x, function.executor.device) for x in results]

        return self._entered(call)

    def _report(self, input_feed: Mapping[str, Any]) -> Report:
        arrays, kind = self._take(input_feed, self._ports(input_feed))
        return self._function(self._replicas[0], *kind).report(self._names, arrays)

    def _profile(self, input_feed: Mapping[str, Any]) -> tuple[list[Timing], Ceilings]:
        from pumice.execution.executor.profiling import TimingExecutor, measure_ceilings

        if (device := self._replicas[0].executor.device) is None:
            what = "cpu" if len(self._devices) == 1 else "a split model"
            raise UnsupportedError(f"{what} has no kernels to profile: choose a GPU with --device")
        timer = TimingExecutor(device, self._options)
        clone = self._clone(_replicas=[Replica(timer)])
        clone.run(None, input_feed)
        reach = measure_ceilings(device)  # after compiling, so that it also warms the device up
        timer.timings = []
        clone.run(None, input_feed)
        return timer.timings, reach

    def _drawing(self, seed: int, call: int) -> InferenceSession:
        """The same session, whose next call draws what that call of a session with `seed` does."""
        return self._clone(_seed=seed, _calls=itertools.count(call))

    def _clone(self, **fields: Any) -> InferenceSession:
        """It shares all other fields. `copy.copy` would open the model again."""
        clone = object.__new__(InferenceSession)
        vars(clone).update(vars(self), **fields)
        return clone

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
        model = self._model
        if feed.keys() == model.input_names:
            return model.inputs
        ports = (*model.inputs, *(x for x in model.overridable if x.name in feed))
        self._check_names(feed, ports)
        return ports

    def _take(self, feed: Mapping[str, Any], ports: tuple[Port, ...]) -> tuple[list[Data], _Kind]:
        model, arrays = self._model, list[Data]()
        counts = tuple([port.take(feed.get(port.name), arrays) for port in ports])
        if self._has_cpu:  # it computes straight from mapped files
            model.files.verify()
        if model.is_random:
            arrays.append(entropy(self._seed, next(self._calls)))
        return arrays, (ports[len(model.inputs) :], counts)

    def _function(
        self,
        replica: Replica,
        overridden: tuple[Port, ...],
        counts: tuple[Count, ...],
        pairs: Pairs = (),
    ) -> CompiledFunction:
        if function := replica.functions.get(key := (overridden, counts, pairs)):
            return function
        from pumice.onnx.compiling import compiled

        function = compiled(*self._parts, replica.executor, overridden, counts, pairs)
        # A new dict, since other threads read this one.
        recent = list(replica.functions.items())[1 - _MOST_FUNCTIONS :]
        replica.functions = {**dict(recent), key: function}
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
