"""Kernel IR to the code of each target. Everything here is a pure function."""
