"""The ONNX front door."""

import importlib
from typing import TYPE_CHECKING, Any

from pumice.onnx.session import InferenceSession

if TYPE_CHECKING:
    from pumice.onnx import backend
    from pumice.onnx.custom import Tensor, empty, node, operator

__all__ = ["InferenceSession", "Tensor", "backend", "empty", "node", "operator"]


def __getattr__(name: str) -> Any:
    """The others import `onnx` and all operators, which a warm start does without."""
    if name == "backend":
        return importlib.import_module("pumice.onnx.backend")
    if name in __all__:
        return getattr(importlib.import_module("pumice.onnx.custom"), name)
    raise AttributeError(f"module 'pumice.onnx' has no attribute {name!r}")
