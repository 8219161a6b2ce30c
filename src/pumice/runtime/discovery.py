"""Lists the devices, and turns an id or "auto" into one of them."""

import os
import platform
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import numpy as np

from pumice.core.errors import Error, InputError, NoGpuWarning, UnknownDeviceError
from pumice.runtime import cuda, vulkan, webgpu, workers
from pumice.runtime.cpu import host
from pumice.runtime.device import MATRICES, Device, DeviceInfo
from pumice.runtime.surveys import Survey


class BackEnd(Protocol):
    """A folder beside this file."""

    @property
    def survey(self) -> Callable[[], Survey[Device]]: ...


CPU = DeviceInfo(
    id="cpu",
    name=platform.machine(),
    kind="cpu",
    memory=None,
    features=frozenset({"bfloat16", "float16", "float64", "int8", "int16", "int64"}),
    driver=f"NumPy {np.__version__}" + " and llvmlite" * host.has_compiler(),
)
_AUTOMATIC = ("discrete", "integrated", "virtual")  # a software driver is slower than `cpu`
_BACK_ENDS: dict[str, BackEnd] = {"vulkan": vulkan, "cuda": cuda, "webgpu": webgpu}
_WITHOUT_COMPILER = (
    ' With `pip install "pumice[cpu]"` it compiles for the CPU, which is far faster.'
)
_first_warning = threading.Lock()


def _by_speed(system: str) -> tuple[BackEnd, ...]:
    """MoltenVK makes a slow call of each float operation that must not be fused, and loses -0."""
    return (webgpu, vulkan) if system == "darwin" else (cuda, vulkan, webgpu)


_PREFERRED = _by_speed(sys.platform)


def devices() -> list[DeviceInfo]:
    """Every device that Pumice can use. `cpu` is always there, and last."""
    return [
        *(device for back_end in _BACK_ENDS.values() for device in back_end.survey().devices),
        CPU,
    ]


def cards() -> list[list[DeviceInfo]]:
    """`devices()`, with those together that reach one card through different back ends.

    Where a device has no UUID, it goes with the first card of its name that is still free.
    """
    found: list[tuple[bytes | None, list[DeviceInfo]]] = []
    for back_end in _BACK_ENDS.values():
        survey, free = back_end.survey(), list(found)
        for device in survey.devices:
            own = survey.identities.get(device.id)
            same = (x for x in free if (x[0] == own if own else x[1][0].name == device.name))
            if card := next(same, None):
                free.remove(card)
                card[1].append(device)
            else:
                found.append((own, [device]))
    return [*(card for _, card in found), [CPU]]


def best_gpu() -> DeviceInfo | None:
    """Of the first back end that has a GPU. The later ones are not started."""
    last_resorts = []
    for back_end in _PREFERRED:
        gpus = [device for device in back_end.survey().devices if device.kind in _AUTOMATIC]
        for gpu in sorted(gpus, key=lambda d: (_AUTOMATIC.index(d.kind), -(d.memory or 0))):
            if back_end is cuda and MATRICES not in gpu.features:
                last_resorts.append(gpu)  # only Vulkan has Turing's tensor cores
            elif back_end is not cuda or cuda.survey().works(gpu.id):
                return gpu
    return next((gpu for gpu in last_resorts if cuda.survey().works(gpu.id)), None)


def gpus_beside(gpu: DeviceInfo) -> list[DeviceInfo]:
    """All GPUs of its back end, in that one's order, but discrete ones first."""
    found = _BACK_ENDS[gpu.id.partition(":")[0]].survey().devices
    return [device for kind in _AUTOMATIC for device in found if device.kind == kind]


def problems() -> list[str]:
    """Why a GPU may be missing from `devices()`, each with what to do about it."""
    found = [problem for back_end in _BACK_ENDS.values() for problem in back_end.survey().problems]
    return found + ([] if best_gpu() else vulkan.explain_absence(vulkan.survey()))


def resolve(name: str, *, warn: bool = False) -> DeviceInfo:
    """The device that `name` stands for. "auto" follows PUMICE_DEVICE where that is set."""
    origin = ""
    if name == "auto" and (chosen := os.environ.get("PUMICE_DEVICE", "").strip()):
        name, origin = chosen, " (from PUMICE_DEVICE)"
    if name == "cpu":
        return CPU
    if name == "auto":
        gpu = best_gpu()
        if gpu is None and warn and _first_warning.acquire(blocking=False):
            message = "Pumice found no GPU, and runs on the CPU. `pumice devices` says why."
            message += _WITHOUT_COMPILER * (not host.has_compiler())
            warnings.warn(message, NoGpuWarning, stacklevel=3)
        return gpu or CPU
    back_end = _BACK_ENDS.get(name.partition(":")[0])
    for device in back_end.survey().devices if back_end else ():
        if device.id == name:
            return device
    known = ", ".join(repr(device.id) for device in devices())
    raise UnknownDeviceError(
        f"there is no device {name!r}{origin}; this machine has {known}. "
        "`pumice devices` says why one may be missing."
    )


@contextmanager
def opening(name: str) -> Iterator[None]:
    """Meanwhile, let the driver start. Its errors show when the device is asked for."""

    def start() -> None:
        with suppress(Error):
            open_device(resolve(name))

    with ThreadPoolExecutor(1, "pumice-open") as pool:
        workers.start(pool, start)
        yield


def device_names(device: Any) -> list[str]:
    listed = [device] if isinstance(device, str | DeviceInfo) else device
    if not isinstance(listed, list | tuple) or not listed:
        raise InputError(f"device must be an id or a list of ids, got {device!r}")
    names = [x.id if isinstance(x, DeviceInfo) else x for x in listed]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"device must be an id or a list of ids, got {device!r}")
    return names


def open_device(info: DeviceInfo) -> Device | None:
    """None for `cpu`, which needs no runtime."""
    return None if info is CPU else _BACK_ENDS[info.id.partition(":")[0]].survey().open(info.id)
