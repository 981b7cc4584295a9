"""Host-side arithmetic on tiles that several kernels share: bytes, grids and thread layouts."""

import math
from typing import Any

from triton.experimental.gluon import language as gl

from tritongemm.autotune import cost_model
from tritongemm.autotune.rules import ResourceNeeds
from tritongemm.core import symbolic
from tritongemm.core.hardware import THREAD_REGISTERS, WARP_THREADS
from tritongemm.core.layout import Layout
from tritongemm.core.problem import Problem
from tritongemm.core.rounding import ceil_div
from tritongemm.core.tile_config import TileConfig
from tritongemm.device.epilogue.packed_io import PACKED_SUBTILE_N

CHUNK_BYTES = 96 * 2**20  # that each program may load in one launch


def tma_can_read(problem: Problem, operand: Layout) -> bool:
    # Tensor cores transpose 16-bit types only.
    transposable = operand.dtype.itemsize == 2 and operand.transposed.rows_aligned
    return not operand.repeats and (operand.rows_aligned or transposable)


def stage_bytes(problem: Problem, tile: TileConfig) -> int:
    a_bits, b_bits = problem.bits_in_a_pass
    return (tile.height * a_bits + tile.width * b_bits) * tile.block_k // 8


def required_subtile_n(problem: Problem, widest: int = PACKED_SUBTILE_N.value) -> int:
    """The width that the epilogue's subtiles must have; 0 for any.

    Bit planes pack fastest four words at a time, if the epilogue's inputs for all four fit in
    registers.
    """
    if not (packing := problem.out.packing):
        return problem.best_of
    inputs, (_, b_sums) = problem.epilogue, problem.sums
    crowded = inputs.c or (b_sums and (problem.conv or (inputs.b_scale and inputs.bias)))
    if crowded or problem.epilogue_dtype.itemsize == 8 or packing.order != "planes":
        return PACKED_SUBTILE_N.value
    return min(widest, 4 * PACKED_SUBTILE_N.value)


def least_width(problem: Problem, least: int) -> int:
    return max(least, required_subtile_n(problem))


def persistent_programs(problem: Problem, tile: TileConfig) -> int:
    """At most one program on each SM, in whole clusters."""
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster, tile.cluster_n)
    return symbolic.apply(min, tiles, problem.gpu.sms_in_clusters(tile.cluster_size))


def grid(problem: Problem, tile: TileConfig, needs: ResourceNeeds) -> dict[str, Any]:
    """The launch's `programs`: one for each tile, or with groups as many as fit the GPU at once."""
    programs = problem.count_tiles(tile.height, tile.width)
    if not problem.indices.offsets:
        return {"programs": programs}
    gpu, count = problem.gpu, cost_model.residents(problem.gpu, tile, needs)
    registers = gpu.registers // (count * tile.num_warps * WARP_THREADS) // 8 * 8
    # Without a limit on registers, this many programs might not fit.
    limit = {"maxnreg": registers} if registers < THREAD_REGISTERS else {}
    return {"programs": min(programs, count * gpu.sm_count), **limit}


def launch_chunks(problem: Problem, tile: TileConfig) -> list[tuple[int, int]]:
    """Cuts a persistent kernel's work items into launches of whole waves, up to about 2 ms each.

    Programs share operands in L2 only while they stay in lockstep. Over some milliseconds they
    drift apart, which can halve their speed, and a new launch lines them up again.
    """
    tiles = problem.count_tiles(tile.height, tile.width, tile.cluster, tile.cluster_n)
    if problem.indices.offsets:  # only the GPU knows their count
        return [(0, tiles)]
    programs = persistent_programs(problem, tile)
    waves, k_tiles = ceil_div(tiles, programs), problem.count_k_tiles(tile.block_k)
    loaded = waves * k_tiles * math.prod(problem.planes) * stage_bytes(problem, tile)
    if loaded <= CHUNK_BYTES:
        return [(0, tiles)]
    length = programs * ceil_div(waves, ceil_div(loaded, CHUNK_BYTES))
    return [(i * length, min((i + 1) * length, tiles)) for i in range(ceil_div(tiles, length))]


def copy_layout(words: Layout, outer: int, width: int, warps: int, most: int) -> gl.BlockedLayout:
    """A thread layout for copies, with up to `most` lanes along the contiguous axis."""
    if along_outer := words.row_stride == 1 and not words.rows_vectorized:
        words = words.transposed
    run = words.vector if words.rows_vectorized else 1
    lanes = min(most, (outer if along_outer else width) // run)
    fields = ([1, run], [WARP_THREADS // lanes, lanes], [warps, 1], [1, 0])
    return gl.BlockedLayout(*(field[::-1] if along_outer else field for field in fields))
