"""What a Vulkan driver does differently and does not report. `physical.py` applies it."""

from dataclasses import dataclass

from pumice.runtime.architectures import METAL_THREADS
from pumice.runtime.vulkan import declarations as vk


@dataclass(frozen=True)
class Quirks:
    max_threads: int | None = None
    """Of a workgroup, where that is less than the driver says."""
    rounds_unsigned_twice: bool = False
    """Of a uint32 that becomes a float32."""
    counts_barriers: bool = False
    """Whether it takes a subgroup's barrier for a workgroup's, so that all must pass as many."""
    pins_quickly: bool = False
    """Whether, under Linux, pinning an array's pages is known to take less than copying them."""


_BY_DRIVER = {
    vk.VK_DRIVER_ID_GOOGLE_SWIFTSHADER: Quirks(rounds_unsigned_twice=True),
    vk.VK_DRIVER_ID_MESA_LLVMPIPE: Quirks(counts_barriers=True, pins_quickly=True),
    vk.VK_DRIVER_ID_MOLTENVK: Quirks(max_threads=METAL_THREADS),
    vk.VK_DRIVER_ID_NVIDIA_PROPRIETARY: Quirks(pins_quickly=True),
}


def quirks_of(driver: int) -> Quirks:
    return _BY_DRIVER.get(driver, Quirks())
