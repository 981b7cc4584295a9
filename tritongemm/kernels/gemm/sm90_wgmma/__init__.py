"""The `wgmma` kernel: the warp-specialised GEMM for Hopper."""
