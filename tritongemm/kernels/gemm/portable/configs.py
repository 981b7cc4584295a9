"""The portable kernel's tile configurations. Stages that do not fit a GPU are dropped."""

import triton

from tritongemm.core.problem import Problem
from tritongemm.kernels.gemm import tl_dot
from tritongemm.kernels.gemm.spec import only_if

# Also for bfloat16 and packed integers.
FP16_INT8 = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=8, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=5),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=4, num_stages=6),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 16, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 128, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 512}, num_warps=4, num_stages=5),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "K_BYTES": 512}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 16, "K_BYTES": 64}, num_warps=1, num_stages=3),
]  # fmt: skip
# For tiny groups. One deep pipeline on each SM streams their weights fastest.
STREAMING = [
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 128, "K_BYTES": 256}, num_warps=4, num_stages=6),
]  # fmt: skip
# For plain 16-bit GEMMs with unaligned rows. Where K is short, they beat a copy and TMA.
UNALIGNED = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 32}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=4, num_stages=2),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=3),
]  # fmt: skip
TF32_FP64 = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=3),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 16, "K_BYTES": 256}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 16, "K_BYTES": 128}, num_warps=1, num_stages=3),
]  # fmt: skip
# IEEE float32 runs on FMA units, not on tensor cores.
FP32 = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=8, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=3),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 16, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 32, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 16, "K_BYTES": 64}, num_warps=1, num_stages=3),
]  # fmt: skip

# For dot products and other tiny results. They are bound by memory, and multiply with FMAs.
DOT = [
    triton.Config({"BLOCK_M": 1, "BLOCK_N": 1, "K_BYTES": 16384}, num_warps=8, num_stages=2),
    triton.Config({"BLOCK_M": 1, "BLOCK_N": 1, "K_BYTES": 2048}, num_warps=4, num_stages=2),
]  # fmt: skip


def _is_unaligned(problem: Problem) -> bool:
    matrices = (problem.a, problem.b, problem.out)
    in_vectors = all(x.rows_vectorized or x.transposed.rows_vectorized for x in matrices)
    return problem.is_plain and problem.a.bits == 16 and not in_vectors


def _streams(problem: Problem) -> bool:
    """It takes half of the SMs to fill memory's bandwidth."""
    is_wide = problem.has_tiny_groups and 2 * problem.count_tiles(16, 128) >= problem.gpu.sm_count
    return is_wide and problem.gpu.wgmma


CONFIGS = [
    *only_if(_streams, STREAMING),
    *only_if(lambda problem: tl_dot.can_be_thin(problem) and problem.m * problem.n <= 64, DOT),
    *only_if(lambda problem: tl_dot.operand_bits(problem) <= 16 and not _streams(problem), FP16_INT8),
    *only_if(_is_unaligned, UNALIGNED),
    *only_if(lambda problem: tl_dot.operand_bits(problem) > 16 and not tl_dot.uses_fma(problem), TF32_FP64),
    *only_if(tl_dot.uses_fma, FP32),
]  # fmt: skip
