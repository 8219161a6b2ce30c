"""The graph: a few primitives, each with one shape rule and one NumPy evaluation."""
