"""`gather_scatter_gemm`, `gather_k_gemm` and `sort_groups`."""
