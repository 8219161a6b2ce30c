"""Compiles real models with other vendors' Vulkan drivers, on a machine without their GPUs."""

from pathlib import Path

HOME = Path(__file__).resolve().parents[2] / ".vendors"
"""Where the drivers and the models are kept. Git ignores it."""
