"""The ONNX front door."""

from pumice.onnx import backend
from pumice.onnx.custom import Tensor, empty, node, operator
from pumice.onnx.session import InferenceSession

__all__ = ["InferenceSession", "Tensor", "backend", "empty", "node", "operator"]
