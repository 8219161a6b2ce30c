"""The ONNX front door."""

from pumice.onnx import backend
from pumice.onnx.custom import Tensor, node, operator
from pumice.onnx.session import InferenceSession

__all__ = ["InferenceSession", "Tensor", "backend", "node", "operator"]
