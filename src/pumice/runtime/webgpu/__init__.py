"""The WebGPU back end, on wgpu. It reaches Metal and Direct3D 12."""

from pumice.runtime.webgpu.adapters import open_device, survey

__all__ = ["open_device", "survey"]
