"""onnxruntime's Python API, over Pumice. After `install()`, `import onnxruntime` gives this."""

from functools import partial as _partial

from pumice.onnx.descriptions import Metadata as ModelMetadata
from pumice.onnx.descriptions import NodeArg
from pumice.onnxruntime import capi
from pumice.onnxruntime.binding import IOBinding
from pumice.onnxruntime.environment import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_device,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from pumice.onnxruntime.installing import borrowed as _borrowed
from pumice.onnxruntime.installing import install
from pumice.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from pumice.onnxruntime.providers import get_available_providers
from pumice.onnxruntime.providers import get_available_providers as get_all_providers
from pumice.onnxruntime.session import InferenceSession
from pumice.onnxruntime.values import OrtValue

__version__ = "1.30.0"
"""The release of onnxruntime whose API this follows, or that of the one which it displaced."""
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
__getattr__ = _partial(_borrowed, __name__)
