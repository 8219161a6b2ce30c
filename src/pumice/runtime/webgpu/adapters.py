"""Finds wgpu's adapters, and asks what each can do."""

import importlib.util
import os
import threading
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pumice.core import dtypes
from pumice.core.errors import DeviceError
from pumice.core.features import Features
from pumice.runtime.device import FORKED, DeviceInfo, Kind, labels
from pumice.runtime.webgpu.device import WebGpuDevice

_BACK_ENDS = ("Metal", "D3D12", "Vulkan")  # of those that offer one card, the first is taken
_KINDS: dict[str, Kind] = {
    "DiscreteGPU": "discrete",
    "IntegratedGPU": "integrated",
    "CPU": "software",
}
_WANTED = {"shader-f64", "shader-int64", "shader-int64-atomic-all-ops", "subgroup"}
_LIMITS = (
    *("max-buffer-size", "max-storage-buffer-binding-size", "max-storage-buffers-per-shader-stage"),
    *("max-compute-invocations-per-workgroup", "max-compute-workgroup-size-x"),
    *("max-compute-workgroup-storage-size", "max-compute-workgroups-per-dimension"),
)
# WebGPU cannot pin the size of a subgroup, so ours is the least that a vendor's chips have.
_LEAST_SUBGROUP = {0x10DE: 32, 0x1002: 32, 0x106B: 32, 0x8086: 8}


class Adapter(NamedTuple):
    handle: Any
    info: DeviceInfo
    features: Features


@dataclass
class Survey:
    adapters: dict[str, Adapter] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    opened: dict[str, WebGpuDevice] = field(default_factory=dict)
    process: int = field(default_factory=os.getpid)

    @property
    def devices(self) -> list[DeviceInfo]:
        return [adapter.info for adapter in self.adapters.values()]


_lock = threading.Lock()
_survey: Survey | None = None


def survey() -> Survey:
    global _survey
    if _survey is None:
        with _lock:
            _survey = _survey or _take_survey()
    return _survey


def open_device(name: str) -> WebGpuDevice:
    found = survey()
    if found.process != os.getpid():
        raise DeviceError(FORKED)
    with _lock:
        if name not in found.opened or found.opened[name].is_lost:
            handle, info, features = found.adapters[name]
            device = handle.request_device_sync(
                required_features=sorted(_WANTED & handle.features),
                required_limits={limit: handle.limits[limit] for limit in _LIMITS},
            )
            found.opened[name] = WebGpuDevice(device, info, features)
        return found.opened[name]


def _take_survey() -> Survey:
    found = Survey()
    if importlib.util.find_spec("wgpu") is None:
        return found
    try:
        offered = importlib.import_module("wgpu").gpu.enumerate_adapters_sync()
    except (ImportError, OSError, RuntimeError) as error:
        found.problems.append(f"wgpu could not be started: {error}")
        return found
    back_end = min(
        {x.info["backend_type"] for x in offered} & {*_BACK_ENDS},
        key=_BACK_ENDS.index,
        default=None,
    )
    for handle in (x for x in offered if x.info["backend_type"] == back_end):
        name, about = f"webgpu:{len(found.adapters)}", handle.info
        features = _features(handle, kind := _KINDS.get(about["adapter_type"], "virtual"))
        driver = f"wgpu on {back_end} {about['description']}".strip()
        info = DeviceInfo(name, about["device"], kind, None, labels(features), driver)
        found.adapters[name] = Adapter(handle, info, features)
    return found


def _features(adapter: Any, kind: Kind) -> Features:
    """The emitter packs what has under 32 bits into words, so every adapter has those."""
    limits, offered = adapter.limits, adapter.features
    has_doubles = {"shader-f64", "shader-int64"} <= offered
    emulated = () if "shader-int64" in offered else (dtypes.INT64, dtypes.UINT64)
    sizes = limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], 2**31 - 256
    threads = (
        limits["max-compute-invocations-per-workgroup"],
        limits["max-compute-workgroup-size-x"],
    )
    return Features(
        dtypes=frozenset(x for x in dtypes.ALL if has_doubles or x != dtypes.FLOAT64),
        emulated=frozenset(emulated),
        max_threads=min(threads),
        max_groups=limits["max-compute-workgroups-per-dimension"],
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        argument_bytes=16384,
        max_bindings=min(24, limits["max-storage-buffers-per-shader-stage"]),
        max_allocation=min(sizes) // 256 * 256,
        multiprocessors={"discrete": 32, "software": 2}.get(kind, 8),
        unified_memory=False,
        rounds_halves=True,
        subgroup_size=_LEAST_SUBGROUP.get(adapter.info["vendor_id"], 4) * ("subgroup" in offered),
        wide_atomics="shader-int64-atomic-all-ops" in offered,
        unrolls=kind != "software",
    )
