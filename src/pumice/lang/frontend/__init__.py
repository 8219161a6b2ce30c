"""Reads a Python function's syntax tree, so that its control flow emits IR."""
