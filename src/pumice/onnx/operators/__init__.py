"""What ONNX adds to `ops`: names, attributes, and the differences between opsets."""

from pumice.onnx.operators import arithmetic, indexing, network, reduction, shaping, windows

__all__ = ["arithmetic", "indexing", "network", "reduction", "shaping", "windows"]
