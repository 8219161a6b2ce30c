"""Traces a function into segments, and finds the trace that holds for a call."""
