"""Where onnxruntime defines its classes, and so where annotations import them from."""

from functools import partial

from pumice.onnxruntime.binding import IOBinding
from pumice.onnxruntime.installing import borrowed
from pumice.onnxruntime.session import InferenceSession
from pumice.onnxruntime.session import InferenceSession as Session
from pumice.onnxruntime.values import OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session"]
__getattr__ = partial(borrowed, __name__)
