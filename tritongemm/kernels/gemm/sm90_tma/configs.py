"""The TMA kernel's tile configurations. Stages that do not fit a GPU are dropped."""

import triton

CONFIGS = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=6),
]  # fmt: skip
