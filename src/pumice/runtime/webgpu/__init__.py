"""The WebGPU back end, on wgpu. It reaches Metal and Direct3D 12."""

from pumice.runtime.webgpu.adapters import survey

__all__ = ["survey"]
