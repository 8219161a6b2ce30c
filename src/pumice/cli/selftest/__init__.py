"""`pumice devices --check`: the kernels against NumPy, on the user's own GPU."""
