"""Resampling, warping, and functions of boxes and patches."""
