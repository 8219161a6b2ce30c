"""Buffers and lists of dispatches, on each back end."""
