"""The autotuned GEMM kernels, by the names that `TileConfig.loop` gives them."""

from triton.runtime import Autotuner

from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.kernels.gather_scatter import gemm as gather_scatter
from tritongemm.kernels.gemm.portable.any_type_gemm import pointer_gemm
from tritongemm.kernels.gemm.sm80_mma.fp64_int4_int1_gemm import mma_sync_gemm
from tritongemm.kernels.gemm.sm90_tma.float_gemm import tma_gemm
from tritongemm.kernels.gemm.sm90_wgmma.fp16_int8_gemm import wgmma_gemm
from tritongemm.kernels.gemm.spec import KernelSpec
from tritongemm.kernels.gemm.weight_only.sm80_gemm import weights_gemm
from tritongemm.kernels.gemm.weight_only.sm90_gemm import weights_tma_gemm
from tritongemm.runtime.triton_internals import wrapped_by


def _by_name(*autotuners: Autotuner) -> dict[str, Autotuner]:
    return {wrapped_by(autotuner).spec.name: autotuner for autotuner in autotuners}


# A tile that names no kernel takes the first of these that can run it.
KERNELS = _by_name(
    wgmma_gemm, mma_sync_gemm, tma_gemm, weights_tma_gemm, weights_gemm, pointer_gemm
)
_GATHER_SCATTER_KERNELS = KERNELS | _by_name(
    gather_scatter.gather_scatter_wgmma_gemm,
    gather_scatter.gather_scatter_mma_sync_gemm,
    gather_scatter.gather_scatter_pointer_gemm,
)
SPECS: dict[str | None, KernelSpec] = {name: wrapped_by(x).spec for name, x in KERNELS.items()}


def kernels_for(problem: Problem) -> dict[str, Autotuner]:
    return _GATHER_SCATTER_KERNELS if problem.is_gather_scatter else KERNELS


def prepare_kernel(problem: Problem, tile: TileConfig) -> Runner:
    """Binds the kernel for direct launches, which bypass its autotuner."""
    return wrapped_by(kernels_for(problem)[str(tile.loop)]).prepare(problem, tile)
