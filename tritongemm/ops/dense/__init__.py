"""`matmul` and `gemm`."""
