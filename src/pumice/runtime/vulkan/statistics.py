"""What a driver tells of a pipeline that it has compiled."""

import math
from typing import Any

from pumice.runtime.device import Statistics
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import Structures, text
from pumice.runtime.vulkan.queue import VulkanQueue

# Each driver has its own names. With each goes the 32-bit registers that one of its units is.
_REGISTERS = {
    "VGPRs": 1,  # RADV
    "resourceUsage.numUsedVgprs": 1,  # AMD's own
    "GRF registers": 1,  # Mesa's Intel driver, from Xe3 on
    "Max live registers": 1,  # and before that
    "GPRs": 0.5,  # Mesa's Apple driver
    "Registers used": 4,  # Turnip
    "Register Count": 1,  # NVIDIA
}
_SPILLS = {
    "resourceUsage.scratchMemUsageInBytes": 0.25,
    "Spills": 1,  # Mesa's Intel and Apple drivers
    "STP Count": 1,
    "Local Memory Size": 0.25,
}
_WAVE_SCRATCH = "Scratch size"  # RADV's, in bytes for a whole subgroup
_INTEGERS = (
    vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_INT64_KHR,
    vk.VK_PIPELINE_EXECUTABLE_STATISTIC_FORMAT_UINT64_KHR,
)


def statistics(queue: VulkanQueue, pipeline: Any) -> Statistics | None:
    api, device, new = queue.api, queue.device, Structures()
    ask = api.vkGetPipelineExecutablePropertiesKHR
    which = new("VkPipelineInfoKHR", pipeline=pipeline)
    executables = new.listing(ask, "VkPipelineExecutablePropertiesKHR", device, which)
    if not executables:
        return None
    ask = api.vkGetPipelineExecutableStatisticsKHR
    which = new("VkPipelineExecutableInfoKHR", pipeline=pipeline)
    listed = new.listing(ask, "VkPipelineExecutableStatisticKHR", device, which)
    # NVIDIA's driver leaves stray bits in the upper half.
    figures = {text(x.name): x.value.u64 % 2**32 for x in listed if x.format in _INTEGERS}
    wave = {_WAVE_SCRATCH: 0.25 / max(executables[0].subgroupSize, 1)}

    def first(units: dict[str, float]) -> int:
        found = (figures[name] * unit for name, unit in units.items() if figures.get(name))
        return math.ceil(next(found, 0))

    is_known = not figures.keys().isdisjoint(_REGISTERS)
    return Statistics(first(_REGISTERS), first(_SPILLS | wave)) if is_known else None
