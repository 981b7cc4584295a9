"""The gather-scatter GEMM: `out[out_rows] = epilogue(a[a_rows] @ b[group].T)`, in one kernel.

Its code is that of the dense kernels, in which indices are optional arguments:

- Gathering changes a k-tile's coordinates before the loader sees them (`device/indexing.py`).
- Groups are offsets that the scheduler walks (`device/scheduler.py`).
- Scattering is the epilogue's store, or its atomic add (`device/epilogue/store.py`).

These entry points give it its own tile configurations, and its own names in a profile.
`scatter.py` adds the passes that repeated or missed destinations need.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tritongemm.autotune.hooks import PRUNE, do_bench
from tritongemm.device.epilogue.apply import Epilogue
from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.views import DescriptorOrView, MatrixStrides, View
from tritongemm.kernels.gather_scatter import configs
from tritongemm.kernels.gemm.portable import any_type_gemm
from tritongemm.kernels.gemm.portable import host as portable
from tritongemm.kernels.gemm.sm80_mma import fp64_int4_int1_gemm
from tritongemm.kernels.gemm.sm80_mma import host as sm80_mma
from tritongemm.kernels.gemm.sm90_wgmma import fp16_int8_gemm
from tritongemm.kernels.gemm.sm90_wgmma import host as sm90_wgmma
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import TileSizes
from tritongemm.kernels.gemm.spec import SIZES, gemm_kernel
from tritongemm.runtime.triton_internals import under_autotuner

_pointer_gemm = under_autotuner(any_type_gemm.pointer_gemm)
_mma_sync_gemm = under_autotuner(fp64_int4_int1_gemm.mma_sync_gemm)
_wgmma_gemm = under_autotuner(fp16_int8_gemm.wgmma_gemm)


@triton.autotune(configs.PORTABLE, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(portable.SPEC)
@triton.jit(do_not_specialize=SIZES)
def gather_scatter_pointer_gemm(
    a: View, b: View, out: View, inputs: MainloopInputs, epilogue: Epilogue,
    alpha: tl.float64, beta: tl.float64, batch: tl.tuple, split_k_tiles: tl.tensor,
    m: tl.tensor, n: tl.tensor, k: tl.tensor, planes: tl.tuple, TRAITS: tl.constexpr,
) -> None:  # fmt: skip
    """For any type, strides and GPU. Every warp reads indices, loads and multiplies."""
    _pointer_gemm(
        a, b, out, inputs, epilogue, alpha, beta, batch, split_k_tiles, m, n, k, planes, TRAITS
    )


@triton.autotune(configs.WGMMA, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(sm90_wgmma.SPEC)
@gluon.jit(do_not_specialize=fp16_int8_gemm.SIZES_AND_CHUNK)
def gather_scatter_wgmma_gemm(
    first: tma.tensor_descriptor, second: tma.tensor_descriptor, first_edge: DescriptorOrView,
    second_edge: DescriptorOrView, out: DescriptorOrView, out_edge: DescriptorOrView,
    inputs: MainloopInputs, epilogue: Epilogue, alpha: gl.float64, beta: gl.float64,
    chunk_start: gl.tensor, chunk_end: gl.tensor, batch: gl.tuple, split_k_tiles: gl.tensor,
    m: gl.tensor, n: gl.tensor, k: gl.tensor, planes: gl.tuple, strides: MatrixStrides,
    encoded_sizes: TileSizes, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """For fp16, bf16, TF32 and int8 on Hopper, with aligned rows.

    Four producer warps gather by `cp.async`, and TMA loads an operand that has no index. The
    consumers multiply, and scatter whole vectors.
    """
    _wgmma_gemm(
        first, second, first_edge, second_edge, out, out_edge, inputs, epilogue, alpha, beta,
        chunk_start, chunk_end, batch, split_k_tiles, m, n, k, planes, strides, encoded_sizes,
        TRAITS,
    )  # fmt: skip


@triton.autotune(configs.FP64, key=["key"], prune_configs_by=PRUNE, do_bench=do_bench)
@gemm_kernel(sm80_mma.SPEC)
@gluon.jit(do_not_specialize=SIZES)
def gather_scatter_mma_sync_gemm(
    a: View, b: View, out: View, inputs: MainloopInputs, epilogue: Epilogue,
    alpha: gl.float64, beta: gl.float64, batch: gl.tuple, split_k_tiles: gl.tensor,
    m: gl.tensor, n: gl.tensor, k: gl.tensor, planes: gl.tuple, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """For float64 on Hopper, with any strides. Every warp gathers by `cp.async` and multiplies."""
    _mma_sync_gemm(
        a, b, out, inputs, epilogue, alpha, beta, batch, split_k_tiles, m, n, k, planes, TRAITS
    )
