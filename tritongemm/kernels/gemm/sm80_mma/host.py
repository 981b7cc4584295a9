"""What the `mma.sync` kernel can implement, and how it is launched."""

from typing import Any

import torch
import triton
from triton.experimental.gluon import language as gl

from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core.hardware import (
    FMA,
    INTERPRETER,
    MMA_SYNC,
    WARP_THREADS,
    WIDE_FP64,
    Instruction,
)
from tritongemm.core.layout import WORD_BYTES, Layout
from tritongemm.core.packing import PackedDtype
from tritongemm.core.problem import Problem, Runner
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device import fma
from tritongemm.device.ptx import mma_fragments
from tritongemm.device.ptx.mma_fp64_int8_int4_int1 import (
    mma_m16n8k8_f64,
    mma_m16n8k32_int8,
    mma_m16n8k64_int4,
    mma_m16n8k256_b1,
)
from tritongemm.device.traits import GemmTraits, Traits
from tritongemm.kernels.common.binding import as_elements, bind_view, reinterpreting
from tritongemm.kernels.gemm import integer_mma, tiling
from tritongemm.kernels.gemm.spec import KernelSpec, bind_gemm, block_k_of, common_traits, tile_from
from tritongemm.kernels.gemm.tl_dot import MOST_FMAS, uses_fma
from tritongemm.runtime.parameters import Binder

_SUBTILE = 32
_FMA = Instruction(FMA.name, *fma.WARP_SHAPE, k_bytes=WORD_BYTES)
_FMA_OTHER_REGISTERS = 64


class OperandTraits(Traits):
    words: int  # in each row of a k-tile
    copy_layout: gl.BlockedLayout
    shared_layout: gl.SwizzledSharedLayout
    widen: PackedDtype | None  # the type of int4 values that become int8 in registers


class MmaSyncTraits(GemmTraits):
    a: OperandTraits
    b: OperandTraits
    mma: Any  # the instruction's wrapper
    mma_types: str  # as PTX writes them
    mmas_per_k_tile: int
    stages: int
    load_fragments: Any
    shape: tuple[int, ...]  # the accumulator's
    layout: Any
    subtile_n: int


# By the bits of an operand.
_MMAS = {
    1: mma_m16n8k256_b1,
    4: mma_m16n8k64_int4,
    8: mma_m16n8k32_int8,
    32: fma.outer_product,
    64: mma_m16n8k8_f64,
}


def _is_integer(problem: Problem) -> bool:
    return not problem.a.dtype.is_floating_point


def _can_implement(problem: Problem) -> bool:
    fp64 = problem.gpu.wide_fp64_mma and problem.a.dtype == torch.float64
    others = (_is_integer(problem) or uses_fma(problem)) and not problem.is_gather_scatter
    fits = problem.gpu != INTERPRETER and not problem.needs_int64  # the interpreter runs no Gluon
    return (fp64 or others) and fits and not problem.indices.k_weights


def _can_read(problem: Problem, operand: Layout) -> bool:
    if problem.has_short_taps:
        in_words = operand.base_aligned and operand.row_stride % WORD_BYTES == 0
        return in_words and (operand.columns % WORD_BYTES == 0 or operand.zero_padded)
    if uses_fma(problem):
        return operand.transposed.rows_vectorized
    return operand.rows_vectorized or not _is_integer(problem)


def _instruction(problem: Problem) -> Instruction:
    return MMA_SYNC if _is_integer(problem) else _FMA if uses_fma(problem) else WIDE_FP64


def _most_instructions(problem: Problem, tile: TileConfig) -> int:
    """The steps along K in one stage. All stages are unrolled, and long code compiles slowly."""
    if not uses_fma(problem):
        return 16 if _is_integer(problem) else 8
    each_thread = ceil_div(tile.height * tile.width, WARP_THREADS * tile.num_warps)
    return min(32, max(8, MOST_FMAS // (each_thread * tile.num_stages)))


def _resource_needs(problem: Problem, tile: TileConfig) -> ResourceNeeds:
    mma, bits = _instruction(problem), integer_mma.operand_bits(problem)
    # An MMA's warp needs two accumulators. With one, ptxas omits the wait between a loop's last MMA
    # and its first, and a busy GPU loses terms of the sum.
    each = mma.m * mma.n * (1 if uses_fma(problem) else 2)
    most_warps = min(8, tile.height // 4, tile.height * tile.width // each)
    needs = ResourceNeeds(
        instruction=integer_mma.spell(mma, problem) if _is_integer(problem) else mma.spell(bits),
        block_m=(mma.m, 256),
        block_n=(max(tiling.least_width(problem, _SUBTILE), 2 * _gate_run(problem, tile)), 256),
        # Fragments load one instruction ahead.
        block_k=(2 * mma.depth(bits), _most_instructions(problem, tile) * mma.depth(bits)),
        num_warps=(1, max(1, most_warps)),
        num_stages=(2, 8),
        shared_bytes=tile.num_stages * tiling.stage_bytes(problem, tile),
        accumulator_bytes=problem.accumulator.itemsize,
    )
    return needs._replace(other_registers=_FMA_OTHER_REGISTERS) if uses_fma(problem) else needs


def _per_word(layout: Layout) -> int:
    return (
        layout.packing.per_word if layout.packing else max(1, WORD_BYTES // layout.dtype.itemsize)
    )


def _warps_along_m(problem: Problem, tile: TileConfig) -> int:
    # If the epilogue combines columns, that is cheap within a warp.
    if tiling.required_subtile_n(problem):
        return min(tile.num_warps, tile.height // MMA_SYNC.m)
    fewest = tile.num_warps // max(
        1, tile.width // (1 + problem.in_halves) // _instruction(problem).n
    )
    return max(1, fewest, min(tile.height // 32, tile.num_warps // 2), tile.num_warps // 4)


def _gate_run(problem: Problem, tile: TileConfig) -> int:
    """The columns that all warps span together, so that a gate's partner is in its thread."""
    if not (problem.in_halves and _pairs_halves(problem)):
        return 0
    warps_n = tile.num_warps // _warps_along_m(problem, tile)
    return max(_SUBTILE // 2, warps_n * _instruction(problem).n)


def _pairs_halves(problem: Problem) -> bool:
    return not problem.has_unaligned_halves


def _swizzle(word_bits: int, words: int, order: list[int]) -> gl.SwizzledSharedLayout:
    """A swizzle without bank conflicts, when lanes read four words from each of several rows."""
    if word_bits == 64:
        return gl.SwizzledSharedLayout(4, 1, 4, order)
    return gl.SwizzledSharedLayout(4, max(1, 32 // words), min(8, words // 4), order)


def _operand(
    problem: Problem, layout: Layout, outer: int, tile: TileConfig
) -> tuple[Binder, OperandTraits]:
    words, bind = tile.block_k // _per_word(layout), bind_view(layout.stored)
    if layout.dtype.itemsize == 1:
        layout = as_elements(layout, torch.int32)
        bind = reinterpreting(bind_view(layout), layout.dtype)
    widen = layout.packing.dtype if layout.packing and problem.path == "widen" else None
    lanes = tiling.copy_layout(layout, outer, words, tile.num_warps, WARP_THREADS)
    if problem.has_short_taps:  # each lane copies one word, and neighbours take neighbouring pixels
        lanes = gl.BlockedLayout([1, 1], [8, 4], [tile.num_warps, 1], [1, 0])
    if uses_fma(problem):
        shared = gl.SwizzledSharedLayout(1, 1, 1, lanes.order)
    else:
        shared = _swizzle(8 * layout.dtype.itemsize, words, lanes.order)
    return bind, OperandTraits(words=words, copy_layout=lanes, shared_layout=shared, widen=widen)


def _accumulator(problem: Problem, tile: TileConfig) -> dict[str, Any]:
    """The traits that lay out the accumulator, and load the operands to match."""
    m, n, warps_m = tile.height, tile.width, _warps_along_m(problem, tile)
    warps_n = tile.num_warps // warps_m
    run = _gate_run(problem, tile)
    if uses_fma(problem):
        return {
            "shape": (m, n),
            "layout": fma.accumulator_layout(warps_m, warps_n),
            "load_fragments": fma.load_columns,
            "subtile_n": 2 * run or min(n, warps_n * _FMA.n),
        }
    subtile_n = tiling.required_subtile_n(problem, min(n, 2 * _SUBTILE)) or _SUBTILE
    return {
        "shape": (m // 8, 8, n // 8, 8),
        "layout": mma_fragments.accumulator_layout(m, n, warps_m, warps_n),
        "load_fragments": mma_fragments.load_fragments,
        "subtile_n": 2 * run or subtile_n,
    }


def _prepare(kernel: Any, problem: Problem, tile: TileConfig) -> Runner:
    bind_a, a = _operand(problem, problem.a, tile.height, tile)
    bind_b, b = _operand(problem, problem.b, tile.width, tile)
    bits = integer_mma.operand_bits(problem)
    traits = MmaSyncTraits(
        **common_traits(problem, tile),
        a=a,
        b=b,
        mma=_MMAS[bits],
        mma_types=integer_mma.operand_types(problem) if _is_integer(problem) else "f64.f64",
        mmas_per_k_tile=tile.block_k // _instruction(problem).depth(bits),
        stages=tile.num_stages,
        gate_run=_gate_run(problem, tile),
        **_accumulator(problem, tile),
    )
    return bind_gemm(
        kernel,
        problem,
        tile,
        (bind_a, bind_b, bind_view(problem.out)),
        TRAITS=traits,
        a_per_element=_per_word(problem.a),
        b_per_element=_per_word(problem.b),
        **tiling.grid(problem, tile, _resource_needs(problem, tile)),
        num_warps=tile.num_warps,
    )


def _size_config(problem: Problem, config: triton.Config) -> TileConfig:
    return tile_from(config, block_k_of(config, min(problem.bits_in_a_pass)))


SPEC = KernelSpec(
    name="mma_sync",
    can_implement=_can_implement,
    requirements="integers or IEEE float32 on a GPU with no indices, or float64 on sm_90 with no "
    "k_weights; and sizes below 2^30",
    can_read=_can_read,
    size_config=_size_config,
    resource_needs=_resource_needs,
    prepare=_prepare,
    pairs_halves=_pairs_halves,
    sums_in_order=True,
    widens=("nibbles",),
)
