"""A compiled graph: its kernels, their variants for each shape, their order and their memory."""
