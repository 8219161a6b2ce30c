"""Command buffers: recorded once, replayed with one submit unless they are long."""

import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from pumice.core import stopping
from pumice.core.counters import count
from pumice.core.interrupts import deferred, when_dead
from pumice.core.performance import Performance
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, Program, Region
from pumice.runtime.submits import short_parts
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Structures, check, create
from pumice.runtime.vulkan.coherence import MappedRanges
from pumice.runtime.vulkan.pipelines import VulkanPipeline
from pumice.runtime.vulkan.queue import VulkanQueue

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_DONE = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_ADDRESS = struct.Struct("Q")
_STREAMED = 32  # levels in one submit


class VulkanRecorder:
    """The device's command pool. A pool for each recording would cost a millisecond to start."""

    def __init__(
        self, queue: VulkanQueue, layout: int, allocate: Callable[[int], Buffer], is_coherent: bool
    ) -> None:
        self.is_coherent = is_coherent
        self.queue, self.layout, self.allocate = queue, layout, allocate
        info = Structures()(
            "VkCommandPoolCreateInfo",
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=queue.family,
        )
        self.pool = queue.create(queue.api.vkCreateCommandPool, "VkCommandPool", info)
        self.lock = threading.Lock()
        self.spare: list[Any] = []

    def take(self) -> Any:
        if self.spare:
            return self.spare.pop()
        api, device = self.queue.api, self.queue.device
        info = Structures()(
            "VkCommandBufferAllocateInfo", commandPool=self.pool, commandBufferCount=1
        )
        return create(api.vkAllocateCommandBuffers, "VkCommandBuffer", device, info)


def stream(recorder: VulkanRecorder, levels: Iterable[Level], performance: Performance) -> None:
    """Record and submit a few levels at a time, so that the device works meanwhile."""
    pending, started = iter(levels), []
    some = list(islice(pending, _STREAMED))
    try:
        while some:
            parts, some = short_parts(some, performance), list(islice(pending, _STREAMED))
            for part in parts:
                stopping.poll()
                started.append(submit := VulkanSubmit(recorder, part))
                (submit.start if some and len(parts) == 1 else submit.run)()
    except BaseException:
        recorder.queue.drain()  # or what is still running would lose its memory
        raise


class VulkanSubmit:
    """`queries` is a pool that takes a timestamp before the first level, and after each."""

    def __init__(self, recorder: VulkanRecorder, levels: Sequence[Level], queries: int = 0) -> None:
        self._queries, self._seconds = queries, 0.0
        self._recorder, self._queue = recorder, recorder.queue
        dispatches = [x for level in levels for x in level if isinstance(x, Dispatch)]
        self._dispatches, self._barriers = len(dispatches), max(0, len(levels) - 1)
        self._arguments: list[Region] = []
        self._alive = {region.buffer for x in dispatches for region in x.regions}
        self._pipelines = pipelines = {x.program: x.program.pipeline.result() for x in dispatches}
        with deferred(), recorder.lock:
            self._buffer = recorder.take()
            when_dead(self, recorder.spare.append, self._buffer)
            self._record(levels, pipelines)
        self._ranges = (
            None if recorder.is_coherent else MappedRanges(self._queue, self._regions(levels))
        )
        self._new = new = Structures()
        buffers = new.array("VkCommandBuffer", [self._buffer])
        self._submit = new("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=buffers)

    def run(self) -> None:
        start = time.perf_counter()
        if self._ranges:
            self._ranges.flush()
        self._queue.run(self._submit, self._seconds)
        if self._ranges:
            self._ranges.invalidate()
        self._seconds = time.perf_counter() - start
        count(dispatches=self._dispatches, barriers=self._barriers)

    def start(self) -> None:
        if self._ranges:
            return self.run()
        self._queue.start(self._submit)
        count(dispatches=self._dispatches, barriers=self._barriers + 1)

    def _regions(self, levels: Sequence[Level]) -> Iterator[Region]:
        yield from self._arguments
        for command in chain.from_iterable(levels):
            yield from command.regions if isinstance(command, Dispatch) else command[:2]

    def _record(self, levels: Sequence[Level], pipelines: dict[Program, VulkanPipeline]) -> None:
        api, buffer, new = self._queue.api, self._buffer, Structures()
        check(api.vkBeginCommandBuffer(buffer, new("VkCommandBufferBeginInfo")), "recording")
        barrier = new("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
        targets, bound = _STAGES, None
        try:
            if self._queries:
                api.vkCmdResetQueryPool(buffer, self._queries, 0, len(levels) + 1)
                api.vkCmdWriteTimestamp(buffer, _DONE, self._queries, 0)
            for number, level in enumerate(levels, 1):
                for command in level:
                    if isinstance(command, Copy):
                        self._copy(command, new)
                        continue
                    pipeline = pipelines[command.program]
                    if pipeline is not bound:
                        api.vkCmdBindPipeline(buffer, _COMPUTE, pipeline.handle)
                        bound = pipeline
                    self._dispatch(command, pipeline)
                if number == len(levels):
                    barrier.dstAccessMask |= vk.VK_ACCESS_HOST_READ_BIT
                    targets |= vk.VK_PIPELINE_STAGE_HOST_BIT
                api.vkCmdPipelineBarrier(buffer, _STAGES, targets, 0, 1, barrier, 0, NULL, 0, NULL)
                if self._queries:
                    api.vkCmdWriteTimestamp(buffer, _DONE, self._queries, number)
        finally:  # a buffer that is left open could not be begun again
            ended = api.vkEndCommandBuffer(buffer)
        check(ended, "recording")

    def _copy(self, copy: Copy, new: Structures) -> None:
        self._alive.update((copy.source.buffer, copy.target.buffer))
        source, target = copy.source.buffer.handle, copy.target.buffer.handle
        span = new(
            "VkBufferCopy",
            srcOffset=source.offset + copy.source.offset,
            dstOffset=target.offset + copy.target.offset + copy.offset,
            size=copy.source.size,
        )
        self._queue.api.vkCmdCopyBuffer(self._buffer, source.buffer, target.buffer, 1, span)

    def _dispatch(self, dispatch: Dispatch, pipeline: VulkanPipeline) -> None:
        api, buffer = self._queue.api, self._buffer
        addresses = [memory.handle.address + offset for memory, offset, _, _ in dispatch.regions]
        arguments = pipeline.arguments.pack(*addresses, *dispatch.scalars)
        if pipeline.is_indirect:
            block = self._recorder.allocate(len(arguments))
            assert block.host is not None
            block.host.data[:] = arguments
            self._arguments.append(Region(block, 0, block.size, 0))
            arguments = _ADDRESS.pack(block.handle.address)
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        api.vkCmdPushConstants(buffer, self._recorder.layout, stage, 0, len(arguments), arguments)
        columns, rows = dispatch.grid(pipeline.max_groups)
        api.vkCmdDispatchBase(buffer, columns.start, rows.start, 0, len(columns), len(rows), 1)
