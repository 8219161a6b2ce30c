"""Command buffers: recorded once, replayed with one submit."""

import struct
import weakref
from collections.abc import Callable, Sequence

from pumice.core.counters import count
from pumice.runtime.device import Buffer, Copy, Dispatch, Level
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Structures, check, create
from pumice.runtime.vulkan.pipelines import Pipeline
from pumice.runtime.vulkan.queue import Queue

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_ADDRESS = struct.Struct("Q")


class Commands:
    """A command buffer with a pool and a fence of its own, so that threads share nothing."""

    def __init__(self, queue: Queue) -> None:
        self.new = new = Structures()
        api = queue.api
        info = new("VkCommandPoolCreateInfo", queueFamilyIndex=queue.family)
        self.pool = queue.create(api.vkCreateCommandPool, "VkCommandPool", info)
        info = new("VkCommandBufferAllocateInfo", commandPool=self.pool, commandBufferCount=1)
        self.buffer = create(api.vkAllocateCommandBuffers, "VkCommandBuffer", queue.device, info)
        fence = queue.create(api.vkCreateFence, "VkFence", new("VkFenceCreateInfo"))
        self.fence = new.array("VkFence", [fence])
        buffers = new.array("VkCommandBuffer", [self.buffer])
        self.submit = new("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=buffers)


class VulkanRecording:
    def __init__(
        self,
        queue: Queue,
        layout: int,
        spare: list[Commands],
        allocate: Callable[[int], Buffer],
        levels: Sequence[Level],
    ) -> None:
        """Takes its command buffer from `spare`, and puts it back there when it dies."""
        self._queue, self._layout, self._allocate = queue, layout, allocate
        self._alive: list[object] = [levels]
        self._barriers = max(0, len(levels) - 1)
        self._dispatches = 0
        try:
            self._commands = spare.pop()
        except IndexError:
            self._commands = Commands(queue)
        weakref.finalize(self, spare.append, self._commands).atexit = False
        self._record(levels)

    def run(self) -> None:
        self._queue.run(self._commands.submit, self._commands.fence)
        count(dispatches=self._dispatches, barriers=self._barriers)

    def _record(self, levels: Sequence[Level]) -> None:
        api, buffer, new = self._queue.api, self._commands.buffer, Structures()
        check(api.vkResetCommandPool(self._queue.device, self._commands.pool, 0), "recording")
        check(api.vkBeginCommandBuffer(buffer, new("VkCommandBufferBeginInfo")), "recording")
        barrier = new("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
        targets, bound = _STAGES, None
        for number, level in enumerate(levels, 1):
            for command in level:
                if isinstance(command, Copy):
                    self._copy(command, new)
                    continue
                pipeline: Pipeline = command.program.pipeline.result()
                if pipeline is not bound:
                    api.vkCmdBindPipeline(
                        buffer, vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.handle
                    )
                    bound = pipeline
                self._dispatch(command, pipeline)
            if number == len(levels):
                barrier.dstAccessMask |= vk.VK_ACCESS_HOST_READ_BIT
                targets |= vk.VK_PIPELINE_STAGE_HOST_BIT
            api.vkCmdPipelineBarrier(buffer, _STAGES, targets, 0, 1, barrier, 0, NULL, 0, NULL)
        check(api.vkEndCommandBuffer(buffer), "recording")

    def _copy(self, copy: Copy, new: Structures) -> None:
        source, target = copy.source.buffer.handle, copy.target.buffer.handle
        span = new(
            "VkBufferCopy",
            srcOffset=source.offset + copy.source.offset,
            dstOffset=target.offset + copy.target.offset,
            size=copy.source.size,
        )
        self._queue.api.vkCmdCopyBuffer(
            self._commands.buffer, source.buffer, target.buffer, 1, span
        )

    def _dispatch(self, dispatch: Dispatch, pipeline: Pipeline) -> None:
        api, buffer = self._queue.api, self._commands.buffer
        addresses = [region.buffer.handle.address + region.offset for region in dispatch.regions]
        arguments = pipeline.arguments.pack(*addresses, *dispatch.scalars)
        if pipeline.spills:
            block = self._allocate(len(arguments))
            assert block.host is not None
            block.host.data[:] = arguments
            self._alive.append(block)
            arguments = _ADDRESS.pack(block.handle.address)
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        api.vkCmdPushConstants(buffer, self._layout, stage, 0, len(arguments), arguments)
        rows = -(-dispatch.groups // pipeline.max_groups)
        api.vkCmdDispatch(buffer, -(-dispatch.groups // rows), rows, 1)
        self._dispatches += 1
