"""`pumice.kernel`: launches a function of the kernel language on arrays."""
