"""GPU compute for Python on any vendor's card."""

from typing import TYPE_CHECKING, Any

from pumice.core.counters import stats
from pumice.core.errors import (
    CompileError,
    DeviceError,
    Error,
    InputError,
    MissingFileError,
    ModelError,
    NoGpuWarning,
    OutOfMemoryError,
    UnsupportedError,
)
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.discovery import devices

if TYPE_CHECKING:
    from pumice.onnx import InferenceSession

__version__ = "0.1.0"
__all__ = [
    "CompileError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "InferenceSession",
    "InputError",
    "MissingFileError",
    "ModelError",
    "NoGpuWarning",
    "OutOfMemoryError",
    "UnsupportedError",
    "devices",
    "stats",
]


def __getattr__(name: str) -> Any:
    if name == "InferenceSession":  # only this door needs onnx, which is slow to import
        from pumice.onnx import InferenceSession

        return InferenceSession
    raise AttributeError(f"module 'pumice' has no attribute {name!r}")
