"""A logical device and its one queue: submitting, waiting, and stopping at exit."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pumice.runtime.health import Health
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Functions, Structures, check, create, ffi
from pumice.runtime.vulkan.physical import PhysicalDevice

_POLL_SECONDS = 0.002
_LEAST_SLEEP = 500_000  # nanoseconds
_FOREVER = 2**64 - 1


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
        self._fences: list[Any] = []
        self.chores: deque[Callable[[], None]] = deque()
        """Done while the host next waits for the device."""
        self.health = Health()
        atexit.register(self._close)

    def destroy(self, function: Any, handle: Any) -> None:
        if self.health.may_call_driver:
            function(self.device, handle, NULL)

    def _check(self, result: int, action: str) -> None:
        if result < 0:
            with self.health.watched():
                check(result, action)

    def create(self, function: Any, ctype: str, info: Any) -> Any:
        return create(function, ctype, self.device, info, NULL)

    def start(self, submit: Any) -> None:
        """Submit, and leave the waiting to the next `run` or `drain`."""
        with self._lock:
            self.health.require()
            self._check(self.api.vkQueueSubmit(self._queue, 1, submit, 0), "submitting work")

    def run(self, submit: Any, expected: float = 0) -> None:
        """Submit and wait. Even when interrupted, it returns only once the device is done.

        Waking takes 30 to 300 µs, so it sleeps for most of the `expected` seconds, and then polls.
        """
        self.health.require()
        api, device, fence = self.api, self.device, self._take_fence()
        try:
            with self._lock:
                self.health.require()
                self._check(api.vkResetFences(device, 1, fence), "resetting a fence")
                self._check(api.vkQueueSubmit(self._queue, 1, submit, fence[0]), "submitting work")
            waking = time.perf_counter() + expected - _POLL_SECONDS * 0.75
            while self.chores:
                with suppress(IndexError):  # another thread took it
                    self.chores.popleft()()
            if (nanoseconds := int((waking - time.perf_counter()) * 1e9)) > _LEAST_SLEEP:
                self._check(
                    api.vkWaitForFences(device, 1, fence, True, nanoseconds), "running kernels"
                )
            deadline = time.perf_counter() + _POLL_SECONDS
            while (status := api.vkGetFenceStatus(device, fence[0])) == vk.VK_NOT_READY:
                if time.perf_counter() > deadline:
                    # A wait may succeed on a lost device, so the status has the last word.
                    self._check(
                        api.vkWaitForFences(device, 1, fence, True, _FOREVER), "running kernels"
                    )
            self._check(status, "running kernels")
        except BaseException:  # also whatever a signal handler raises
            self.drain()
            raise
        finally:
            self._fences.append(fence)

    def bind(self, binding: Any) -> None:
        """Put memory under a sparse buffer."""
        with self._lock:
            self._check(self.api.vkQueueBindSparse(self._queue, 1, binding, 0), "binding memory")
            self._check(self.api.vkQueueWaitIdle(self._queue), "binding memory")

    def _take_fence(self) -> Any:
        try:
            return self._fences.pop()
        except IndexError:
            info = Structures()("VkFenceCreateInfo")
            return ffi.new("VkFence[]", [self.create(self.api.vkCreateFence, "VkFence", info)])

    def drain(self) -> None:
        with self._lock:
            self.api.vkQueueWaitIdle(self._queue)

    def _close(self) -> None:
        # Nothing is destroyed: daemon threads may still be inside the driver, and the system
        # takes it all back. But no kernel may still be writing to the process's memory.
        if self.health.may_call_driver:
            self.health.is_closed = True
            self.drain()
