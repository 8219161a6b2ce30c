"""Times commands with timestamp queries."""

from collections.abc import Sequence
from itertools import pairwise

from pumice.core.errors import UnsupportedError
from pumice.core.interrupts import when_dead
from pumice.runtime.device import Copy, Dispatch
from pumice.runtime.submits import short_parts
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Structures, check, ffi
from pumice.runtime.vulkan.physical import PhysicalDevice
from pumice.runtime.vulkan.queue import VulkanQueue
from pumice.runtime.vulkan.recording import VulkanRecorder, VulkanSubmit

_READING = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT


class VulkanStopwatch:
    def __init__(
        self,
        physical: PhysicalDevice,
        recorder: VulkanRecorder,
        commands: Sequence[Dispatch | Copy],
    ) -> None:
        self._queue = queue = recorder.queue
        if not queue.timestamp_bits:
            raise UnsupportedError(f"{physical.info.id} has no timestamps to time kernels with")
        self._tick = physical.core.limits.timestampPeriod * 1e-9
        parts = short_parts([[command] for command in commands], physical.features.performance)
        info = Structures()(
            "VkQueryPoolCreateInfo",
            queryType=vk.VK_QUERY_TYPE_TIMESTAMP,
            queryCount=max(map(len, parts)) + 1,
        )
        self._pool = queue.create(queue.api.vkCreateQueryPool, "VkQueryPool", info)
        when_dead(self, _destroy, queue, self._pool)
        self._submits = [
            (VulkanSubmit(recorder, part, self._pool), len(part) + 1) for part in parts
        ]

    def times(self) -> list[float]:
        queue, seconds = self._queue, list[float]()
        read, period = queue.api.vkGetQueryPoolResults, 2**queue.timestamp_bits
        for submit, count in self._submits:
            queue.timeline.wait(submit.submit())
            ticks = ffi.new("uint64_t[]", count)
            check(read(queue.device, self._pool, 0, count, 8 * count, ticks, 8, _READING), "timing")
            seconds += ((after - before) % period * self._tick for before, after in pairwise(ticks))
        return seconds


def _destroy(queue: VulkanQueue, pool: int) -> None:
    if queue.health.may_call_driver:
        queue.api.vkDestroyQueryPool(queue.device, pool, NULL)
