"""onnxruntime's extension module, which is the only home of its exceptions."""

from functools import partial

from pumice.onnx.descriptions import Metadata as ModelMetadata
from pumice.onnx.descriptions import NodeArg
from pumice.onnxruntime.environment import get_device, set_default_logger_severity, set_seed
from pumice.onnxruntime.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    ModelLoaded,
    NoModel,
    NoSuchFile,
    NotFound,
    NotImplemented,
    RuntimeException,
)
from pumice.onnxruntime.installing import borrowed
from pumice.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from pumice.onnxruntime.providers import get_available_providers

__all__ = [
    "EPFail", "EngineError", "ExecutionMode", "ExecutionOrder", "Fail", "GraphOptimizationLevel",
    "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "ModelLoaded", "ModelMetadata", "NoModel",
    "NoSuchFile", "NodeArg", "NotFound", "NotImplemented", "RunOptions", "RuntimeException",
    "SessionOptions", "get_available_providers", "get_device", "set_default_logger_severity",
    "set_seed",
]  # fmt: skip
__getattr__ = partial(borrowed, __name__)
