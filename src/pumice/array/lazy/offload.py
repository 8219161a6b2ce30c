"""Chooses where work runs when its arrays name no device."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from pumice.array.lazy.calibration import calibration
from pumice.array.lazy.tape import AUTO, MEBIBYTE, Node
from pumice.core.errors import ArgumentError
from pumice.core.text import format_bytes
from pumice.runtime import discovery
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.cpu import host
from pumice.runtime.device import DeviceInfo

_LEAST_WEIGHED = 50_000  # NumPy does less sooner than any GPU answers, so no driver is started
_LEAST_COMPILED = 1 << 18  # NumPy does less too soon to repay compiling
_LEAST_UPLOADED = 16 * MEBIBYTE  # from here on, a copy costs as much on the host as to a GPU


class DeviceChoice(NamedTuple):
    device: DeviceInfo
    reason: str
    compiles: bool = False
    """Otherwise NumPy does the work."""


def label(device: Any) -> str:
    """What an array's `device` is, given the argument of that name."""
    if isinstance(device, DeviceInfo):
        device = device.id
    if device is not None and not isinstance(device, str):
        raise ArgumentError(f"a device is an id from `pumice.devices()`, got {device!r}")
    if device in (None, AUTO) and os.environ.get("PUMICE_DEVICE", "").strip() in ("", AUTO):
        return AUTO
    return discovery.resolve(device or AUTO).id


def first_home(device: str, nbytes: int) -> DeviceInfo:
    """Where new data from the host is put."""
    if device != AUTO:
        return discovery.resolve(device)
    gpu = discovery.best_gpu() if nbytes >= _LEAST_UPLOADED else None
    return gpu or discovery.CPU


def choose(roots: Sequence[Node], leaves: Sequence[Node], steps: Sequence[Node]) -> DeviceChoice:
    work = sum(x.work for x in steps)
    device, reason = _place(roots, leaves, len(steps), work)
    is_large = work >= _LEAST_COMPILED and device.kind == "cpu" and host.processor() is not None
    return DeviceChoice(device, reason, is_large or device.kind != "cpu")


def _place(
    roots: Sequence[Node], leaves: Sequence[Node], operations: int, work: int
) -> tuple[DeviceInfo, str]:
    if (named := next((x.device for x in roots if x.device != AUTO), None)) is not None:
        return discovery.resolve(named), "its arrays name that device"
    homes = (x.data.device for x in leaves if isinstance(x.data, DeviceArray))
    home = next((home for home in homes if home != "cpu"), None)
    if home is None and work < _LEAST_WEIGHED:
        return discovery.CPU, "its data is on the host, and it is too small for any GPU"
    gpu = discovery.resolve(home or AUTO, warn=True)
    if gpu.kind == "cpu":
        return gpu, "there is no GPU"
    if home is not None:
        return gpu, "its data is there"
    moved = sum(node.nbytes for node in (*leaves, *roots))
    on_cpu, on_gpu = calibration(gpu).seconds(operations, work, moved)
    return (
        gpu if on_gpu < on_cpu else discovery.CPU,
        f"its data is on the host, and it should take {on_cpu * 1e3:.3g} ms on cpu, or "
        f"{on_gpu * 1e3:.3g} ms on {gpu.id} with {format_bytes(moved)} to move",
    )
