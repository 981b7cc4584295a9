"""The Hopper kernel's tile configurations. Stages that do not fit are dropped.

Each config in the `DENSE` lists is one compiled kernel, and names its largest tile. `tile_space.py`
adds every narrower one in steps of 8, with each of its `CLUSTERS` and `SPLITS`. With an `OCCUPANCY`
of 2 a tile may also take half of the shared memory, which lets the next kernel start beside it.

The other lists name exact tiles, of which a first call times a few. `TEAMS` is the ping-pong
schedule. Its tiles are half as large, so it gains only with a short K or a wide result.
"""

import triton

from tritongemm.autotune import wgmma_model
from tritongemm.core.problem import Problem
from tritongemm.kernels.gemm.sm90_wgmma.resources import has_store_warps
from tritongemm.kernels.gemm.sm90_wgmma.tile_space import FILL_THE_GPU
from tritongemm.kernels.gemm.spec import only_if

_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (2, 4))  # tiles down and across
_SPLITS = (1, 2, 3, 4, 5, FILL_THE_GPU)

DENSE = [
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 256, "SWAP": True, "CLUSTERS": _CLUSTERS, "SPLITS": _SPLITS, "OCCUPANCY": (1, 2)}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 256, "SWAP": True, "CLUSTERS": _CLUSTERS, "SPLITS": _SPLITS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 64, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS, "SPLITS": _SPLITS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS, "SPLITS": _SPLITS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 320, "BLOCK_N": 128, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 192, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 192, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 160, "BLOCK_N": 256, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 256, "CLUSTERS": _CLUSTERS, "SPLITS": _SPLITS, "OCCUPANCY": (1, 2)}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 256, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 256, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=4, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "CLUSTERS": _CLUSTERS, "SPLITS": _SPLITS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 320, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 128, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 192, "K_BYTES": 128, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
]  # fmt: skip
# Three consumers with 256 columns have no registers for c. They spill, and a short K loses up to 8%.
DENSE_WITHOUT_C = [
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 192, "K_BYTES": 128, "SWAP": True, "CLUSTERS": _CLUSTERS}, num_warps=8, num_stages=16),
]  # fmt: skip
PING_PONG = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "TEAMS": 2}, num_warps=4, num_stages=6),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "K_BYTES": 128, "TEAMS": 2, "CLUSTER": 2}, num_warps=4, num_stages=6),
]  # fmt: skip
# For packed operands and results, and for gather-scatter.
FIXED = [
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 256, "K_BYTES": 128, "CLUSTER": 2}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 256, "BLOCK_N": 128, "K_BYTES": 128, "CLUSTER": 2}, num_warps=8, num_stages=4),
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
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=8, num_stages=4),
    triton.Config({"BLOCK_M": 128, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=8, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 256}, num_warps=4, num_stages=4),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 128, "K_BYTES": 128}, num_warps=4, num_stages=8),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 256}, num_warps=4, num_stages=6),
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 32, "K_BYTES": 256}, num_warps=4, num_stages=8),
]  # fmt: skip
# Not for a search, where a third consumer has too few registers beside 256 columns.
LARGEST = [
    triton.Config({"BLOCK_M": 192, "BLOCK_N": 256, "K_BYTES": 64}, num_warps=8, num_stages=7),
]  # fmt: skip
SEARCH = [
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


def _is_fixed(problem: Problem) -> bool:
    return not (problem.is_plain or problem.conv)


def _tries_ping_pong(problem: Problem) -> bool:
    """It cannot split K as batch invariance may ask, and the fitted cost model does not know it.

    Store warps have their own overlap with the main loop, and there it only loses.
    """
    is_excluded = problem.conv or problem.invariant or wgmma_model.covers(problem)
    return not (is_excluded or has_store_warps(problem))


CONFIGS = [
    *only_if(lambda problem: problem.is_plain, DENSE),
    *only_if(lambda problem: problem.is_plain and not problem.epilogue.c, DENSE_WITHOUT_C),
    *only_if(_tries_ping_pong, PING_PONG),
    *only_if(_is_fixed, FIXED),
    *only_if(lambda problem: _is_fixed(problem) and not problem.is_search, LARGEST),
    *only_if(lambda problem: problem.is_search, SEARCH),
    *only_if(lambda problem: problem.conv, CONVOLUTION),
]
