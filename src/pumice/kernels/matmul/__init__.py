"""The matmul template, which is also convolution as an implicit GEMM."""
