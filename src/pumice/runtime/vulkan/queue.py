"""A logical device and its one queue: submitting, waiting, and stopping at exit."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pumice.runtime.health import Health
from pumice.runtime.timeline import Timeline
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Functions, Structures, check, create, ffi
from pumice.runtime.vulkan.physical import PhysicalDevice

_POLL_SECONDS = 0.002
_LEAST_SLEEP = 500_000  # nanoseconds
_FOREVER = 2**64 - 1


class Coherence(Protocol):
    def flush(self) -> None: ...

    def invalidate(self) -> None: ...


class VulkanQueue:
    def __init__(self, physical: PhysicalDevice) -> None:
        new = Structures()
        self.family: int = physical.family
        self.timestamp_bits: int = physical.queue.timestampValidBits
        queue = new(
            "VkDeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=new.array("float", [1.0]),
        )
        info = new(
            "VkDeviceCreateInfo",
            pNext=physical.feature_chain(new, physical.enabled)[-1],
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=new.strings(physical.extensions),
        )
        self.device = create(physical.api.vkCreateDevice, "VkDevice", physical.handle, info, NULL)
        self.api = Functions(physical.api.vkGetDeviceProcAddr, self.device)
        self._queue = create(self.api.vkGetDeviceQueue, "VkQueue", self.device, self.family, 0)
        self._lock = threading.Lock()
        self._fences: dict[int, Any] = {}
        self.health = Health()
        self.timeline = Timeline(self.health, self._drain)
        atexit.register(self._close)

    def destroy(self, function: Any, handle: Any) -> None:
        if self.health.may_call_driver:
            function(self.device, handle, NULL)

    def check(self, result: int, action: str) -> None:
        if result < 0:
            with self.health.watched():
                check(result, action)

    def create(self, function: Any, ctype: str, info: Any) -> Any:
        return create(function, ctype, self.device, info, NULL)

    def submit(
        self, info_for: Callable[[int], Any], kept: object, ranges: Sequence[Coherence] = ()
    ) -> int:
        """`info_for` takes a slot of the timeline. `kept` lives until the work has ended."""

        def start(slot: int) -> _VulkanFence:
            api, fence = self.api, self._fences.get(slot) or self._new_fence(slot)
            info = info_for(slot)
            for mapped in ranges:
                mapped.flush()
            with self._lock:
                self.health.require()
                self.check(api.vkResetFences(self.device, 1, fence), "resetting a fence")
                self.check(api.vkQueueSubmit(self._queue, 1, info, fence[0]), "submitting work")
            return _VulkanFence(self, fence, ranges, kept)

        return self.timeline.submit(start)

    def bind(self, binding: Any) -> None:
        """Put memory under a sparse buffer."""
        with self._lock:
            self.check(self.api.vkQueueBindSparse(self._queue, 1, binding, 0), "binding memory")
            self.check(self.api.vkQueueWaitIdle(self._queue), "binding memory")

    def _new_fence(self, slot: int) -> Any:
        handle = self.create(self.api.vkCreateFence, "VkFence", Structures()("VkFenceCreateInfo"))
        return self._fences.setdefault(slot, ffi.new("VkFence[]", [handle]))

    def _drain(self) -> None:
        with self._lock:
            self.api.vkQueueWaitIdle(self._queue)

    def _close(self) -> None:
        # Nothing is destroyed: daemon threads may still be inside the driver, and the system
        # takes it all back. But no kernel may still be writing to the process's memory.
        if self.health.may_call_driver:
            self.health.is_closed = True
            self._drain()


class _VulkanFence(NamedTuple):
    queue: VulkanQueue
    handle: Any
    ranges: Sequence[Coherence]
    kept: object

    def is_signalled(self) -> bool:
        queue = self.queue
        status: int = queue.api.vkGetFenceStatus(queue.device, self.handle[0])
        queue.check(status, "running kernels")
        return status != vk.VK_NOT_READY

    def wait(self, expected: float) -> None:
        """Waking takes 30 to 300 µs, so it sleeps for most of the time, and then polls."""
        if (nanoseconds := int((expected - _POLL_SECONDS * 0.75) * 1e9)) > _LEAST_SLEEP:
            self._sleep(nanoseconds)
        deadline = time.perf_counter() + _POLL_SECONDS
        while not self.is_signalled():  # a wait may succeed on a lost device
            if time.perf_counter() > deadline:
                self._sleep(_FOREVER)
        for mapped in self.ranges:
            mapped.invalidate()

    def _sleep(self, nanoseconds: int) -> None:
        queue = self.queue
        result = queue.api.vkWaitForFences(queue.device, 1, self.handle, True, nanoseconds)
        queue.check(result, "running kernels")
