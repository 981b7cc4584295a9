"""The Hopper kernel's producers, which keep the pipeline's stages filled.

Each operand has one warp that issues its TMA loads (`tma_loads.py`), since one warp for both would
limit small tiles. If an operand is gathered (`gathers.py`), there is one producer of four warps
instead. Its first warps issue any TMA loads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tritongemm.device.mainloop_inputs import MainloopInputs
from tritongemm.device.pipeline import advance
from tritongemm.device.ptx.barriers import expect_bytes, wait_barrier, warp_in_warpgroup
from tritongemm.device.ptx.pdl import pdl_launch_dependents, pdl_wait
from tritongemm.device.scheduler import Schedule, first_work, next_work, tile_at
from tritongemm.device.subbyte.bit_planes import count_passes, first_pair, next_pair
from tritongemm.device.views import DescriptorOrView, MatrixStrides
from tritongemm.kernels.gemm.sm90_wgmma.block_scales import copy_scales, scale_rows
from tritongemm.kernels.gemm.sm90_wgmma.gathers import (
    blocks_at,
    first_blocks,
    gather_stage,
    round_stage,
)
from tritongemm.kernels.gemm.sm90_wgmma.pipeline import Pipeline, TileSizes, stage_barriers
from tritongemm.kernels.gemm.sm90_wgmma.tma_loads import Source, load_stage, source_of


@gluon.jit
def _load(
    pipeline: Pipeline, stage: gl.tensor, source: Source, k: gl.tensor, is_ragged: gl.tensor,
    OPERAND: gl.constexpr, TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """TMA would read past a group's end along K, so the warps copy that k-tile instead."""
    if OPERAND.copy_layout is not None and is_ragged:
        expect_bytes(stage_barriers(pipeline, stage).full, 0)
    else:
        load_stage(pipeline, stage, source, k, OPERAND, TRAITS)


@gluon.jit
def run_producer(
    pipeline: Pipeline, a: DescriptorOrView, b: DescriptorOrView, sizes: TileSizes,
    inputs: MainloopInputs, strides: MatrixStrides, schedule: Schedule, IS_B: gl.constexpr,
    TRAITS: gl.constexpr,
) -> None:  # fmt: skip
    """IS_B says which operand this producer loads by TMA, if any."""
    OPERAND: gl.constexpr = TRAITS.b if IS_B else TRAITS.a
    USES_TMA: gl.constexpr = OPERAND.descriptors is not None
    LOADS_BOTH: gl.constexpr = TRAITS.gathers and IS_B and TRAITS.a.descriptors is not None
    warp = warp_in_warpgroup() if TRAITS.gathers else 0
    stage = 0
    phase = 1
    unrounded = -1  # the previous stage, which is rounded while this one's copies are in flight
    cursor = first_work(schedule, TRAITS.pdl)
    while cursor.work < cursor.end_work:
        tile = tile_at(schedule, cursor)
        pair = first_pair(schedule)
        if TRAITS.gathers:
            pdl_wait(TRAITS.pdl)
            firsts = first_blocks(inputs, tile, TRAITS)
            rows_of_scales = scale_rows(inputs, tile, TRAITS)
        for _ in range(count_passes(schedule)):
            if USES_TMA:
                source = source_of(pipeline, schedule, strides, sizes, tile, pair, IS_B, TRAITS)
            if LOADS_BOTH:
                a_source = source_of(pipeline, schedule, strides, sizes, tile, pair, False, TRAITS)
            if TRAITS.gathers:
                blocks = blocks_at(inputs, firsts, tile.k, TRAITS)
            else:
                pdl_wait(TRAITS.pdl)

            for k_tile in range(tile.k_tiles):
                k = tile.k + k_tile * TRAITS.block_k
                if TRAITS.gathers:  # loads return in order, so the next indices go first
                    next_k = tile.k + (k_tile + 1) * (TRAITS.slices * TRAITS.slice_k)
                    following = blocks_at(inputs, firsts, next_k, TRAITS)
                wait_barrier(stage_barriers(pipeline, stage).empty, phase)
                is_ragged = k + TRAITS.block_k > tile.k_end
                if USES_TMA and (not TRAITS.gathers or warp == 0):
                    _load(pipeline, stage, source, k, is_ragged, OPERAND, TRAITS)
                if LOADS_BOTH and warp == 1:
                    _load(pipeline, stage, a_source, k, is_ragged, TRAITS.a, TRAITS)
                if TRAITS.gathers:
                    if TRAITS.scale_bytes:
                        copy_scales(pipeline, stage, inputs, rows_of_scales, tile, k, TRAITS)
                    gather_stage(pipeline, stage, a, b, tile, pair, blocks, is_ragged, TRAITS)
                    blocks = following
                if TRAITS.rounds_to_tf32:
                    if unrounded >= 0:
                        round_stage(pipeline, unrounded, 1, TRAITS)
                    unrounded = stage
                stage, phase = advance(stage, phase, pipeline.stages)
            pair = next_pair(schedule, pair)
        cursor = next_work(schedule, cursor)
    if TRAITS.rounds_to_tf32 and unrounded >= 0:
        round_stage(pipeline, unrounded, 0, TRAITS)
    pdl_launch_dependents(TRAITS.pdl)
    if pipeline.programs > 1:
        # The other programs still arrive at this one's barriers, so this one must not exit yet.
        for _ in range(pipeline.stages):
            wait_barrier(stage_barriers(pipeline, stage).empty, phase)
            stage, phase = advance(stage, phase, pipeline.stages)
