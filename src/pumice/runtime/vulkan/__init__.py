"""The Vulkan back end."""

from pumice.runtime.vulkan.diagnosis import explain_absence
from pumice.runtime.vulkan.instance import survey

__all__ = ["explain_absence", "survey"]
