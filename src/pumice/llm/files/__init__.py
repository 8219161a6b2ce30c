"""Reads a language model from GGUF files or from a transformers folder."""
