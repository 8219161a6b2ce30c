"""`jit`, `loop`, `cond` and `grad`, which run a function on tracers."""
