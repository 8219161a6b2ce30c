"""Gradients in reverse mode: from a graph of the primitives, another one."""

from pumice.autodiff.reverse import gradients

__all__ = ["gradients"]
