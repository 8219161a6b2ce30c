"""The inner modules of onnxruntime that programs import from."""

from functools import partial

from pumice.onnxruntime.capi import (
    onnxruntime_inference_collection,
    onnxruntime_pybind11_state,
)
from pumice.onnxruntime.installing import borrowed

_pybind_state = onnxruntime_pybind11_state
__all__ = ["onnxruntime_inference_collection", "onnxruntime_pybind11_state"]
__getattr__ = partial(borrowed, __name__)
