"""Kernel IR to WGSL for WebGPU."""

from pumice.codegen.wgsl.emitter import arguments, emit

__all__ = ["arguments", "emit"]
