"""Reads an ONNX file into a checked graph."""
