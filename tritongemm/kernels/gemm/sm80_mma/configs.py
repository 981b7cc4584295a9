"""The `mma.sync` kernel's tile configurations. Stages that do not fit a GPU are dropped."""

import triton

from tritongemm.core.problem import Problem
from tritongemm.kernels.gemm.spec import only_if
from tritongemm.kernels.gemm.tiling import required_subtile_n

FP64 = [
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=2, num_stages=4),
]  # fmt: skip
# Tiles with 128 sums in a thread issue fewer loads, but are slower.
FP32 = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=8, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
]  # fmt: skip
# Not for a packed result or a top-k. Each warp then spans the tile's width, and ptxas spills.
WIDE_INTEGER = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=8, num_stages=3),
]  # fmt: skip
INTEGER = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=2, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=2, num_stages=3),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "K_BYTES": 64}, num_warps=2, num_stages=3),
]  # fmt: skip
SEARCH = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=2),
]  # fmt: skip
# K is short, since a thread keeps the im2col coordinates of each row that it copies.
CONVOLUTION = [
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=8, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=8, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=2, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=2, num_stages=3),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=2, num_stages=3),
]  # fmt: skip
# With few channels each word has its own address, which leaves registers for only 64 sums.
FEW_CHANNELS = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=8, num_stages=2),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=8, num_stages=2),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 32, "K_BYTES": 64}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "K_BYTES": 64}, num_warps=4, num_stages=2),
]  # fmt: skip


def _is_integer_gemm(problem: Problem) -> bool:
    return not problem.a.dtype.is_floating_point and not problem.conv


CONFIGS = [
    *only_if(lambda problem: problem.a.bits == 64, FP64),
    *only_if(lambda problem: problem.a.bits == 32, FP32),
    *only_if(lambda problem: _is_integer_gemm(problem) and not required_subtile_n(problem), WIDE_INTEGER),
    *only_if(_is_integer_gemm, INTEGER),
    *only_if(lambda problem: problem.is_search, SEARCH),
    *only_if(lambda problem: problem.conv and not problem.has_short_taps, CONVOLUTION),
    *only_if(lambda problem: problem.has_short_taps, FEW_CHANNELS),
]  # fmt: skip
