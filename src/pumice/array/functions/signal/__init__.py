"""Convolution, recursive filters and windows."""
