"""The kernels that follow the 1-bit GEMM of a binary top-k search."""
