"""Kernel IR to SPIR-V for Vulkan 1.2."""

from pumice.codegen.spirv.emitter import emit
from pumice.codegen.spirv.interface import INDIRECT, argument_format, fits_push_constants

__all__ = ["INDIRECT", "argument_format", "emit", "fits_push_constants"]
