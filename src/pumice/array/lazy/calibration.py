"""Times a small and a large sum of products on the host and on a GPU, once for each GPU."""

import json
import platform
import timeit
from functools import cache
from typing import NamedTuple

import numpy as np

from pumice.array.lazy.compiling import executor_of
from pumice.core.dtypes import FLOAT32
from pumice.execution import CompiledFunction, Parameter
from pumice.runtime import cache as disk
from pumice.runtime import discovery
from pumice.runtime.arrays import on_device
from pumice.runtime.cpu import host
from pumice.runtime.device import DeviceInfo

_FOLDER = "calibrations"
_SMALL, _LARGE = 1 << 10, 1 << 21
_OPERATIONS = 2
_REPEATS = 7


class Calibration(NamedTuple):
    """All in seconds."""

    cpu_call: float
    cpu_addition: float
    gpu_call: float
    """With an upload and a download."""
    gpu_byte: float

    def seconds(self, operations: int, work: float, moved: int) -> tuple[float, float]:
        """On `cpu`, and on the GPU."""
        on_cpu = operations * self.cpu_call + work * self.cpu_addition
        return on_cpu, self.gpu_call + moved * self.gpu_byte


@cache
def calibration(gpu: DeviceInfo) -> Calibration:
    own = discovery.CPU.driver, host.usable_threads(), platform.node()
    key = str([Calibration._fields, gpu.name, gpu.driver, own]).encode()
    if stored := disk.read(_FOLDER, key):
        return Calibration(*json.loads(stored))
    (cpu_call, cpu_element), (gpu_call, gpu_element) = _time(discovery.CPU), _time(gpu)
    measured = Calibration(
        cpu_call / _OPERATIONS,
        cpu_element / _OPERATIONS,
        gpu_call,
        gpu_element / (2 * FLOAT32.itemsize),
    )
    disk.write(_FOLDER, key, json.dumps(measured).encode())
    return measured


def _time(device: DeviceInfo) -> tuple[float, float]:
    """The seconds of a call, and of each element, from the host to the host."""
    executor, parameters = executor_of(device, compiles=True), [Parameter("x", FLOAT32, (None,))]
    function = CompiledFunction(lambda _, x: [x[0] * x[0] + x[0]], parameters, executor)

    def seconds(length: int) -> float:
        x = np.ones(length, FLOAT32)

        def call() -> None:
            np.asarray(function((), [on_device(x, executor.device)], frozenset({0}))[0])

        return min(timeit.repeat(call, number=1, repeat=_REPEATS))

    small = seconds(_SMALL)
    return small, max(seconds(_LARGE) - small, 0) / _LARGE
