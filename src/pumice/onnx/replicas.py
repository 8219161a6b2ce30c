"""The devices of a session. A replica is one whole copy of its model, on one device or split."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pumice.compiler.options import Options
from pumice.core.errors import InputError
from pumice.execution import CompiledFunction, executor
from pumice.execution.executor.interface import Executor
from pumice.execution.partition.placement import rate
from pumice.execution.partition.stages import SplitExecutor
from pumice.runtime import discovery
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.device import DeviceInfo


@dataclass(eq=False)
class Replica:
    executor: Executor
    speed: float = 1
    functions: dict[Hashable, CompiledFunction] = field(default_factory=dict)
    calls: set[int] = field(default_factory=set)
    """The threads that are in it."""


def device_names(device: Any) -> list[str]:
    listed = [device] if isinstance(device, str | DeviceInfo) else device
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError(f"device must be an id or a list of ids, got {device!r}")
    names = [x.id if isinstance(x, DeviceInfo) else x for x in listed]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"device must be an id or a list of ids, got {device!r}")
    return names


def _limits(given: Any, devices: Sequence[DeviceInfo]) -> list[int | None]:
    ids = [device.id for device in devices]
    by_id = given if isinstance(given, Mapping) else dict.fromkeys(ids, given)
    for name, limit in by_id.items():
        if name not in ids:
            raise InputError(f"memory_limit names {name!r}, but the session has {', '.join(ids)}")
        is_number = isinstance(limit, int | float | np.integer) and not isinstance(limit, bool)
        if limit is not None and not (is_number and 1 <= limit < 2**63):
            raise InputError(f"memory_limit must be a positive number of bytes, got {limit!r}")
    return [None if by_id.get(name) is None else int(by_id[name]) for name in ids]


def open_replicas(
    devices: Sequence[DeviceInfo], options: Options, memory_limit: Any, replicate: bool
) -> list[Replica]:
    if not isinstance(replicate, bool | np.bool_):
        raise InputError(f"replicate must be True or False, got {replicate!r}")
    if len(set(devices)) < len(devices):
        raise InputError(f"a device is named twice among {', '.join(x.id for x in devices)}")
    pairs = zip(devices, _limits(memory_limit, devices), strict=True)
    executors = [executor(discovery.open_device(info), options, limit) for info, limit in pairs]
    if len(executors) > 1 and not replicate:
        return [Replica(SplitExecutor(executors))]
    return [Replica(x, rate(x.device.features if x.device else None)) for x in executors]


_choosing = threading.Lock()


def enter(replicas: Sequence[Replica], inputs: Sequence[Any]) -> Replica:
    """The replica that has the inputs, or else the fastest that is idle, or the one done soonest.

    The caller takes its thread out of the replica's `calls` again.
    """
    homes = {x.device for x in inputs if isinstance(x, DeviceArray)} - {"cpu"}

    def rank(replica: Replica) -> tuple[bool, bool, float]:
        is_home = replica.executor.device is not None and replica.executor.device.info.id in homes
        return not is_home, bool(replica.calls), (1 + len(replica.calls)) / replica.speed

    with _choosing:
        (replica := min(replicas, key=rank)).calls.add(threading.get_ident())
    return replica
