"""`jit`, `loop` and `cond`, which run a function on stand-ins."""
