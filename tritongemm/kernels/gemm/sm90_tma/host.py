"""What the TMA kernel can implement, and how it is launched."""

from typing import Any

from triton.tools.tensor_descriptor import TensorDescriptor

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.dtypes import HALF_DTYPES
from tritongemm.core.hardware import MMA_SYNC
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.rounding import floor_power_of_2
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.traits import GemmTraits
from tritongemm.device.views import MatrixStrides
from tritongemm.kernels.common.binding import bind_view
from tritongemm.kernels.common.tensor_map import TensorMap, tma_can_store
from tritongemm.kernels.gemm import tiling, tl_dot
from tritongemm.kernels.gemm.spec import KernelSpec, bind_gemm, block_k_of, common_traits, tile_from


class TmaTraits(GemmTraits):
    a_transposed: bool
    b_transposed: bool
    precision: str
    subtile_n: int


def _can_implement(problem: Problem) -> bool:
    typed = problem.a.dtype in HALF_DTYPES or problem.precision != "ieee"
    sized = problem.k > 0 and not problem.needs_int64
    return (
        problem.gpu.tma
        and typed
        and sized
        and not (problem.is_gather_scatter or problem.limited)
        and not (problem.is_weight_only or problem.is_float8)
    )


def _resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    needs = tl_dot.resource_needs(problem, tile, widest=256, deepest=256, least_warps=4)
    scratch = tile.height * _subtile_n(problem, tile) * _bytes_in_flight(problem)
    if tile.height < MMA_SYNC.m * tile.num_warps:  # warps lie side by side, and exchange subtiles
        scratch += tl_dot.whole_accumulator_bytes(problem, tile)
    shared_bytes = needs.shared_bytes + scratch + tl_dot.BARRIER_BYTES
    _, most_stages = needs.num_stages
    stages = (2, most_stages)
    return needs._replace(shared_bytes=shared_bytes, num_stages=stages, residents=1)


def _bytes_in_flight(problem: Problem) -> int:
    """Each element passes through shared memory to be stored, and so does c, to change layout."""
    c = problem.epilogue.c
    return problem.out.dtype.itemsize + (max(4, c.dtype.itemsize) if c else 0)


def _subtile_n(problem: Problem, tile: TileConfig) -> int:
    """Columns per store. Narrow subtiles leave enough shared memory for one more stage."""
    row_bytes = min(tile.width * problem.out.dtype.itemsize, 2**15 // tile.height)
    return floor_power_of_2(max(8, row_bytes // _bytes_in_flight(problem)))


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    subtile_n = _subtile_n(problem, tile)
    a = TensorMap.of(problem.a, problem.batch, tile.height, tile.block_k)
    b = TensorMap.of(problem.b, problem.batch, tile.width, tile.block_k)
    bind_out, out_strides = bind_view(problem.out), None
    columns = subtile_n // 2 if problem.gated else subtile_n
    if tma_can_store(problem.out) and columns >= problem.out.vector and not problem.triangle:
        out = TensorMap.of(problem.out, problem.batch, tile.height, columns)
        bind_out, out_strides = out.bind(TensorDescriptor), out.matrix_strides
    traits = TmaTraits(
        **common_traits(problem, tile),
        a_transposed=a.transposed,
        b_transposed=b.transposed,
        precision=problem.precision,
        subtile_n=subtile_n,
    )
    return bind_gemm(
        kernel,
        problem,
        tile,
        (*(x.bind(TensorDescriptor, tf32=problem.precision == "tf32") for x in (a, b)), bind_out),
        strides=MatrixStrides(a=a.matrix_strides, b=b.matrix_strides, out=out_strides),
        TRAITS=traits,
        programs=tiling.persistent_programs(problem, tile),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


SPEC = KernelSpec(
    name="tma",
    can_implement=_can_implement,
    requirements="float16, bfloat16, TF32 or TF32x3 on sm_90 or later, sizes from 1 to 2^30, no "
    "indices",
    can_read=tiling.tma_can_read,
    size_config=lambda problem, config: tile_from(config, block_k_of(config, problem.a.bits)),
    resource_needs=_resource_needs,
    prepare=_prepare,
)
