"""Traces functions, and runs and caches their plans on one device or several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pumice.compiler.options import Options
from pumice.core.errors import InputError
from pumice.execution.executor.cpu import CpuExecutor
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.interface import DeviceExecutor
from pumice.execution.executor.report import Report
from pumice.execution.executor.uncompiled import NumpyExecutor
from pumice.execution.trace.function import CompiledFunction
from pumice.execution.trace.tracing import Parameter
from pumice.runtime import discovery
from pumice.runtime.budgets import limited
from pumice.runtime.cpu import host, pool
from pumice.runtime.device import Device, DeviceInfo

__all__ = ["CompiledFunction", "Parameter", "Report", "executor", "open_executors"]


def executor(device: Device | None, options: Options, limit: int | None = None) -> DeviceExecutor:
    """`limit` is in bytes."""
    if device is not None:
        return GpuExecutor(limited(device, limit), options)
    if (processor := host.processor()) and pool.is_usable():
        return CpuExecutor(processor, options, limit)
    return NumpyExecutor(limit)


def open_executors(
    devices: Sequence[DeviceInfo], options: Options, memory_limit: Any
) -> list[DeviceExecutor]:
    """`memory_limit` is as a user gives it: bytes for each device, a dict of those, or None."""
    if len(set(devices)) < len(devices):
        raise InputError(f"a device is named twice among {', '.join(x.id for x in devices)}")
    pairs = zip(devices, _limits(memory_limit, devices), strict=True)
    return [executor(discovery.open_device(info), options, limit) for info, limit in pairs]


def _limits(given: Any, devices: Sequence[DeviceInfo]) -> list[int | None]:
    ids = [device.id for device in devices]
    by_id = given if isinstance(given, Mapping) else dict.fromkeys(ids, given)
    for name, limit in by_id.items():
        if name not in ids:
            raise InputError(f"memory_limit names {name!r}, but the devices are {', '.join(ids)}")
        is_number = isinstance(limit, int | float | np.integer) and not isinstance(limit, bool)
        if limit is not None and not (is_number and 1 <= limit < 2**63):
            raise InputError(f"memory_limit must be a positive number of bytes, got {limit!r}")
    return [None if by_id.get(name) is None else int(by_id[name]) for name in ids]
