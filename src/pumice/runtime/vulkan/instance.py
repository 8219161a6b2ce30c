"""The process's one Vulkan instance, and the devices that it finds."""

import os
import threading
from dataclasses import dataclass, field
from typing import Any

from pumice.core.errors import DeviceError, Error
from pumice.runtime.device import FORKED, DeviceInfo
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


@dataclass
class Survey:
    has_loader: bool
    physical: dict[str, PhysicalDevice] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    opened: dict[str, VulkanDevice] = field(default_factory=dict)
    process: int = field(default_factory=os.getpid)

    @property
    def devices(self) -> list[DeviceInfo]:
        return [device.info for device in self.physical.values()]


_lock = threading.Lock()
_survey: Survey | None = None


def survey() -> Survey:
    global _survey
    if _survey is None:
        with _lock:
            _survey = _survey or _take_survey()
    return _survey


def open_device(name: str) -> VulkanDevice:
    found = survey()
    if found.process != os.getpid():
        raise DeviceError(FORKED)
    with _lock:
        if name not in found.opened or found.opened[name].is_lost:
            found.opened[name] = VulkanDevice(found.physical[name])
        return found.opened[name]


def _take_survey() -> Survey:
    library = load_library()
    found = Survey(has_loader=library is not None)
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
        name = f"vulkan:{len(found.physical)}"
        try:
            found.physical[name] = PhysicalDevice(api, handle, name)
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
