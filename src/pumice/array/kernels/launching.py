"""The `KernelFunction` class."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np

from pumice import lang as pl
from pumice import ops
from pumice.array.core import views
from pumice.array.core.conversion import WEAK, astype, number, to_array
from pumice.array.core.ndarray import Array
from pumice.array.core.recording import record_many
from pumice.array.functions.creation import is_filled, is_unset, zeros
from pumice.array.functions.info import size
from pumice.array.kernels import tuning
from pumice.array.kernels.signatures import declarations, grid_of, group_of
from pumice.array.lazy import execution, offload, tracing
from pumice.array.lazy.compiling import executor_of
from pumice.array.lazy.floats import FloatTracer, concrete
from pumice.array.lazy.tape import AUTO, common_device
from pumice.array.transforms.guards import PythonGuard
from pumice.array.transforms.reachable import reachable
from pumice.codegen.listing import adapted, listing
from pumice.core import dtypes
from pumice.core.dtypes import FLOAT32, FLOAT64, UINT32, DType
from pumice.core.errors import ArgumentError, InputError, UnsupportedError
from pumice.core.features import Features
from pumice.core.sizes import Shape
from pumice.ir.kernel import Kernel as Traced
from pumice.kernels.users import INTERPRETER, KernelParameter, ParameterRole, UserKernel
from pumice.ops.launching import GraphTensor, launch
from pumice.runtime import discovery
from pumice.runtime.device import DeviceInfo

_MOST_VERSIONS = 1024
_MOST_ALIKE = 16
_MOST_ELEMENTS = 2**31 - 1


class _Version(NamedTuple):
    kernel: UserKernel
    guard: PythonGuard
    """On the globals and closure variables that are compiled in."""
    is_shared: bool
    """Whether the kernel has no copy of some of those, and so must compile before they change."""


class KernelFunction:
    """What `pumice.kernel` makes of a function."""

    def __init__(
        self, python: Callable[..., None], *, checked: bool, relaxed: bool, interpreted: bool
    ) -> None:
        functools.update_wrapper(self, python)
        self._name, self._function = python.__name__, pl.function(python)
        self._signature, self._declared = inspect.signature(python), declarations(python)
        self._options = {
            "is_checked": checked,
            "is_strict": not relaxed,
            "is_interpreted": interpreted,
        }
        self._alike: Callable[..., list[_Version]] = functools.lru_cache(_MOST_VERSIONS)(
            lambda *_: []
        )

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentError(f"a kernel runs by `{self._name}.launch(..., threads=...)`")

    def launch(
        self, *args: Any, threads: Any = None, groups: Any = None, group: Any = None, **kwargs: Any
    ) -> None:
        """Record a run, which assigns to the outputs. It takes `threads` or `groups`.

        Each is a count, or up to three. `threads` is rounded up to whole groups of `group` threads.
        """
        sizes, counts = grid_of(threads, groups, group)
        given = self._bind(args, kwargs)
        if any(isinstance(x, GraphTensor) for x in given.values()):
            self._in_graph(given, sizes, counts)
        else:
            self._on_arrays(given, sizes, counts)

    def source(self, target: str, /, *args: Any, group: Any = None, **kwargs: Any) -> str:
        """The code for arguments like these, in "ir", "spirv", "wgsl", "cuda" or "hip"."""
        given = self._bind(args, kwargs)
        arrays = self._arrays(given)
        version = self._version_for(given, arrays, group_of(group)).kernel
        features = adapted(_features(_device_of(arrays.values())), target)
        return listing(_traced(version, features), features, target)

    def tune(
        self, *args: Any, candidates: Iterable[Mapping[str, Any]], **kwargs: Any
    ) -> dict[str, Any]:
        """The fastest of `candidates`, each of which is more keywords for `launch`.

        They must give the same results. Those that the device cannot run are left out. The outputs
        do not change.
        """

        def run(candidate: Mapping[str, Any]) -> list[Array]:
            keywords = {**kwargs, **candidate}
            grid = grid_of(*(keywords.pop(key, None) for key in ("threads", "groups", "group")))
            given = self._bind(args, keywords)
            for name, x in self._arrays(given).items():
                is_output = self._declared[name].role is ParameterRole.OUTPUT
                given[name] = x.compute().copy() if is_output else x.compute()
            self._on_arrays(given, *grid)
            return [given[name] for name in self._with(ParameterRole.OUTPUT)]

        return tuning.fastest(self._name, run, candidates)

    def _with(self, *roles: ParameterRole | None) -> list[str]:
        return [name for name, declared in self._declared.items() if declared.role in roles]

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(f"{self._name}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def _number_dtype(self, name: str, tensors: Iterable[Any]) -> DType:
        is_wide = any(x.dtype == FLOAT64 for x in tensors)
        return self._declared[name].dtype or (FLOAT64 if is_wide else FLOAT32)

    def _require_number(self, name: str, x: Any, dtype: DType) -> None:
        is_float = isinstance(x, float | FloatTracer) or dtypes.is_float(getattr(x, "dtype", dtype))
        if getattr(x, "shape", ()) or (is_float and not dtypes.is_float(dtype)):
            raise ArgumentError(f"{self._name}: `{name}` takes one {dtype}")

    def _arrays(self, given: Mapping[str, Any]) -> dict[str, Array]:
        arrays = {
            name: to_array(given[name])
            for name in self._with(ParameterRole.INPUT, ParameterRole.OUTPUT)
        }
        tensors = list(arrays.values())
        for name in self._with(ParameterRole.NUMBER):
            x, dtype = given[name], self._number_dtype(name, tensors)
            x = x.item() if isinstance(x, np.integer) else x  # which is then checked to fit
            x = x if type(x) in WEAK and type(x) is not complex else to_array(x)
            self._require_number(name, 0.0 if type(x) is FloatTracer else x, dtype)
            arrays[name] = (
                astype(x, dtype, copy=False) if type(x) is Array else Array(number(x, dtype))
            )
        return arrays

    def _version_for(
        self, given: Mapping[str, Any], tensors: Mapping[str, Any], group: tuple[int, ...]
    ) -> _Version:
        parameters, constants = [], []
        for name, (role, _) in self._declared.items():
            if role is None:
                value = concrete(given[name])
                if not isinstance(value, Hashable):
                    raise ArgumentError(f"{self._name}: `{name}` is a constant, and needs a hash")
                constants.append((name, repr(value), value))  # 1, 1.0 and True are equal
                continue
            if (x := tensors[name]).dtype not in dtypes.ALL:
                raise ArgumentError(f"{self._name}: `{name}` is {x.dtype}, which no kernel takes")
            if math.prod(x.shape) > _MOST_ELEMENTS:
                raise UnsupportedError(f"{self._name}: `{name}` has 2^31 elements or more")
            parameters.append(KernelParameter(name, role, x.dtype, len(x.shape)))
        key = tuple(parameters), tuple(constants), group
        alike = self._alike(*key)
        if (version := next((x for x in alike if x.guard.holds()), None)) is None:
            alike[:] = [version := self._new_version(*key), *alike[: _MOST_ALIKE - 1]]
        if trace := tracing.outermost():
            trace.guards.append(version.guard.holds)
            trace.is_urgent |= version.is_shared
        return version

    def _new_version(
        self,
        parameters: tuple[KernelParameter, ...],
        constants: tuple[tuple[str, str, Any], ...],
        group: tuple[int, ...],
    ) -> _Version:
        values = {name: value for name, _, value in constants}
        kernel = UserKernel(self._function, parameters, values, group, **self._options)
        return _Version(kernel, *reachable(self._function, *values.values()))

    def _on_arrays(self, given: Mapping[str, Any], group: tuple[int, ...], groups: Shape) -> None:
        arrays, names = self._arrays(given), self._with(ParameterRole.OUTPUT)
        outputs = [arrays[name] for name in names]
        for i, (name, x) in enumerate(zip(names, outputs, strict=True)):
            if not isinstance(given[name], Array | np.ndarray):
                raise ArgumentError(f"{self._name}: `{name}` is written to, and must be an array")
            if isinstance(given[name], np.ndarray) and not given[name].flags.writeable:
                raise InputError(f"{self._name}: `{name}` is written to, but is read-only")
            views.require_writable(x)
            if any(views.overlap(x, other) for other in outputs[:i]):
                raise InputError(f"{self._name}: `{name}` overlaps another output")
        version, _, is_shared = self._version_for(given, arrays, group)
        _check(version, _device_of(arrays.values()))
        inputs = [arrays[name] for name in self._with(ParameterRole.INPUT, ParameterRole.NUMBER)]
        unset = tuple(map(is_unset, outputs))
        run = functools.partial(record_many, launch, inputs, kernel=version, name=self._name)
        if version.is_checked and not any(x.size for x in outputs) and 0 not in groups:
            # No output would ever need the run, so it gets a result that only its checks write to.
            views.checked(run([*outputs, zeros(1, UINT32)], groups, unset=(*unset, False))[-1])
            return
        results = run(outputs, groups, unset=unset)
        is_ours = all(given[name] is x for name, x in zip(names, outputs, strict=True))
        if version.is_checked and is_ours and not all(map(is_filled, outputs)):
            # As a step, so that an index out of bounds leaves the outputs whole.
            return views.assign_all([*zip(outputs, results, strict=True)])
        if not is_ours:
            execution.compute_checked([x.node for x in results])
        elif results and (is_shared or (version.is_checked and not all(unset))):
            max(results, key=size).compute()
        for name, result in zip(names, results, strict=True):
            if isinstance(given[name], np.ndarray):
                given[name][...] = np.asarray(result)
            else:
                views.assign(given[name], result)

    def _in_graph(self, given: Mapping[str, Any], group: tuple[int, ...], groups: Shape) -> None:
        targets = [given[name] for name in self._with(ParameterRole.OUTPUT)]
        if not all(isinstance(x, GraphTensor) for x in targets):
            raise ArgumentError(f"{self._name}: in an operator, make outputs with `onnx.empty`")
        values = {
            name: x._value
            if isinstance(x := given[name], GraphTensor)
            else ops.constant(np.array(x))
            for name in self._with(ParameterRole.INPUT, ParameterRole.OUTPUT)
        }
        tensors = list(values.values())
        for name in self._with(ParameterRole.NUMBER):
            x, dtype = given[name], self._number_dtype(name, tensors)
            self._require_number(name, x, dtype)
            values[name] = (
                ops.cast(x._value, dtype) if isinstance(x, GraphTensor) else ops.constant(x, dtype)
            )
        version = self._version_for(given, values, group).kernel
        _check(version, discovery.CPU)
        inputs = [values[name] for name in self._with(ParameterRole.INPUT, ParameterRole.NUMBER)]
        olds, unset = zip(*((x._value, x._is_unset) for x in targets), strict=True)
        results = launch(inputs, olds, groups, kernel=version, unset=unset)
        for target, result in zip(targets, results, strict=True):
            target._value, target._is_unset = result, False


def _device_of(arrays: Iterable[Array]) -> DeviceInfo:
    named = functools.reduce(
        functools.partial(common_device, "a kernel"), (x.device for x in arrays)
    )
    return discovery.resolve(offload.label(None) if named == AUTO else named)


def _features(device: DeviceInfo) -> Features:
    opened = executor_of(device).device
    return INTERPRETER if opened is None else opened.features


def _traced(version: UserKernel, features: Features) -> Traced:
    """In a real launch, the numbers of one dtype share a buffer."""
    numbers = [x.dtype for x in version.parameters if x.role is ParameterRole.NUMBER]
    widened = replace(
        features, max_bindings=features.max_bindings + len(numbers) - len(set(numbers))
    )
    return version.plain(is_checked=version.is_checked).build(widened, "")[0].traced.kernel


def _check(version: UserKernel, device: DeviceInfo) -> None:
    """So that a mistake shows at the launch, not when its result is needed."""
    if (features := _features(device)) not in version.fits:
        try:
            _traced(version, features)
        except UnsupportedError as error:
            raise type(error)(f"{version.name}, on {device.id}: {error}") from None
        version.fits.add(features)


@overload
def kernel(function: Callable[..., None], /) -> KernelFunction: ...
@overload
def kernel(
    *, checked: bool = True, relaxed: bool = False, interpreted: bool = False
) -> Callable[[Callable[..., None]], KernelFunction]: ...
def kernel(
    function: Any = None,
    /,
    *,
    checked: bool = True,
    relaxed: bool = False,
    interpreted: bool = False,
) -> Any:
    """Makes a GPU kernel of a function in the language of `pumice.lang`.

    Without `checked`, an index out of bounds is undefined on a GPU. With `relaxed`, the driver may
    reorder float arithmetic, and float32 takes the hardware's division, roots, `exp` and `log`.
    With `interpreted`, `cpu` never compiles it.
    """
    make = functools.partial(
        KernelFunction, checked=checked, relaxed=relaxed, interpreted=interpreted
    )
    return make if function is None else make(function)
