"""Turns SPIR-V into pipelines, on threads and through the disk cache."""

import functools
import struct
from dataclasses import dataclass
from functools import partial
from typing import Any

from pumice.codegen import spirv
from pumice.core.errors import CompileError, DeviceError, DeviceLostError
from pumice.core.features import Features
from pumice.core.interrupts import when_dead
from pumice.ir.kernel import Signature
from pumice.runtime import cache, workers
from pumice.runtime.device import Program, Statistics
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Structures, check, create, ffi
from pumice.runtime.vulkan.physical import PhysicalDevice
from pumice.runtime.vulkan.queue import VulkanQueue
from pumice.runtime.vulkan.statistics import statistics

_FOLDER = "pipelines"


@dataclass(frozen=True)
class VulkanPipeline:
    handle: int
    arguments: struct.Struct
    is_indirect: bool
    """Whether the arguments go through a buffer."""
    max_groups: int
    statistics: Statistics | None


class Pipelines:
    def __init__(self, physical: PhysicalDevice, queue: VulkanQueue) -> None:
        self._physical, self._queue = physical, queue
        self._known = workers.Compilations[VulkanPipeline]()
        self._has_statistics = "pipelineExecutableInfo" in physical.enabled
        core = physical.core
        numbers = struct.pack("3I", core.vendorID, core.deviceID, core.driverVersion)
        self._driver = numbers + bytes(core.pipelineCacheUUID)
        new = Structures()
        pushed = new(
            "VkPushConstantRange",
            stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            size=physical.features.argument_bytes,
        )
        info = new(
            "VkPipelineLayoutCreateInfo", pushConstantRangeCount=1, pPushConstantRanges=pushed
        )
        self.layout = queue.create(queue.api.vkCreatePipelineLayout, "VkPipelineLayout", info)

    def program(self, kernel: Signature, code: bytes, features: Features) -> Program:
        def start(is_indirect: bool) -> workers.Compilation[VulkanPipeline]:
            build = partial(self._build, kernel, features, code, is_indirect)
            return self._known.get((code, features.max_groups, is_indirect), build)

        fits = spirv.fits_push_constants(kernel, features)
        return Program(kernel, code, start(not fits), functools.cache(partial(start, True)))

    def _build(
        self, kernel: Signature, features: Features, code: bytes, is_indirect: bool
    ) -> VulkanPipeline:
        queue, api, new = self._queue, self._queue.api, Structures()
        subgroup = features.for_workgroup(kernel.threads).subgroup_size * kernel.uses_subgroups
        key = self._driver + bytes([subgroup, is_indirect]) + code
        stored = cache.read(_FOLDER, key) or b""
        info = new(
            "VkPipelineCacheCreateInfo",
            initialDataSize=len(stored),
            pInitialData=new.array("char", stored),
        )
        holder = queue.create(api.vkCreatePipelineCache, "VkPipelineCache", info)
        try:
            handle = self._create(code, subgroup, is_indirect, holder)
            if not stored:
                cache.write(_FOLDER, key, self._contents(holder))
        except DeviceLostError:
            raise
        except DeviceError as error:
            raise CompileError(f"the driver cannot compile kernel {kernel.name}: {error}") from None
        finally:
            api.vkDestroyPipelineCache(queue.device, holder, NULL)
        pipeline = VulkanPipeline(
            handle,
            spirv.argument_format(kernel),
            is_indirect,
            features.max_groups,
            statistics(queue, handle) if self._has_statistics else None,
        )
        when_dead(pipeline, queue.destroy, api.vkDestroyPipeline, handle)
        return pipeline

    def _create(self, code: bytes, subgroup: int, is_indirect: bool, holder: int) -> Any:
        queue, api, new = self._queue, self._queue.api, Structures()
        words = ffi.from_buffer("uint32_t[]", code)
        source = new("VkShaderModuleCreateInfo", codeSize=len(code), pCode=words)
        module = queue.create(api.vkCreateShaderModule, "VkShaderModule", source)
        stage = new(
            "VkPipelineShaderStageCreateInfo",
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=new.array("char", b"main"),
        )
        if is_indirect:
            stage.pSpecializationInfo = new(
                "VkSpecializationInfo",
                mapEntryCount=1,
                pMapEntries=new("VkSpecializationMapEntry", constantID=spirv.INDIRECT, size=4),
                dataSize=4,
                pData=new.array("uint32_t", [True]),
            )
        if subgroup:
            stage.flags = vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        if subgroup and self._physical.can_pin_subgroups:
            stage.pNext = new(
                "VkPipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=subgroup
            )
        info = new("VkComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        info.flags = vk.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT
        info.flags |= vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR * self._has_statistics
        try:
            function = api.vkCreateComputePipelines
            return create(function, "VkPipeline", queue.device, holder, 1, info, NULL)
        finally:
            api.vkDestroyShaderModule(queue.device, module, NULL)

    def _contents(self, holder: int) -> bytes:
        read, device = self._queue.api.vkGetPipelineCacheData, self._queue.device
        size = ffi.new("size_t*")
        check(read(device, holder, size, NULL), "reading a pipeline")
        data = ffi.new("char[]", size[0])
        check(read(device, holder, size, data), "reading a pipeline")
        return bytes(ffi.buffer(data, size[0]))
