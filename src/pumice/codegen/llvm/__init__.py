"""Kernels as LLVM's IR, for a CPU. The threads of a workgroup are the lanes of its vectors."""

from pumice.codegen.llvm.emitter import ENTRY, STOP, emit

__all__ = ["ENTRY", "STOP", "emit"]
