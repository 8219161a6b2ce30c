"""Traces functions, and runs and caches their plans on one device or several."""

from pumice.compiler.options import Options
from pumice.execution.executor.cpu import CpuExecutor
from pumice.execution.executor.gpu import GpuExecutor
from pumice.execution.executor.interface import DeviceExecutor
from pumice.execution.executor.report import Report
from pumice.execution.trace.function import CompiledFunction
from pumice.execution.trace.tracing import Parameter
from pumice.runtime.budgets import limited
from pumice.runtime.device import Device

__all__ = ["CompiledFunction", "Parameter", "Report", "executor"]


def executor(device: Device | None, options: Options, limit: int | None = None) -> DeviceExecutor:
    """`limit` is in bytes."""
    return CpuExecutor(limit) if device is None else GpuExecutor(limited(device, limit), options)
