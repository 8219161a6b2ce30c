"""The elementary functions, written in the kernel language."""
