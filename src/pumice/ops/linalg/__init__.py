"""Matmul, einsum, and the factorisations."""
