"""Kernel IR to SPIR-V for Vulkan 1.2."""

from pumice.codegen.spirv.emitter import emit
from pumice.codegen.spirv.interface import argument_format, spills_arguments

__all__ = ["argument_format", "emit", "spills_arguments"]
