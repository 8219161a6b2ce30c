"""Kernel IR to CUDA C++ for NVRTC, or to HIP. The source includes no header."""

from pumice.codegen.cuda.emitter import ENTRY, MATRIX, emit, emit_hip, indirect

__all__ = ["ENTRY", "MATRIX", "emit", "emit_hip", "indirect"]
