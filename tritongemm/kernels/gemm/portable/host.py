"""What the portable kernel can implement, and how it is launched."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.loaders import load_plane, load_strided, load_widened, load_without_prefetch
from tritongemm.device.traits import GemmTraits
from tritongemm.kernels.common.binding import bind_view, index_dtype, triton_dtype
from tritongemm.kernels.convert.repack import repays_copy
from tritongemm.kernels.gemm import tiling, tl_dot
from tritongemm.kernels.gemm.spec import KernelSpec, bind_gemm, block_k_of, common_traits, tile_from
from tritongemm.runtime.parameters import Binder

_DEEPEST = 1024
_MANY_RESULTS = 2**23  # with fewer, a copy's launch costs what the copy saves


class PortableTraits(GemmTraits):
    load_a: Any  # a function of `device/loaders.py`
    load_b: Any
    dequantizes: bool
    is_float8: bool
    promotes: bool
    accumulator: tl.dtype
    precision: str
    index_dtype: tl.dtype
    subtile_n: int


def _is_cheap_copy(problem: Problem, operand: Layout) -> bool:
    results = problem.out.count_elements(problem.batch)
    return results >= max(_MANY_RESULTS, 4 * operand.count_elements(problem.batch))


def _can_read(problem: Problem, operand: Layout) -> bool:
    """The kernel reads any layout. This says which it reads so fast that a copy would not pay."""
    dequantized = problem.is_weight_only and operand.bits <= 8
    if dequantized or operand.dtype == torch.float64 or not repays_copy(problem, operand):
        return True
    if problem.has_short_taps:
        return True
    along_k, along_outer = operand.rows_vectorized, operand.transposed.rows_vectorized
    if operand.dtype.itemsize == 2:
        # Beside a `wgmma` kernel, which copies, this one competes by reading in place.
        return (
            along_k or along_outer or (problem.gpu.wgmma and not _is_cheap_copy(problem, operand))
        )
    return along_outer if tl_dot.uses_fma(problem) else along_k


def _deepest(problem: Problem) -> int:
    """The largest `block_k`. A k-tile must stay within a tap of packed words, or a promotion."""
    length = problem.tap_length if problem.conv and problem.has_packed_operand else 0
    return math.gcd(length, problem.promotion_depth, _DEEPEST)


def _size_config(problem: Problem, config: triton.Config) -> TileConfig:
    block_k = block_k_of(config, tl_dot.operand_bits(problem))
    is_thin = config.kwargs["BLOCK_M"] == 1
    return tile_from(config, block_k if is_thin else min(block_k, _deepest(problem)))


def _resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    if tl_dot.can_be_thin(problem) and 1 in (tile.height, tile.width):
        return tl_dot.thin_resource_needs(problem, tile)
    deepest = _deepest(problem)
    return tl_dot.resource_needs(problem, tile, widest=512, deepest=deepest, least_warps=1)


def _binder_and_loader(problem: Problem, layout: Layout) -> tuple[Binder, Any]:
    if problem.path == "planes":
        return bind_view(layout.stored), load_plane
    native = problem.is_float8 and problem.gpu.rates.float8 > 0
    return bind_view(layout, native=native), load_widened if layout.packing else load_strided


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    bind_a, load_a = _binder_and_loader(problem, problem.a)
    b = problem.b._replace(indexed_rows=True) if problem.has_unaligned_halves else problem.b
    bind_b, load_b = _binder_and_loader(problem, b)
    subtile_n = tiling.required_subtile_n(problem) or min(tile.width, 128)
    traits = PortableTraits(
        **common_traits(problem, tile),
        load_a=load_without_prefetch if tl_dot.prefetches_bytes(problem) else load_a,
        load_b=load_b,
        dequantizes=problem.is_weight_only,
        is_float8=problem.is_float8,
        promotes=problem.promotion_depth > 0,
        accumulator=triton_dtype(problem.accumulator),
        precision=problem.precision,
        index_dtype=index_dtype(problem.m, problem.n, problem.k),
        subtile_n=subtile_n,
        gate_run=subtile_n // 2 * problem.in_halves,
    )
    return bind_gemm(
        kernel,
        problem,
        tile,
        (bind_a, bind_b, bind_view(problem.out)),
        TRAITS=traits,
        **tiling.grid(problem, tile, _resource_needs(problem, tile)),
        num_warps=tile.num_warps,
        num_stages=tile.num_stages,
    )


SPEC = KernelSpec(
    name="pointer",
    can_implement=lambda problem: problem.path != "int4",
    requirements="any path but int4, which it widens instead",
    can_read=_can_read,
    size_config=_size_config,
    resource_needs=_resource_needs,
    prepare=_prepare,
    pairs_halves=lambda _: True,
    widens=("planes", "nibbles"),
    has_int64_accumulator=True,
)
