"""Finds wgpu's adapters, and asks what each can do."""

import importlib.util
from functools import partial
from typing import Any

from pumice.core import dtypes
from pumice.core.features import Features
from pumice.runtime.device import DeviceInfo, Kind, labels
from pumice.runtime.surveys import Survey, once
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


def _open(adapter: Any, info: DeviceInfo, features: Features) -> WebGpuDevice:
    device = adapter.request_device_sync(
        required_features=sorted(_WANTED & adapter.features),
        required_limits={limit: adapter.limits[limit] for limit in _LIMITS},
    )
    return WebGpuDevice(device, info, features)


@once
def survey() -> Survey[WebGpuDevice]:
    found = Survey[WebGpuDevice]()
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
        name, about = f"webgpu:{len(found.devices)}", handle.info
        features = _features(handle, kind := _KINDS.get(about["adapter_type"], "virtual"))
        driver = f"wgpu on {back_end} {about['description']}".strip()
        info = DeviceInfo(name, about["device"], kind, None, labels(features), driver)
        found.add(info, partial(_open, handle, info, features))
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
        checks_indices=True,
    )
