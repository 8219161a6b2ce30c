"""Runs a model for many sequences at once."""
