"""Turns a graph into a plan, and runs and caches plans."""

from pumice.compiler.function import Function
from pumice.compiler.options import PRECISIONS, Options, Precision
from pumice.compiler.replays import GpuRunner
from pumice.compiler.report import Report
from pumice.compiler.runners import CpuRunner, DeviceRunner
from pumice.compiler.tracing import Parameter
from pumice.runtime.budgets import limited
from pumice.runtime.device import Device

__all__ = ["PRECISIONS", "Function", "Options", "Parameter", "Precision", "Report", "runner"]


def runner(device: Device | None, options: Options, limit: int | None = None) -> DeviceRunner:
    """`limit` is in bytes."""
    return CpuRunner(limit) if device is None else GpuRunner(limited(device, limit), options)
