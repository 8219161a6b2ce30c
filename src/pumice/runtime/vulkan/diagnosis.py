"""Explains why no GPU was found, and what to do about it."""

import os
import sys
from pathlib import Path

from pumice.runtime.vulkan.instance import VulkanSurvey

_DEVICE_FILES = Path("/dev")
_LOADER = {
    "win32": "It comes with the graphics driver: install the latest from AMD, Intel or NVIDIA.",
    "darwin": "Install it with MoltenVK: `brew install vulkan-loader molten-vk`.",
    "linux": "Install it: `apt install libvulkan1`, or `dnf install vulkan-loader`.",
}
_DRIVER = {
    "win32": "Install the latest graphics driver from AMD, Intel or NVIDIA.",
    "darwin": "Install MoltenVK: `brew install molten-vk`.",
    "linux": "For AMD and Intel, install `mesa-vulkan-drivers`. "
    "For NVIDIA, install the full driver, not the headless or compute-only one.",
}


def explain_absence(survey: VulkanSurvey) -> list[str]:
    system = sys.platform if sys.platform in _LOADER else "linux"
    reasons = _explain_linux() if system == "linux" else []
    if not survey.has_loader:
        return [f"The Vulkan loader is not installed. {_LOADER[system]}", *reasons]
    if survey.devices:
        reasons.append('A software Vulkan driver is slower than `cpu`, so "auto" passes it over.')
    return [f"No Vulkan driver offers a usable GPU. {_DRIVER[system]}", *reasons]


def _explain_linux() -> list[str]:
    reasons = []
    nodes = sorted(_DEVICE_FILES.glob("dri/renderD*"))
    has_nvidia = any(_DEVICE_FILES.glob("nvidia[0-9]*"))
    if denied := [str(node) for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        reasons.append(
            f"You have no permission to open {', '.join(denied)}. Join the group that owns it "
            "(`sudo usermod -aG render $USER`), then log in again."
        )
    granted = os.environ.get("NVIDIA_DRIVER_CAPABILITIES")
    in_container = granted is not None or "NVIDIA_VISIBLE_DEVICES" in os.environ
    if (has_nvidia or in_container) and not {"graphics", "all"} & set((granted or "").split(",")):
        reasons.append(
            "A container gets NVIDIA's Vulkan driver only with the graphics capability: start it "
            "with `--gpus all -e NVIDIA_DRIVER_CAPABILITIES=graphics,compute,utility`, "
            "and install `libegl1` in it."
        )
    if not nodes and not has_nvidia:
        reasons.append(
            "The system shows no GPU under /dev/dri or /dev/nvidia*. "
            "A container needs `--device /dev/dri` (AMD, Intel) or `--gpus all` (NVIDIA)."
        )
    return reasons
