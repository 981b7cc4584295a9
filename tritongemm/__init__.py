"""Matrix products for PyTorch, as Triton kernels."""

import sys as _sys

from tritongemm import integrations, nn
from tritongemm.core.invariance import batch_invariant
from tritongemm.core.packing import FLOAT4 as _FLOAT4
from tritongemm.core.packing import PACKED_DTYPES as _PACKED_DTYPES
from tritongemm.core.packing import PackedDtype
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.activation import Activation
from tritongemm.formats.pickled_names import publish as _publish
from tritongemm.formats.tensor import PackedTensor, cat, pack
from tritongemm.ops.binary.api import binary_range, binary_scores, binary_topk
from tritongemm.ops.conv.api import conv2d
from tritongemm.ops.dense.api import gemm, matmul
from tritongemm.ops.explain.api import Plan, explain, tile_configs
from tritongemm.ops.gather_scatter.api import gather_k_gemm, gather_scatter_gemm, sort_groups
from tritongemm.ops.moe.api import moe
from tritongemm.ops.quantize.api import quantize
from tritongemm.ops.syrk.api import syrk

uint1, uint2, uint3, uint4, uint5, uint6, uint7 = (_PACKED_DTYPES[f"uint{n}"] for n in range(1, 8))
int1, int2, int3, int4, int5, int6, int7 = (_PACKED_DTYPES[f"int{n}"] for n in range(1, 8))
float4 = _FLOAT4

__all__ = [
    "Activation", "PackedDtype", "PackedTensor", "Plan", "TileConfig", "batch_invariant",
    "binary_range", "binary_scores", "binary_topk", "cat", "conv2d", "explain", "float4",
    "gather_k_gemm", "gather_scatter_gemm", "gemm", "int1", "int2", "int3", "int4", "int5", "int6",
    "int7", "integrations", "matmul", "moe", "nn", "pack", "quantize", "sort_groups", "syrk",
    "tile_configs", "uint1", "uint2", "uint3", "uint4", "uint5", "uint6", "uint7",
]  # fmt: skip


_publish(_sys.modules[__name__], nn)
