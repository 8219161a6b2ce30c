"""The process's one Vulkan instance, and the devices that it finds."""

from functools import partial
from typing import Any

from pumice.core.errors import Error
from pumice.runtime.surveys import Survey, once
from pumice.runtime.vulkan import declarations as vk
from pumice.runtime.vulkan.api import (
    NULL,
    Functions,
    Structures,
    create,
    load_library,
    text,
    version,
)
from pumice.runtime.vulkan.device import VulkanDevice
from pumice.runtime.vulkan.physical import PhysicalDevice

_PORTABILITY = "VK_KHR_portability_enumeration"  # without it the loader hides MoltenVK


class VulkanSurvey(Survey[VulkanDevice]):
    def __init__(self, has_loader: bool) -> None:
        super().__init__()
        self.has_loader = has_loader


@once
def survey() -> VulkanSurvey:
    library = load_library()
    found = VulkanSurvey(has_loader=library is not None)
    if library is None:
        return found
    try:
        instance = _create_instance(library)
        api = Functions(library.vkGetInstanceProcAddr, instance)
        handles = Structures().listing(api.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance)
    except Error as error:
        found.problems.append(f"No Vulkan driver could be started: {error}.")
        return found
    for handle in handles:
        try:
            physical = PhysicalDevice(api, handle, f"vulkan:{len(found.devices)}")
            identity = bytes(physical.properties["deviceUUID"])
            found.add(physical.info, partial(VulkanDevice, physical), identity)
        except Error as error:
            found.problems.append(str(error))
    return found


def _create_instance(library: Any) -> Any:
    api, new = Functions(library.vkGetInstanceProcAddr, NULL), Structures()
    offered = new.listing(api.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
    extensions = [name for e in offered if (name := text(e.extensionName)) == _PORTABILITY]
    application = new(
        "VkApplicationInfo", pEngineName=new.array("char", b"Pumice"), apiVersion=version(1, 3)
    )
    info = new(
        "VkInstanceCreateInfo",
        flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if extensions else 0,
        pApplicationInfo=application,
        enabledExtensionCount=len(extensions),
        ppEnabledExtensionNames=new.strings(extensions),
    )
    return create(api.vkCreateInstance, "VkInstance", info, NULL)
