"""Matrix products for PyTorch, as Triton kernels."""

from tritongemm.ops.dense import gemm, matmul
from tritongemm.ops.explain import Plan, explain, tile_configs
from tritongemm.tuning.tile import TileConfig

__all__ = ["Plan", "TileConfig", "explain", "gemm", "matmul", "tile_configs"]
