"""Traces functions, and runs and caches their plans on one device or several."""

from pumice.compiler.options import Options
from pumice.execution.executor.gpu import GpuRunner
from pumice.execution.executor.report import Report
from pumice.execution.executor.runners import CpuRunner, DeviceRunner
from pumice.execution.trace.function import Function
from pumice.execution.trace.tracing import Parameter
from pumice.runtime.budgets import limited
from pumice.runtime.device import Device

__all__ = ["Function", "Parameter", "Report", "runner"]


def runner(device: Device | None, options: Options, limit: int | None = None) -> DeviceRunner:
    """`limit` is in bytes."""
    return CpuRunner(limit) if device is None else GpuRunner(limited(device, limit), options)
