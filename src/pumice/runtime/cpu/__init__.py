"""The CPU as a compiler's target: LLVM compiles its kernels, and a pool of threads runs them."""
