"""Asks a driver what its device can do."""

import mmap
import sys
from dataclasses import replace
from math import prod
from typing import Any

from pumice.core import dtypes
from pumice.core.caching import cached_property
from pumice.core.errors import UnsupportedError
from pumice.core.features import MOST_BYTES, Features, MatrixShape
from pumice.core.performance import Performance
from pumice.runtime import architectures
from pumice.runtime.device import DeviceInfo, Kind, labels
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import NULL, Functions, Structures, text, version
from pumice.runtime.vulkan.quirks import quirks_of

_KINDS: dict[int, Kind] = {
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
_MEMORY_MODEL = {"vulkanMemoryModel", "vulkanMemoryModelDeviceScope"}  # atomics: both or neither
_HALF_DOTS = "shaderMixedFloatDotProductFloat16AccFloat32"
_FEATURES = {  # each structure, its extension, and the members that we turn on where offered
    "VkPhysicalDeviceVulkan11Features": (None, ["storageBuffer16BitAccess"]),
    "VkPhysicalDeviceVulkan12Features": (
        None,
        [
            "bufferDeviceAddress",
            "storageBuffer8BitAccess",
            "shaderBufferInt64Atomics",
            "shaderSharedInt64Atomics",
            "shaderFloat16",
            "shaderInt8",
            *_MEMORY_MODEL,
        ],
    ),
    "VkPhysicalDeviceSubgroupSizeControlFeatures": (
        "VK_EXT_subgroup_size_control",
        ["subgroupSizeControl", "computeFullSubgroups"],
    ),
    "VkPhysicalDeviceCooperativeMatrixFeaturesKHR": (
        "VK_KHR_cooperative_matrix",
        ["cooperativeMatrix"],
    ),
    "VkPhysicalDeviceCooperativeMatrix2FeaturesNV": (
        "VK_NV_cooperative_matrix2",
        ["cooperativeMatrixConversions"],
    ),
    "VkPhysicalDeviceShaderIntegerDotProductFeatures": (
        "VK_KHR_shader_integer_dot_product",
        ["shaderIntegerDotProduct"],
    ),
    "VkPhysicalDeviceShaderAtomicFloatFeaturesEXT": (
        "VK_EXT_shader_atomic_float",
        ["shaderBufferFloat32AtomicAdd"],
    ),
    "VkPhysicalDeviceShaderBfloat16FeaturesKHR": (
        "VK_KHR_shader_bfloat16",
        ["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"],
    ),
    "VkPhysicalDeviceShaderMixedFloatDotProductFeaturesVALVE": (
        "VK_VALVE_shader_mixed_float_dot_product",
        [_HALF_DOTS],
    ),
    "VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR": (
        "VK_KHR_pipeline_executable_properties",
        ["pipelineExecutableInfo"],
    ),
}
_BUDGET = "VK_EXT_memory_budget"
_PLAIN_EXTENSIONS = ["VK_KHR_portability_subset", "VK_EXT_external_memory_host", _BUDGET]
_CORE_FEATURES = ["shaderInt16", "shaderInt64", "shaderFloat64", "sparseBinding"]
_PROPERTIES = {
    "VkPhysicalDeviceVulkan11Properties": None,
    "VkPhysicalDeviceVulkan12Properties": None,
    "VkPhysicalDeviceSubgroupSizeControlProperties": "VK_EXT_subgroup_size_control",
    "VkPhysicalDeviceShaderIntegerDotProductProperties": "VK_KHR_shader_integer_dot_product",
    "VkPhysicalDeviceMaintenance4Properties": "VK_KHR_maintenance4",
    "VkPhysicalDeviceExternalMemoryHostPropertiesEXT": "VK_EXT_external_memory_host",
    "VkPhysicalDeviceShaderSMBuiltinsPropertiesNV": "VK_NV_shader_sm_builtins",
    "VkPhysicalDeviceShaderCoreProperties2AMD": "VK_AMD_shader_core_properties2",
}
_BYTES = {"shaderInt8", "storageBuffer8BitAccess"}
_HALVES = {"shaderFloat16", "shaderInt16", "storageBuffer16BitAccess"}
_EMULATED_WITHOUT = {
    (dtypes.INT8, dtypes.UINT8): _BYTES,
    (dtypes.INT16, dtypes.UINT16, dtypes.FLOAT16): _HALVES,
    (dtypes.INT64, dtypes.UINT64): {"shaderInt64"},
    (dtypes.FLOAT64,): {"shaderFloat64", "shaderInt64"},  # its maths works on bits
}


class PhysicalDevice:
    def __init__(self, api: Functions, handle: Any, name: str) -> None:
        self.api, self.handle = api, handle
        self._new = new = Structures()
        self.core = new("VkPhysicalDeviceProperties")
        api.vkGetPhysicalDeviceProperties(handle, self.core)
        title = text(self.core.deviceName)
        if self.core.apiVersion < version(1, 2):
            raise UnsupportedError(f"{title} has no Vulkan 1.2. A newer driver may add it.")
        listed = new.listing(
            api.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL
        )
        self._offered = {None, *(text(extension.extensionName) for extension in listed)}
        self.enabled = self._ask_features()
        if "bufferDeviceAddress" not in self.enabled:
            raise UnsupportedError(f"{title} has no buffer addresses. A newer driver may add them.")
        self.properties = self._ask_properties()
        self._quirks = quirks_of(self.properties["driverID"])
        self.memory = new("VkPhysicalDeviceMemoryProperties")
        api.vkGetPhysicalDeviceMemoryProperties(handle, self.memory)
        self.largest_allocation: int = self.properties["maxMemoryAllocationSize"]
        self.family, self.queue = self._choose_queue()
        kind = _KINDS.get(self.core.deviceType, "virtual")
        self.features = self._summarise(kind)
        driver = " ".join(text(self.properties[key]) for key in ("driverName", "driverInfo"))
        self.info = DeviceInfo(
            name, title, kind, self._local_bytes(), labels(self.features), driver
        )

    @property
    def extensions(self) -> list[str]:
        wanted = [*(extension for extension, _ in _FEATURES.values()), *_PLAIN_EXTENSIONS]
        return [name for name in wanted if name and name in self._offered]

    def feature_chain(self, new: Structures, enabled: set[str]) -> list[Any]:
        """The structures of features that the driver knows. The last is the head of their chain."""
        chain = [NULL]
        for structure, (extension, members) in _FEATURES.items():
            if extension in self._offered:
                fields = {member: member in enabled for member in members}
                chain.append(new(structure, pNext=chain[-1], **fields))
        core = {member: member in enabled for member in _CORE_FEATURES}
        return [*chain[1:], new("VkPhysicalDeviceFeatures2", pNext=chain[-1], features=core)]

    def _ask_features(self) -> set[str]:
        *chain, head = self.feature_chain(self._new, set())
        self.api.vkGetPhysicalDeviceFeatures2(self.handle, head)
        wanted = [*_CORE_FEATURES, *(name for _, names in _FEATURES.values() for name in names)]
        found = {name for name in wanted for s in (*chain, head.features) if getattr(s, name, 0)}
        return found if found >= _MEMORY_MODEL else found - _MEMORY_MODEL

    def _ask_properties(self) -> dict[str, Any]:
        chain = [NULL]
        for structure, extension in _PROPERTIES.items():
            if extension in self._offered:
                chain.append(self._new(structure, pNext=chain[-1]))
        head = self._new("VkPhysicalDeviceProperties2", pNext=chain[-1])
        self.api.vkGetPhysicalDeviceProperties2(self.handle, head)
        return {name: getattr(part, name) for part in chain[1:] for name in dir(part)}

    def _choose_queue(self) -> tuple[int, Any]:
        """One that cannot draw leaves the display alone, and on NVIDIA's cards its
        multiprocessors have twice the shared memory."""
        ask = self.api.vkGetPhysicalDeviceQueueFamilyProperties
        families = enumerate(self._new.listing(ask, "VkQueueFamilyProperties", self.handle))
        computing = (x for x in families if x[1].queueFlags & vk.VK_QUEUE_COMPUTE_BIT)
        return min(computing, key=lambda x: x[1].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)

    @property
    def joins_allocations(self) -> bool:
        """Whether a buffer that the host does not map may lie over several."""
        has_queue = self.queue.queueFlags & vk.VK_QUEUE_SPARSE_BINDING_BIT
        return bool(has_queue) and "sparseBinding" in self.enabled

    def _summarise(self, kind: Kind) -> Features:
        limits, properties = self.core.limits, self.properties
        lacking = [group for group, needs in _EMULATED_WITHOUT.items() if not needs <= self.enabled]
        reach = MOST_BYTES if "shaderInt64" in self.enabled else 2**31 - 256
        is_unified, largest = kind in ("integrated", "software"), self.largest_allocation
        if self.joins_allocations and not is_unified:
            joined = min(properties.get("maxBufferSize", 0), limits.sparseAddressSpaceSize)
            largest = max(largest, joined)
        strict = (dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64)
        preserve = "shaderSignedZeroInfNanPreserveFloat"
        performance = self._performance(kind)
        subgroup = self._subgroup_size(performance.subgroup_size)
        team = subgroup if performance.matrices else 0
        matrix, has_bfloat16 = self._subgroup_matrix(team)
        if matrix and not performance.unrolled:  # a loop over operands in registers is unrolled
            matrix = replace(matrix, converts=False)
        threads = [limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]]
        subgroups = max(threads)
        if subgroup and self.can_pin_subgroups:
            subgroups = min(subgroups, properties["maxComputeWorkgroupSubgroups"])
            threads.append(properties["maxSubgroupSize"] * subgroups)
        return Features(
            performance=performance,
            emulated=frozenset(dtype for group in lacking for dtype in group),
            max_threads=min(*threads, self._quirks.max_threads or threads[0]),
            max_groups=limits.maxComputeWorkGroupCount[0],
            shared_bytes=limits.maxComputeSharedMemorySize,
            argument_bytes=min(256, limits.maxPushConstantsSize),
            max_bindings=24,  # addresses have no limit, but each takes registers
            max_allocation=min(largest, reach),
            unified_memory=is_unified,
            strict_floats=frozenset(d for d in strict if properties[f"{preserve}{8 * d.itemsize}"]),
            rounds_float16=self._rounds_float16(),
            rounds_unsigned=not self._quirks.rounds_unsigned_twice,
            subgroup_size=subgroup,
            subgroup_barriers=not self._quirks.counts_barriers,
            max_subgroups=subgroups,
            subgroup_matrix=matrix,
            wide_atomics={"shaderBufferInt64Atomics", "shaderSharedInt64Atomics"} <= self.enabled,
            float_atomics="shaderBufferFloat32AtomicAdd" in self.enabled,
            half_dots={_HALF_DOTS, *_HALVES} <= self.enabled,
            byte_dots="shaderIntegerDotProduct" in self.enabled
            and (
                kind == "software"
                or properties["integerDotProduct4x8BitPackedSignedAccelerated"] > 0
            ),
            limb_dtype=dtypes.BFLOAT16 if has_bfloat16 else None,
        )

    def _performance(self, kind: Kind) -> Performance:
        ask, dots = self.properties.get, "integerDotProduct4x8BitPacked{}Accelerated"
        chip = architectures.Chip(
            kind,
            text(self.core.deviceName),
            self.core.vendorID,
            self.core.deviceID,
            cores=ask("shaderSMCount") or ask("activeComputeUnitCount", 0),
            least_subgroup=ask("minSubgroupSize", 0),
            byte_dots=sum(ask(dots.format(signs), 0) for signs in ("Signed", "MixedSignedness")),
        )
        return architectures.performance(chip)

    def _rounds_float16(self) -> bool:
        widths = (16, 64) if "shaderFloat64" in self.enabled else (16,)
        tied = vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE
        offered = all(self.properties[f"shaderRoundingModeRTEFloat{bits}"] for bits in widths)
        return offered and self.properties["roundingModeIndependence"] != tied

    @cached_property
    def import_unit(self) -> int:
        """The alignment of the process's own memory that a buffer can lie over; 0 if none can."""
        if not (unit := int(self.properties.get("minImportedHostPointerAlignment", 0))):
            return 0
        new, usage = Structures(), vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
        kind = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
        wish = new("VkPhysicalDeviceExternalBufferInfo", usage=usage, handleType=kind)
        answer = new("VkExternalBufferProperties")
        self.api.vkGetPhysicalDeviceExternalBufferProperties(self.handle, wish, answer)
        offered = answer.externalMemoryProperties.externalMemoryFeatures
        return unit if offered & vk.VK_EXTERNAL_MEMORY_FEATURE_IMPORTABLE_BIT else 0

    @property
    def pins_quickly(self) -> bool:
        by_pages = self.import_unit == mmap.PAGESIZE
        return by_pages and sys.platform == "linux" and self._quirks.pins_quickly

    @property
    def can_pin_subgroups(self) -> bool:
        stages = self.properties.get("requiredSubgroupSizeStages", 0)
        return "subgroupSizeControl" in self.enabled and bool(
            stages & vk.VK_SHADER_STAGE_COMPUTE_BIT
        )

    def _subgroup_size(self, natural: int) -> int:
        properties = self.properties
        shuffles = properties["subgroupSupportedOperations"] & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        if not shuffles or "computeFullSubgroups" not in self.enabled:
            return 0
        least, most = int(properties["minSubgroupSize"]), int(properties["maxSubgroupSize"])
        return max(least, min(natural, most)) if self.can_pin_subgroups or least == most else 0

    def _subgroup_matrix(self, threads: int) -> tuple[MatrixShape | None, bool]:
        """The largest for float16, and whether it also takes bfloat16."""
        needs = {"cooperativeMatrix", "vulkanMemoryModel", *_HALVES}
        votes = self.properties["subgroupSupportedOperations"] & vk.VK_SUBGROUP_FEATURE_VOTE_BIT
        if not (threads and votes and needs <= self.enabled):
            return None, False
        offers = self._new.listing(
            self.api.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR,
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
        )

        def shapes(operand: int, total: int = vk.VK_COMPONENT_TYPE_FLOAT32_KHR) -> set[Any]:
            return {(x.MSize, x.NSize, x.KSize) for x in offers if _is_matmul(x, operand, total)}

        halves = sorted(shapes(vk.VK_COMPONENT_TYPE_FLOAT16_KHR), key=prod)
        halves = [x for x in halves if {*x} <= {8, 16} and x[0] * x[1] >= 4 * threads >= 4 * x[0]]
        if not halves:
            return None, False
        rows, columns, k_size = halves[-1]
        of_bytes = shapes(vk.VK_COMPONENT_TYPE_SINT8_KHR, vk.VK_COMPONENT_TYPE_SINT32_KHR)
        depths = [k for k in (32, 16) if (rows, columns, k) in of_bytes and self.enabled >= _BYTES]
        converts = "cooperativeMatrixConversions" in self.enabled and columns == k_size
        has_bfloat16 = "shaderBFloat16CooperativeMatrix" in self.enabled and (
            halves[-1] in shapes(vk.VK_COMPONENT_TYPE_BFLOAT16_KHR)
        )
        matrix = MatrixShape(rows, columns, k_size, threads, max(depths, default=0), converts)
        return matrix, has_bfloat16

    def free_bytes(self) -> list[int]:
        """Of each heap. Past its budget, a driver may page, and slow down the whole screen."""
        heaps, new = self.memory.memoryHeaps[0 : self.memory.memoryHeapCount], Structures()
        if _BUDGET not in self._offered:
            return [int(heap.size) for heap in heaps]
        now = new("VkPhysicalDeviceMemoryBudgetPropertiesEXT")
        query = new("VkPhysicalDeviceMemoryProperties2", pNext=now)
        self.api.vkGetPhysicalDeviceMemoryProperties2(self.handle, query)
        return [max(now.heapBudget[i] - now.heapUsage[i], 0) for i in range(len(heaps))]

    def _local_bytes(self) -> int:
        heaps = self.memory.memoryHeaps[0 : self.memory.memoryHeapCount]
        return max(int(h.size) for h in heaps if h.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT)


def _is_matmul(offer: Any, operand: int, total: int) -> bool:
    types = (offer.AType, offer.BType, offer.CType, offer.ResultType)
    is_plain = offer.scope == vk.VK_SCOPE_SUBGROUP_KHR and not offer.saturatingAccumulation
    return is_plain and types == (operand, operand, total, total)
