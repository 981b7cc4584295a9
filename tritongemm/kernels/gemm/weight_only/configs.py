"""The weight-only kernels' tile configurations.

`BLOCK_K` is for weights of up to 4 bits, and is halved for wider ones. A tile keeps as many of its
stages as let `OCCUPANCY` programs share an SM.
"""

import triton

from tritongemm.kernels.gemm.spec import only_if

SM80 = [
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 512, "OCCUPANCY": 4}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 128, "BLOCK_K": 512, "OCCUPANCY": 2}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 4}, num_warps=2, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 32, "BLOCK_K": 256, "OCCUPANCY": 4}, num_warps=2, num_stages=8),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 128, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 256, "BLOCK_K": 128, "OCCUPANCY": 1}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 128, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 128, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 128, "OCCUPANCY": 1}, num_warps=4, num_stages=8),
]  # fmt: skip
SM90_DENSE = [
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 128, "BLOCK_K": 512, "OCCUPANCY": 2}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 512, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 512, "OCCUPANCY": 1}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 4}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 256, "BLOCK_K": 256, "OCCUPANCY": 1}, num_warps=16, num_stages=8),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 128, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 3}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 256, "BLOCK_K": 256, "OCCUPANCY": 1}, num_warps=16, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 256, "OCCUPANCY": 1}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 256, "OCCUPANCY": 1}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "BLOCK_K": 128, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "BLOCK_K": 128, "OCCUPANCY": 1}, num_warps=8, num_stages=8),
]  # fmt: skip
# A producer that gathers leaves too few registers for four consumers.
SM90_GATHER_SCATTER = [
    triton.Config({"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 256, "OCCUPANCY": 4}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 32, "BLOCK_N": 128, "BLOCK_K": 256, "OCCUPANCY": 2}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 128, "OCCUPANCY": 2}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 128, "OCCUPANCY": 1}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "BLOCK_K": 128, "OCCUPANCY": 1}, num_warps=8, num_stages=8),
]  # fmt: skip
SM90 = [
    *only_if(lambda problem: not problem.is_gather_scatter, SM90_DENSE),
    *only_if(lambda problem: problem.is_gather_scatter, SM90_GATHER_SCATTER),
]
