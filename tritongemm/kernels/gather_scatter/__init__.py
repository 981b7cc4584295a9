"""The gather-scatter GEMM, and the passes around it."""
