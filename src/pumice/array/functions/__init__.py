"""The functions of the namespace, by family."""
