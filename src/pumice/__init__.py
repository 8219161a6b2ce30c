"""GPU compute for Python on any vendor's card."""

import importlib
from typing import TYPE_CHECKING, Any

from pumice.core.counters import stats
from pumice.core.errors import (
    CheckpointError,
    CompileError,
    DeviceError,
    DeviceLostError,
    EmulationWarning,
    Error,
    InputError,
    KernelError,
    MissingFileError,
    ModelError,
    NoGpuWarning,
    OutOfMemoryError,
    UnsupportedError,
)
from pumice.core.version import VERSION
from pumice.runtime.arrays import DeviceArray
from pumice.runtime.discovery import devices
from pumice.runtime.outcomes import synchronize

if TYPE_CHECKING:
    from pumice.array.explanation import explain
    from pumice.array.kernels.launching import kernel
    from pumice.array.transforms.control import cond, loop
    from pumice.array.transforms.custom_gradients import custom_gradient
    from pumice.array.transforms.gradients import grad, stop_gradient, value_and_grad
    from pumice.array.transforms.jit import jit
    from pumice.onnx import InferenceSession

__version__ = VERSION
__all__ = [
    "CheckpointError",
    "CompileError",
    "DeviceArray",
    "DeviceError",
    "DeviceLostError",
    "EmulationWarning",
    "Error",
    "InferenceSession",
    "InputError",
    "KernelError",
    "MissingFileError",
    "ModelError",
    "NoGpuWarning",
    "OutOfMemoryError",
    "UnsupportedError",
    "cond",
    "custom_gradient",
    "devices",
    "explain",
    "grad",
    "jit",
    "kernel",
    "loop",
    "stats",
    "stop_gradient",
    "synchronize",
    "value_and_grad",
]
_LATE = {  # a door is imported when it is used: onnx, for one, is slow to import
    "InferenceSession": "onnx",
    "cond": "array.transforms.control",
    "custom_gradient": "array.transforms.custom_gradients",
    "explain": "array.explanation",
    "grad": "array.transforms.gradients",
    "jit": "array.transforms.jit",
    "kernel": "array.kernels.launching",
    "loop": "array.transforms.control",
    "stop_gradient": "array.transforms.gradients",
    "value_and_grad": "array.transforms.gradients",
}


def __getattr__(name: str) -> Any:
    if name in _LATE:
        globals()[name] = getattr(importlib.import_module(f"pumice.{_LATE[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'pumice' has no attribute {name!r}")
