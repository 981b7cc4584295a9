"""The Hopper kernel's tile configurations. Stages that do not fit are dropped.

Powers of two alone can leave a third of the SMs idle in the last wave. So a third consumer makes a
tile 192 rows high, and a second panel of B makes it 96, 192 or 320 columns wide.

`CLUSTER` multicasts B to two programs. That gains a quarter where rows do not start on 128 bytes,
and is within 3% elsewhere. `TEAMS` is the ping-pong schedule. Its tiles are half as large, so it
gains only with a short K, a wide result, or a last wave that larger tiles would not fill.
"""

import triton

from tritongemm.kernels.gemm.spec import only_if

GEMM = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128, "CLUSTER": 2}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 128, "CLUSTER": 2}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 320, "K_BYTES": 64, "CLUSTER": 2}, num_warps=8, num_stages=7),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 192, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 192, "K_BYTES": 128, "CLUSTER": 2}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=5),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 96, "K_BYTES": 128}, num_warps=8, num_stages=6),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 192, "K_BYTES": 128}, num_warps=8, num_stages=5),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 192, "K_BYTES": 128, "CLUSTER": 2}, num_warps=8, num_stages=5),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 96, "K_BYTES": 128}, num_warps=8, num_stages=7),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 96, "K_BYTES": 256}, num_warps=4, num_stages=5),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=8, num_stages=5),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=6),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "TEAMS": 2}, num_warps=4, num_stages=6),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "TEAMS": 2, "CLUSTER": 2}, num_warps=4, num_stages=6),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=6),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=4, num_stages=8),
]  # fmt: skip
# Not for a top-k, where a third consumer has too few registers beside 256 columns.
LARGEST = [
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 256, "K_BYTES": 64}, num_warps=8, num_stages=7),
]  # fmt: skip
TOP_K = [
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=4, num_stages=5),
]  # fmt: skip
# A 1-bit filter is a few hundred bytes long, and long k-tiles would run far past its end.
CONVOLUTION = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 64}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 32}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 32}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 64}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 32}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 64, "K_BYTES": 32}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 64}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 32}, num_warps=4, num_stages=16),
]  # fmt: skip

CONFIGS = [
    *only_if(lambda problem: not problem.conv, GEMM),
    *only_if(lambda problem: not problem.conv and not problem.best_of, LARGEST),
    *only_if(lambda problem: problem.best_of, TOP_K),
    *only_if(lambda problem: problem.conv, CONVOLUTION),
]
