"""The ONNX front door."""

from pumice.onnx.session import InferenceSession

__all__ = ["InferenceSession"]
