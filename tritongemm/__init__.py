"""Matrix products for PyTorch, as Triton kernels."""

from tritongemm.ops.dense import gemm, matmul
from tritongemm.tuning.tile import TileConfig

__all__ = ["TileConfig", "gemm", "matmul"]
