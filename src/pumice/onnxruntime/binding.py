"""`IOBinding`: where a run finds its inputs, and leaves its outputs."""

import ctypes
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice.core.dtypes import NDArray
from pumice.onnx.descriptions import BoundOutput
from pumice.onnxruntime import errors
from pumice.onnxruntime.values import HOST, Handle, OrtValue, as_dtype, require_fit
from pumice.runtime import ownership


class IOBinding:
    def __init__(self, session: Any) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | str] = {}
        """A value to fill, or the type of device on which to make one."""
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        self._inputs[name] = _at(name, device_type, element_type, shape, buffer_ptr)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = HOST,
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = device_type.lower()
        elif element_type is None or shape is None:
            raise errors.InvalidArgument(
                f"the buffer of {name!r} needs an element_type and a shape"
            )
        else:
            self.bind_ortvalue_output(name, _at(name, device_type, element_type, shape, buffer_ptr))

    def get_outputs(self) -> list[OrtValue]:
        """In the order of their binding."""
        if missing := [name for name in self._outputs if name not in self._results]:
            raise errors.Fail(f"output {missing[0]!r} has no value before run_with_iobinding")
        return [self._results[name] for name in self._outputs]

    def copy_outputs_to_cpu(self) -> list[NDArray]:
        return [np.array(value) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Nothing is ever pending: copies and runs end before they return."""

    def synchronize_outputs(self) -> None:
        """See `synchronize_inputs`."""

    def _run(self, run_options: Any) -> None:
        if not self._outputs:
            raise errors.InvalidArgument("no output is bound")
        places = {
            name: target if isinstance(target, str) else target.device_name()
            for name, target in self._outputs.items()
        }
        on_device = [name for name, place in places.items() if place != HOST]
        results = self._session._run(
            list(places), self._inputs, run_options, on_device, self._bound()
        )
        pairs = list(zip(self._outputs.items(), results, strict=True))
        for (name, target), data in pairs:  # first, so that an error changes none of them
            if isinstance(target, OrtValue):
                require_fit(target, data.shape, data.dtype, f"the buffer of output {name!r}")
        for (name, target), data in pairs:
            value = OrtValue(data, places[name])
            if isinstance(target, OrtValue):
                target.update_inplace(value)
                value = target
            self._results[name] = value

    def _bound(self) -> list[BoundOutput]:
        """The outputs that have a value to fill. One on a device may also be one input's."""
        values = {name: x for name, x in self._outputs.items() if isinstance(x, OrtValue)}
        uses = Counter(map(id, (*self._inputs.values(), *values.values())))
        inputs = {
            id(x): name
            for name, x in self._inputs.items()
            if uses[id(x)] == 2 and isinstance(x, OrtValue) and x.device_name() != HOST
        }
        own = ownership.own_memory([x._data for x in values.values()], range(len(values)))
        return [
            BoundOutput(name, x._data.shape, x._data.dtype, inputs.get(id(x)), i in own)
            for i, (name, x) in enumerate(values.items())
        ]


def _at(
    name: str, device_type: str, element_type: Any, shape: Sequence[int], pointer: int
) -> OrtValue:
    dtype, sizes = as_dtype(element_type), [int(size) for size in shape]
    if isinstance(pointer, Handle):
        require_fit(pointer.value, sizes, dtype, f"the buffer of {name!r}")
        return pointer.value
    if device_type.lower() != HOST:
        raise errors.NotImplemented(
            f"{name!r} is bound to a raw pointer on {device_type!r}, which Pumice cannot reach: "
            "bind an OrtValue, or memory on 'cpu'"
        )
    if min(sizes, default=0) < 0:
        raise errors.InvalidArgument(f"the buffer of {name!r} has a negative size: {sizes}")
    if not (length := math.prod(sizes) * dtype.itemsize):
        return OrtValue(np.empty(sizes, dtype))
    if not pointer:
        raise errors.InvalidArgument(f"the buffer of {name!r} is a null pointer")
    memory = (ctypes.c_char * length).from_address(int(pointer))
    return OrtValue(np.frombuffer(memoryview(memory), dtype).reshape(sizes))
