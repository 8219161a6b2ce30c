"""Turns a graph into a plan, and runs and caches plans."""

from pumice.compiler.function import Function
from pumice.compiler.options import PRECISIONS, Options, Precision
from pumice.compiler.report import Report
from pumice.compiler.runners import runner
from pumice.compiler.tracing import Parameter

__all__ = ["PRECISIONS", "Function", "Options", "Parameter", "Precision", "Report", "runner"]
