"""Quantised and narrow number formats."""
