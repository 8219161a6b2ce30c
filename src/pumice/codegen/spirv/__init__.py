"""Kernel IR to SPIR-V for Vulkan 1.2."""

from pumice.codegen.spirv.emitter import emit
from pumice.codegen.spirv.interface import argument_format, has_indirect_arguments

__all__ = ["argument_format", "emit", "has_indirect_arguments"]
