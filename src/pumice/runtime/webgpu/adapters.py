"""Finds wgpu's adapters, and asks what each can do."""

import importlib.util
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pumice.core import dtypes
from pumice.core.features import Features
from pumice.runtime import architectures
from pumice.runtime.device import DeviceInfo, Kind, labels
from pumice.runtime.surveys import Survey, once

if TYPE_CHECKING:
    from pumice.runtime.webgpu.device import WebGpuDevice

# The first that offers a card is taken. wgpu compiles for D3D12 with FXC, which has no subgroups.
_BACK_ENDS = ("Metal", "Vulkan", "D3D12")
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
_LEAST_SUBGROUP = 4
_DISPATCH_CLOCKS = 16000  # wgpu checks each one


def _open(adapter: Any, info: DeviceInfo, features: Features) -> "WebGpuDevice":
    from pumice.runtime.webgpu.device import WebGpuDevice  # most processes never open one

    device = adapter.request_device_sync(
        required_features=sorted(_WANTED & adapter.features),
        required_limits={limit: adapter.limits[limit] for limit in _LIMITS},
    )
    return WebGpuDevice(device, info, features)


@once
def survey() -> "Survey[WebGpuDevice]":
    found = Survey["WebGpuDevice"]()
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
    limits, offered, about = adapter.limits, adapter.features, adapter.info
    emulated = [dtypes.INT64, dtypes.UINT64] * ("shader-int64" not in offered)
    emulated += [dtypes.FLOAT64] * (not {"shader-f64", "shader-int64"} <= offered)
    sizes = limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], 2**31 - 256
    threads = [
        limits["max-compute-invocations-per-workgroup"],
        limits["max-compute-workgroup-size-x"],
        *[architectures.METAL_THREADS] * (about["backend_type"] == "Metal"),
    ]
    chip = architectures.Chip(kind, about["device"], about["vendor_id"], about["device_id"])
    performance = replace(architectures.performance(chip), dispatch=_DISPATCH_CLOCKS)
    # WebGPU cannot pin the size of a subgroup, so ours is the least that the chip may choose.
    is_known = performance.architecture not in ("unknown", "software", "Adreno")
    subgroup = performance.subgroup_size if is_known else _LEAST_SUBGROUP
    return Features(
        performance=performance,
        emulated=frozenset(emulated),
        max_threads=min(threads),
        max_groups=limits["max-compute-workgroups-per-dimension"],
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        argument_bytes=16384,
        max_bindings=min(24, limits["max-storage-buffers-per-shader-stage"]),
        max_allocation=min(sizes) // 256 * 256,
        unified_memory=False,
        rounds_float16=True,
        subgroup_size=subgroup * ("subgroup" in offered),
        wide_atomics="shader-int64-atomic-all-ops" in offered,
        byte_dots=True,
        checks_indices=True,
    )
