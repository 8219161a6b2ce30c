"""Command buffers: recorded once, and replayed with one submit."""

import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from pumice.core.counters import count
from pumice.core.dtypes import NDArray
from pumice.core.interrupts import deferred, when_dead
from pumice.runtime.device import Buffer, Copy, Dispatch, Level, OpenLevels, Place, Region
from pumice.runtime.parameters import ParameterBlock, at_capacity, supplied
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Structures, check, create, ffi
from pumice.runtime.vulkan.coherence import MappedRanges
from pumice.runtime.vulkan.pipelines import VulkanPipeline
from pumice.runtime.vulkan.queue import VulkanQueue

_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_DONE = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
_COMPUTE = vk.VK_PIPELINE_BIND_POINT_COMPUTE
_ONCE = vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT
_OVERLAPPING = vk.VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT
_ADDRESS, _GROUPS = struct.Struct("Q"), struct.Struct("I")
_MOST_UPDATED = 65536  # bytes in one command


class VulkanRecorder:
    """The device's command pool. A pool for each recording would cost a millisecond to start."""

    def __init__(
        self,
        queue: VulkanQueue,
        layout: int,
        allocate: Callable[[int, Place], Buffer],
        is_coherent: bool,
    ) -> None:
        self.is_coherent = is_coherent
        self.queue, self.layout, self.allocate = queue, layout, allocate
        self._new = new = Structures()
        info = new(
            "VkCommandPoolCreateInfo",
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=queue.family,
        )
        self._pool = queue.create(queue.api.vkCreateCommandPool, "VkCommandPool", info)
        self._lock, self._spare = threading.Lock(), list[Any]()
        self._slots: dict[int, Any] = {}
        self._beginnings = {
            usage: new("VkCommandBufferBeginInfo", flags=usage)
            for usage in (0, _ONCE, _OVERLAPPING)
        }
        self._inner, self._last = (
            new("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES | host)
            for host in (0, vk.VK_ACCESS_HOST_READ_BIT)
        )
        self._span = new("VkBufferCopy")

    def recorded(self, owner: object, write: Callable[[Any], None], usage: int) -> Any:
        """A command buffer, which serves again when `owner` has died."""
        with deferred(), self._lock:
            buffer = self._spare.pop() if self._spare else self._new_buffer()
            when_dead(owner, self._spare.append, buffer)
            self._write(buffer, write, usage)
        return buffer

    def around(
        self,
        slot: int,
        body: Any | None,
        before: Callable[[Any], None],
        after: Callable[[Any], None] | None,
    ) -> Any:
        """What submits any `body` between command buffers that belong to this timeline slot."""
        with deferred(), self._lock:
            if slot not in self._slots:
                buffers = [self._new_buffer(), NULL, self._new_buffer()]
                self._slots[slot] = _submit_info(self._new, buffers)
            info = self._slots[slot]
            info.pCommandBuffers[1] = body or NULL
            info.commandBufferCount = 1 + bool(body) + bool(after)
            self._write(info.pCommandBuffers[0], before, _ONCE)
            if after:
                self._write(info.pCommandBuffers[2], after, _ONCE)
        return info

    def submit_copy(self, copy: Copy) -> int:
        """Each upload and download is one, so it gets no recording of its own."""

        def write(buffer: Any) -> None:
            self.copy(buffer, copy)
            self.barrier(buffer, for_host=True)

        ranges = self.mapped(copy[:2])
        return self.queue.submit(lambda slot: self.around(slot, None, write, None), copy, ranges)

    def _write(self, buffer: Any, write: Callable[[Any], None], usage: int) -> None:
        check(self.queue.api.vkBeginCommandBuffer(buffer, self._beginnings[usage]), "recording")
        try:
            write(buffer)
        finally:  # a buffer that is left open could not be begun again
            ended = self.queue.api.vkEndCommandBuffer(buffer)
        check(ended, "recording")

    def _new_buffer(self) -> Any:
        api, device = self.queue.api, self.queue.device
        info = Structures()(
            "VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1
        )
        return create(api.vkAllocateCommandBuffers, "VkCommandBuffer", device, info)

    def barrier(self, buffer: Any, *, for_host: bool = False) -> None:
        """It also orders the commands of later submits."""
        targets = _STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT * for_host
        accesses = self._last if for_host else self._inner
        add = self.queue.api.vkCmdPipelineBarrier
        add(buffer, _STAGES, targets, 0, 1, accesses, 0, NULL, 0, NULL)

    def copy(self, buffer: Any, copy: Copy) -> None:
        source, target, span = copy.source.buffer.handle, copy.target.buffer.handle, self._span
        span.srcOffset, span.size = source.offset + copy.source.offset, copy.source.size
        span.dstOffset = target.offset + copy.target.offset + copy.offset
        self.queue.api.vkCmdCopyBuffer(buffer, source.buffer, target.buffer, 1, span)

    def levels(
        self,
        buffer: Any,
        levels: Sequence[Level],
        arguments: Callable[[Dispatch], tuple[VulkanPipeline, bytes]],
        queries: int = 0,
    ) -> None:
        """`queries` is a pool that takes a timestamp before the first level, and after each."""
        api, stage, bound = self.queue.api, vk.VK_SHADER_STAGE_COMPUTE_BIT, None
        if queries:
            api.vkCmdResetQueryPool(buffer, queries, 0, len(levels) + 1)
            api.vkCmdWriteTimestamp(buffer, _DONE, queries, 0)
        for number, level in enumerate(levels, 1):
            for command in level:
                if isinstance(command, Copy):
                    self.copy(buffer, command)
                    continue
                pipeline, pushed = arguments(command)
                if pipeline is not bound:
                    api.vkCmdBindPipeline(buffer, _COMPUTE, (bound := pipeline).handle)
                api.vkCmdPushConstants(buffer, self.layout, stage, 0, len(pushed), pushed)
                xs, ys = command.grid(pipeline.max_groups)
                api.vkCmdDispatchBase(buffer, xs.start, ys.start, 0, len(xs), len(ys), 1)
            self.barrier(buffer, for_host=number == len(levels))
            if queries:
                api.vkCmdWriteTimestamp(buffer, _DONE, queries, number)

    def mapped(self, regions: Iterable[Region]) -> list[MappedRanges]:
        ranges = None if self.is_coherent else MappedRanges(self.queue, regions)
        return [ranges] if ranges else []


def _submit_info(new: Structures, buffers: Sequence[Any]) -> Any:
    listed = new.array("VkCommandBuffer", buffers)
    return new("VkSubmitInfo", commandBufferCount=len(buffers), pCommandBuffers=listed)


def _regions(levels: Iterable[Level]) -> Iterator[Region]:
    for command in chain.from_iterable(levels):
        yield from command.regions if isinstance(command, Dispatch) else command[:2]


class VulkanSubmit:
    def __init__(
        self,
        recorder: VulkanRecorder,
        levels: Sequence[Level],
        queries: int = 0,
        *,
        replays: bool = True,
    ) -> None:
        self._recorder, self._new = recorder, Structures()
        dispatches = [x for level in levels for x in level if isinstance(x, Dispatch)]
        self._dispatches, self._barriers = len(dispatches), max(0, len(levels) - 1)
        self._lists: list[Region] = []
        self._alive = {region.buffer for region in _regions(levels)}
        self._pipelines = {x.program: x.program.pipeline.result() for x in dispatches}

        def write(buffer: Any) -> None:
            recorder.levels(buffer, levels, self._arguments, queries)

        overlaps = replays and not any(x.place is Place.HOST for x in self._alive)
        usage = _OVERLAPPING if overlaps else 0 if replays else _ONCE
        self._info = _submit_info(self._new, [recorder.recorded(self, write, usage)])
        self._ranges = recorder.mapped(chain(self._lists, _regions(levels)))

    def submit(self) -> int:
        ticket = self._recorder.queue.submit(lambda _: self._info, self, self._ranges)
        count(dispatches=self._dispatches, barriers=self._barriers)
        return ticket

    def _arguments(self, dispatch: Dispatch) -> tuple[VulkanPipeline, bytes]:
        pipeline: VulkanPipeline = self._pipelines[dispatch.program]
        addresses = [region.buffer.handle.address + region.offset for region in dispatch.regions]
        arguments = pipeline.arguments.pack(*addresses, *dispatch.scalars)
        if not pipeline.is_indirect:
            return pipeline, arguments
        block = self._recorder.allocate(len(arguments) + _GROUPS.size, Place.HOST)
        assert block.host is not None
        block.host.data[:] = arguments + _GROUPS.pack(dispatch.groups)
        self._lists.append(Region(block, 0, block.size, 0))
        return pipeline, _ADDRESS.pack(block.handle.address)


class VulkanOpenRecording:
    """A call's parameters travel in a command buffer of their own, which comes first in its submit.

    So the block is never written while an earlier call still reads it.
    """

    def __init__(
        self, recorder: VulkanRecorder, levels: OpenLevels, capacities: Sequence[int]
    ) -> None:
        self._recorder, self._levels, self._block = recorder, levels, ParameterBlock()
        dispatches = [*chain(*levels)]
        self._dispatches = len(dispatches)
        starts = iter([*map(self._block.add_entry, dispatches)])
        self._block.finish()
        self._buffer = recorder.allocate(len(self._block), Place.DEVICE)
        self._pipelines = {x.program: x.program.indirect().result() for x in dispatches}
        self._on_host = [x for x in _regions(levels) if x.buffer.place is Place.HOST]

        def arguments(dispatch: Dispatch) -> tuple[VulkanPipeline, bytes]:
            address = self._buffer.handle.address + next(starts)
            return self._pipelines[dispatch.program], _ADDRESS.pack(address)

        def write(buffer: Any) -> None:
            widest = [[at_capacity(x, capacities) for x in level] for level in levels]
            recorder.levels(buffer, widest, arguments)

        self._commands = recorder.recorded(self, write, _OVERLAPPING)

    def submit(
        self,
        numbers: Sequence[int],
        buffers: Sequence[Buffer],
        before: Sequence[Copy],
        after: Sequence[Copy],
    ) -> int:
        recorder, block = self._recorder, self._block.filled(numbers, buffers)

        def opening(buffer: Any) -> None:
            self._update(buffer, block)
            for copy in before:
                recorder.copy(buffer, copy)
            recorder.barrier(buffer)

        def closing(buffer: Any) -> None:
            for copy in after:
                recorder.copy(buffer, copy)
            recorder.barrier(buffer, for_host=True)

        def info(slot: int) -> Any:
            return recorder.around(slot, self._commands, opening, closing if after else None)

        ranges = recorder.mapped(self._host_regions(numbers, buffers, (before, after)))
        ticket = recorder.queue.submit(info, self, ranges)
        count(dispatches=self._dispatches, barriers=len(self._levels) + bool(after))
        return ticket

    def _update(self, buffer: Any, block: NDArray) -> None:
        update, place = self._recorder.queue.api.vkCmdUpdateBuffer, self._buffer.handle
        for start in range(0, block.size, _MOST_UPDATED):
            part = block[start : start + _MOST_UPDATED]
            update(buffer, place.buffer, place.offset + start, part.size, ffi.from_buffer(part))

    def _host_regions(
        self, numbers: Sequence[int], buffers: Sequence[Buffer], copies: Sequence[Level]
    ) -> Iterator[Region]:
        yield from _regions(copies)
        for buffer, offset, size, *_ in self._on_host:
            yield Region(buffers[buffer.handle], offset, supplied(size, numbers), 0)
