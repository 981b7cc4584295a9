"""The tile configurations of the gather-scatter GEMMs."""

import triton

from tritongemm.kernels.gemm.portable import configs as portable
from tritongemm.kernels.gemm.sm80_mma import configs as sm80_mma
from tritongemm.kernels.gemm.sm90_wgmma import configs as sm90_wgmma
from tritongemm.kernels.gemm.spec import only_if

PORTABLE = portable.CONFIGS
# Multicast needs TMA for both operands. Swap-AB and ping-pong gain nothing here.
WGMMA = [
    *(each for each in sm90_wgmma.FIXED if "CLUSTER" not in each.kwargs),
    *only_if(lambda problem: problem.k >= 8192, sm90_wgmma.LARGEST),  # its epilogue is slow
]
FP64 = [
    *sm80_mma.FP64,
    # With three stages one more program fits on each SM, which hides a slow scatter.
    triton.Config({"BLOCK_M": 64, "BLOCK_N": 64, "K_BYTES": 128}, num_warps=4, num_stages=3),
]
